"""Launching ranks, dividing the work among them, and their collectives."""
