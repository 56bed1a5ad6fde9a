"""`mlperf-train plan`: what a job would do, worked out with no device, data, weights or network."""
