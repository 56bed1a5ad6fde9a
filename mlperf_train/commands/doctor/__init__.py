"""`mlperf-train doctor`: compare each code path that this machine supports with fp32 on the CPU."""
