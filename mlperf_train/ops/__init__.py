"""Kernels, FP8 matmuls and optimizers that run on any device."""
