"""Find a benchmark's classes by its name. Each is imported on first use, because only its settings load without torch.

One of ours is a folder under `benchmarks/` whose name has a row in `rules/facts.py`. A user's is one module, which
`family_at` loads.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mlperf_train.config.plug_ins import LOADED, is_plug_in, load_plug_in
from mlperf_train.interface.dialect import Dialect
from mlperf_train.interface.sources import Source
from mlperf_train.rules.facts import FACTS
from mlperf_train.settings import Settings

if TYPE_CHECKING:
    from mlperf_train.interface.benchmark import Benchmark
    from mlperf_train.interface.estimator import Estimator


def families() -> list[str]:
    """Return our own benchmarks. No plug-in is among them, so that a broken one cannot affect them."""
    return list(FACTS)


def family_at(address: str) -> str | None:
    """Return the benchmark that a name or a Python file stands for, if any."""
    if address in FACTS:
        return address
    return load_plug_in(address) if is_plug_in(address) else address if address in LOADED else None


def address_of(family: str) -> str:
    """Return what a command line or BENCHMARK must say to find the benchmark."""
    return LOADED[family].address if family in LOADED else family


def settings_class(family: str) -> type[Settings]:
    return LOADED[family].module.SETTINGS if family in LOADED else _export(family, "settings")


@cache
def dialect_of(family: str) -> Dialect:
    """Return the benchmark's DIALECT, or an empty one if it has no dialect.py."""
    return _export(family, "dialect") if _has(family, "dialect") else Dialect()


def sources_of(settings: Settings) -> list[Source]:
    """Return where the official files for these settings come from, if the benchmark has a sources.py."""
    family = settings.family
    return _export(family, "sources")(settings) if _has(family, "sources") else []


def benchmark_class(family: str) -> "type[Benchmark]":
    if family in LOADED:
        from mlperf_train.interface.dataset_benchmark import DatasetBenchmark

        return DatasetBenchmark
    return _export(family, "benchmark")


def estimator_class(family: str) -> "type[Estimator[Any]]":
    if family in LOADED:
        from mlperf_train.interface.measured import MeasuredEstimator

        return MeasuredEstimator
    return _export(family, "estimator")


def estimator_of(benchmark: "Benchmark") -> "Estimator[Any]":
    return estimator_class(benchmark.settings.family)(benchmark)


def _has(family: str, part: str) -> bool:
    return family not in LOADED and find_spec(f"mlperf_train.benchmarks.{family}.{part}") is not None


def _export(family: str, part: str) -> Any:
    return getattr(import_module(f"mlperf_train.benchmarks.{family}.{part}"), part.upper())
