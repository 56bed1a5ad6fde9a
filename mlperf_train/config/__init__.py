"""Read configs, and find the benchmarks that they name."""
