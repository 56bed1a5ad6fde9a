"""Check the runs of one set, and compute its score and its other figures."""
