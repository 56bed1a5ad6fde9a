"""`mlperf-score accept`: test whether a system is as fast as similar ones."""
