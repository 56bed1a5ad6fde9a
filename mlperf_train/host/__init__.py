"""The machine and its operating system: hardware, signals, caches and atomic writes."""
