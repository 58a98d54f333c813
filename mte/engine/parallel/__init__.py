"""All that differs between one process, DDP and ZeRO."""
