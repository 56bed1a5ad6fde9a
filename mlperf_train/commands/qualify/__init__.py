"""`mlperf-train qualify`: a coordinator has an agent on each node take measurements, and judges them."""
