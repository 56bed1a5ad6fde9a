"""Time the training loops of other libraries."""
