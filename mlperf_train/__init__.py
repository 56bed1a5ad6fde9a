"""MLPerf's training benchmarks on one engine. The commands and `mlperf_train.score` are the public interface."""

__version__ = "0.1.0"
