"""Translate configs that were written for other trainers."""
