"""Find, check, load and save checkpoints."""
