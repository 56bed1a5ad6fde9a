"""Ranks: how they are started, where each stands, and how they talk."""
