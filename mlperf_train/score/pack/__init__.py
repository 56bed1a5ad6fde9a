"""`mlperf-score pack`: build a submission from folders of runs."""
