"""`mlperf-score published`: the figures that our scorer derives from MLCommons' published logs."""
