"""Llama 2 70B with LoRA on SCROLLS GovReport."""
