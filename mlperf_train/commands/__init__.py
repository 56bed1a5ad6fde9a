"""The commands of `mlperf-train`: run, prepare, plan, bench and doctor."""
