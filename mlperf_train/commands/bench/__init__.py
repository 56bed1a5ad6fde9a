"""`mlperf-train bench`: the real training step, timed on synthetic batches and random weights."""
