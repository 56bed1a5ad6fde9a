"""Read and show the results of `mlperf-train qualify`."""
