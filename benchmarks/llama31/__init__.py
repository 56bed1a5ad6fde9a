"""Llama 3.1 8B and 405B, pretrained on C4."""
