"""The training loop and all around it: schedules, optimisers, processes and checkpoints."""
