"""`mte analyze` and `mte report`, which read a run back."""
