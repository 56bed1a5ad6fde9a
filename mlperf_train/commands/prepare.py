"""Find, build and verify what a benchmark needs, before any clock starts."""

import json
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from mlperf_train.config.registry import benchmark_class
from mlperf_train.data.conversion import convert
from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.verify import Fingerprint, known_fingerprint, verify
from mlperf_train.engine.run_spec import RunSpec, make_run_spec
from mlperf_train.errors import InputError, note, printable
from mlperf_train.host.cache import build_once, cache_root
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.settings import Settings

_MINI_DATA_VERSION = 1


@dataclass(frozen=True)
class Prepared:
    benchmark: Benchmark
    spec: RunSpec
    datadir: Path | None
    fingerprint: Fingerprint


def prepare_and_report(settings: Settings, wants_json: bool) -> int:
    """Carry out `mlperf-train prepare`, and return its exit status."""
    prepared = prepare(settings, settings.layout(settings.dgxnnodes * settings.dgxngpu).dp, thorough=True)
    summary = {
        "benchmark": prepared.spec.name,
        "tier": prepared.spec.tier,
        "departures": prepared.spec.reasons,
        "datadir": str(prepared.datadir),
        "train_samples": len(prepared.benchmark.inputs.train),
        "eval_samples": len(prepared.benchmark.inputs.evaluation),
        "data_fingerprint": prepared.fingerprint.digest,
    }
    lines = (f"{key:<17} {'; '.join(v) if isinstance(v, list) else v}" for key, v in summary.items() if v)
    print(json.dumps(summary, indent=2) if wants_json else printable("\n".join(lines)))
    if wrong := prepared.spec.wrong_counts:
        note(f"mlperf-train: this is not the official data: {'; '.join(wrong)}. For data of your own, set TARGET.")
    return 1 if wrong else 0


def prepare(settings: Settings, replicas: int, thorough: bool) -> Prepared:
    """With `thorough`, read every sample and weight and build derived data. A mini's samples are always verified."""
    kind = benchmark_class(settings.family)
    datadir, built_in = settings.datadir, _mini_folder(settings)
    if settings.mini and not datadir:
        build_once(built_in, lambda draft: kind.build_mini_data(settings, draft))
        datadir = built_in
    while datadir and datadir.is_dir() and (conversion := kind.find_conversion(settings, datadir)):
        if conversion.missing() and not thorough:
            raise InputError(
                f"{settings.datadir} is not prepared: `mlperf-train prepare` will {conversion.description}"
            )
        convert(conversion)
        datadir = conversion.folder
    inputs: Inputs = kind.find_inputs(settings, datadir)
    if inputs.evaluation.redraw:  # Holding out images is preparation, so it happens before the clock.
        train, evaluation = inputs.evaluation.redraw()
        inputs = replace(inputs, train=train, evaluation=evaluation)
    benchmark = kind(settings, inputs, replicas)
    built_in_data = all(shard.path.is_relative_to(built_in) for shard in inputs.train.shards + inputs.evaluation.shards)
    spec = make_run_spec(benchmark, built_in_data)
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
    return Prepared(benchmark.without_unusable_speedups(), spec, datadir, fingerprint)


def _mini_folder(settings: Settings) -> Path:
    """Mini text comes from Python's standard library and is tokenized for the model, so the name includes both."""
    name = f"{settings.family}-v{_MINI_DATA_VERSION}-python{platform.python_version()}"
    if settings.model_name:
        name += f"-{settings.model_name.strip('/').replace('/', '--')[-150:]}"
    return cache_root() / "mini" / name
