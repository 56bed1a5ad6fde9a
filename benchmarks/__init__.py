"""One folder for each benchmark. Its `settings` module names SETTINGS, and its `benchmark` module BENCHMARK."""
