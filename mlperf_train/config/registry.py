"""Find a benchmark's classes by its name. Each is imported on first use, because only its settings load without torch.

A benchmark is a folder under `benchmarks/` whose name has a row in `rules/facts.py`.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mlperf_train.interface.dialect import Dialect
from mlperf_train.interface.sources import Source
from mlperf_train.rules.facts import FACTS
from mlperf_train.settings import Settings

if TYPE_CHECKING:
    from mlperf_train.interface.benchmark import Benchmark
    from mlperf_train.interface.estimator import Estimator


def families() -> list[str]:
    return list(FACTS)


def settings_class(family: str) -> type[Settings]:
    return _export(family, "settings")


@cache
def dialect_of(family: str) -> Dialect:
    """Return the benchmark's DIALECT, or an empty one if it has no dialect.py."""
    return _export(family, "dialect") if find_spec(f"mlperf_train.benchmarks.{family}.dialect") else Dialect()


def sources_of(settings: Settings) -> list[Source]:
    """Return where the official files for these settings come from, if the benchmark has a sources.py."""
    family = settings.family
    return _export(family, "sources")(settings) if find_spec(f"mlperf_train.benchmarks.{family}.sources") else []


def benchmark_class(family: str) -> "type[Benchmark]":
    return _export(family, "benchmark")


def estimator_class(family: str) -> "type[Estimator[Any]]":
    return _export(family, "estimator")


def estimator_of(benchmark: "Benchmark") -> "Estimator[Any]":
    return estimator_class(benchmark.settings.family)(benchmark)


def _export(family: str, module: str) -> Any:
    return getattr(import_module(f"mlperf_train.benchmarks.{family}.{module}"), module.upper())
