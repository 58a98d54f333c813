"""Position schemes, one file each. They know backbones only through `core.position`."""
