"""From a SOURCE to splits of uint8 images, and from those to batches on the devices."""
