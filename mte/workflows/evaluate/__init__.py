"""`mte eval`, `mte embed` and `mte predict`."""
