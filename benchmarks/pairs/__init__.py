"""Tables of images and texts, for the benchmarks that train on such pairs."""
