"""`mlperf-train plan`: predict what a job would do, with no device, data, weights or network."""
