"""`mlperf-score compare`: report how much faster one result is than another, and why."""
