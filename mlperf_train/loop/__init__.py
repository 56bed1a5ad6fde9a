"""Time a training loop that the user owns."""
