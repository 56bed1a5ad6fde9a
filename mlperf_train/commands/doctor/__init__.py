"""`mlperf-train doctor`: each path that a machine offers, held against fp32 on the CPU."""
