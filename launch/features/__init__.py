"""From prepared images to what a model takes: pixels, or a frozen backbone's cached tokens."""
