"""A run's folder, with its checkpoints and metrics."""
