"""table.py imports this neighbour."""

import numpy as np


def make_rows(count):
    """Return a plain list of float64 samples."""
    features = np.random.default_rng(0).normal(size=(count, 5))
    return [(row, float(row[0] - row[1] * row[2])) for row in features]
