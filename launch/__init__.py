"""Everything that touches the world: configs, data, devices, checkpoints and commands."""
