"""A stepper owns the model and its optimizer, and takes one whole optimizer step over micro-batches."""
