"""`mlperf-score pack`: from folders of runs to a submission."""
