"""`mlperf-train new`, and the files that it fills in."""
