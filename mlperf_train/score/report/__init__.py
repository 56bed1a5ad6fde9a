"""`mlperf-score report`: write one self-contained HTML page."""
