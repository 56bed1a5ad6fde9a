"""One timed run: the clock, the training loop and the optimizer steps."""
