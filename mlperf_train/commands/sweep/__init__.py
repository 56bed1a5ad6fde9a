"""`mlperf-train sweep`: train a grid of settings, and rank its points."""
