"""Find a benchmark's classes by its name. Each is imported on first use, because only its settings load without torch.

A benchmark is a folder under `benchmarks/` whose name has a row in `rules/facts.py`.
"""

from importlib import import_module
from typing import Any

from mlperf_train.rules.facts import FACTS
from mlperf_train.settings import Settings


def families() -> list[str]:
    return list(FACTS)


def settings_class(family: str) -> type[Settings]:
    return _export(family, "settings")


def benchmark_class(family: str) -> Any:
    """A subclass of `interface.benchmark.Benchmark`."""
    return _export(family, "benchmark")


def estimator_class(family: str) -> Any:
    """A subclass of `interface.estimator.Estimator`."""
    return _export(family, "estimator")


def _export(family: str, module: str) -> Any:
    return getattr(import_module(f"mlperf_train.benchmarks.{family}.{module}"), module.upper())
