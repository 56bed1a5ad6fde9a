"""Find, build and verify what a benchmark needs, before any clock starts."""

import sys
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.verify import Fingerprint, known_fingerprint, verify
from mlperf_train.engine.run_spec import RunSpec, make_run_spec
from mlperf_train.errors import note
from mlperf_train.host.cache import build_once, cache_root
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.settings import Settings

_MINI_DATA_VERSION = 1


@dataclass(frozen=True)
class Prepared:
    benchmark: Benchmark[Any, Any]
    plan: RunSpec
    datadir: Path | None
    fingerprint: Fingerprint


def prepare(settings: Settings, replicas: int, thorough: bool) -> Prepared:
    """`thorough` reads every sample and weight, and builds derived data. A mini's samples are read once without it."""
    kind: type[Benchmark[Any, Any]] = import_module(f"mlperf_train.benchmarks.{settings.family}.benchmark").BENCHMARK
    datadir, built_in = settings.datadir, _mini_folder(settings)
    if settings.mini and not datadir:
        build_once(built_in, lambda draft: kind.build_mini_data(settings, draft))
        datadir = built_in
    inputs: Inputs = kind.find_inputs(settings, datadir)
    if inputs.evaluation.redraw:  # Dividing data is preparation: its images are compared, once.
        train, evaluation = inputs.evaluation.redraw()
        inputs = replace(inputs, train=train, evaluation=evaluation)
    benchmark = kind(settings, inputs, replicas)
    built_in_data = all(shard.path.is_relative_to(built_in) for shard in inputs.train.shards + inputs.evaluation.shards)
    plan = make_run_spec(benchmark, built_in_data)
    limits = repr(benchmark.traits()["model"])
    published = built_in_data or has_official_counts(inputs.train, inputs.evaluation, benchmark.rules_traits())
    fingerprint = known_fingerprint(inputs.train, inputs.evaluation, limits, published)
    if thorough or (settings.mini and not fingerprint.verified):
        note(f"verifying {len(inputs.train):,} training and {len(inputs.evaluation):,} evaluation samples")
        benchmark.verify_evaluation()
        fingerprint = verify(inputs.train, inputs.evaluation, benchmark.collate, limits, published)
    if thorough:
        benchmark.verify_weights()
        benchmark = benchmark.with_derived_data()
    return Prepared(benchmark.as_the_data_allows(), plan, datadir, fingerprint)


def _mini_folder(settings: Settings) -> Path:
    """Mini text comes from the running Python's own library, and is cut by the model's tokenizer, if there is one."""
    name = f"{settings.family}-v{_MINI_DATA_VERSION}"
    if hasattr(settings, "model"):
        name += f"-python{'.'.join(map(str, sys.version_info[:3]))}"
        if settings.model:
            name += f"-{settings.model.strip('/').replace('/', '--')[-150:]}"
    return cache_root() / "mini" / name
