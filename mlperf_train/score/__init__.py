"""Score and check result sets: `mlperf-score`."""
