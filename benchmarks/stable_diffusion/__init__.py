"""Stable Diffusion v2 on LAION."""
