"""Find, build and verify what a benchmark needs, before any clock starts."""

import json
import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mlperf_train.config.registry import benchmark_class, sources_of
from mlperf_train.data.conversion import Conversion, convert
from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.split import files_of
from mlperf_train.data.verify import Fingerprint, known_fingerprint, verify
from mlperf_train.download.published import Found, among, compare, compute_checksums, raw_files
from mlperf_train.engine.run_spec import RunSpec, checksum_departures, make_run_spec, refusal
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
        "datadir": prepared.datadir and str(prepared.datadir),
        "train_samples": len(prepared.benchmark.inputs.train),
        "eval_samples": len(prepared.benchmark.inputs.evaluation),
        "data_fingerprint": prepared.fingerprint.digest,
        "verified_files": prepared.spec.verified.summary,
    }
    lines = (f"{key:<17} {_as_text(value)}" for key, value in summary.items() if value)
    print(json.dumps(summary, indent=2) if wants_json else printable("\n".join(lines)))
    if prepared.spec.refusal:
        note(f"mlperf-train: {prepared.spec.refusal}")
    return 1 if prepared.spec.refusal else 0


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={each}" for key, each in value.items())
    return "; ".join(value) if isinstance(value, list) else str(value)


def convert_share(settings: Settings, share: tuple[int, int]) -> int:
    """Carry out `mlperf-train prepare --part`. Nothing is verified, since other shares may still be unfinished."""
    if not (settings.datadir and settings.datadir.is_dir()):
        raise InputError("--part converts raw data, so DATADIR must be the folder that holds it")
    for conversion in _conversions(settings, settings.datadir):
        if not convert(conversion, share=share):
            break
    note(f"part {share[0]}/{share[1]} is finished. After all parts, run `mlperf-train prepare` without --part.")
    return 0


def prepare(settings: Settings, replicas: int, thorough: bool) -> Prepared:
    """With `thorough`, read every sample and weight and build derived data. A mini's samples are always verified."""
    kind, datadir = benchmark_class(settings.family), settings.datadir
    if settings.mini and not datadir:
        build_once(datadir := _mini_folder(settings), lambda draft: kind.build_mini_data(settings, draft))
    datadir, raw = converted(settings, datadir, build=thorough or not settings.datadir)
    inputs: Inputs = kind.find_inputs(settings, datadir)
    if inputs.evaluation.redraw:  # Holding out images is preparation, so it happens before the clock.
        train, evaluation = inputs.evaluation.redraw()
        inputs = replace(inputs, train=train, evaluation=evaluation)
    benchmark = kind(settings, inputs, replicas)
    found, built_in_data = raw + official_files(benchmark), _has_built_in_data(benchmark)
    spec = make_run_spec(benchmark, built_in_data, compare(found))
    limits = repr(benchmark.traits()["model"])
    published = built_in_data or has_official_counts(inputs.train, inputs.evaluation, benchmark.rules_traits())
    fingerprint = known_fingerprint(inputs.train, inputs.evaluation, limits, published)
    if thorough or (settings.mini and not fingerprint.verified):
        note(f"verifying {len(inputs.train):,} training and {len(inputs.evaluation):,} evaluation samples")
        benchmark.verify_evaluation()
        fingerprint = verify(
            inputs.train, inputs.evaluation, benchmark.collate, limits, published, spec.verified.unread
        )
    if thorough:
        compute_checksums(spec.verified.unread)
        spec = make_run_spec(benchmark, built_in_data, compare(found))
        benchmark.verify_weights()
        benchmark = benchmark.with_derived_data()
    if fingerprint.verified:
        benchmark = benchmark.on_verified_data()
    return Prepared(benchmark.without_unusable_speedups(), spec, datadir, fingerprint)


def converted(settings: Settings, datadir: Path | None, build: bool) -> tuple[Path | None, list[Found]]:
    """Return the folder of samples for `datadir`, and the published raw files that they were built from.

    With `build`, check the raw files and convert them. Without it, unconverted data is an error.
    """
    raw: list[Found] = []
    for number, conversion in enumerate(_conversions(settings, datadir)):
        if number == 0 and datadir:
            raw = raw_files(sources_of(settings), datadir)
        if build:
            compute_checksums([path for each in raw for path in each.files])
            if message := refusal(settings, checksum_departures(compare(raw))):  # A conversion can take hours.
                raise InputError(message)
            convert(conversion)
        elif conversion.missing():
            raise InputError(
                f"{settings.datadir} is not prepared: `mlperf-train prepare` will {conversion.description}"
            )
        datadir = conversion.folder
    return datadir, raw


def official_files(benchmark: Benchmark) -> list[Found]:
    """Return the run's files that have the names of published ones."""
    inputs = benchmark.inputs
    # No checksum is published for a folder of images, and listing their paths takes seconds.
    shards = [shard for shard in inputs.train.shards + inputs.evaluation.shards if not shard.path.is_dir()]
    shards = shards if benchmark.has_published_form() else []
    weights = [file.path for file in inputs.checkpoint.files] if inputs.checkpoint else []
    sources = sources_of(benchmark.settings)
    return [among(source, files_of(shards) if source.place == "DATADIR" else weights) for source in sources]


def _conversions(settings: Settings, datadir: Path | None) -> Iterator[Conversion]:
    """Yield the chain of conversions. The caller must complete each before it asks for the next."""
    kind = benchmark_class(settings.family)
    while datadir and datadir.is_dir() and (conversion := kind.find_conversion(settings, datadir)):
        yield conversion
        datadir = conversion.folder


def _has_built_in_data(benchmark: Benchmark) -> bool:
    inputs, built_in = benchmark.inputs, _mini_folder(benchmark.settings)
    return all(shard.path.is_relative_to(built_in) for shard in inputs.train.shards + inputs.evaluation.shards)


def _mini_folder(settings: Settings) -> Path:
    """Mini text comes from Python's standard library and is tokenized for the model, so the name includes both."""
    name = f"{settings.family}-v{_MINI_DATA_VERSION}-python{platform.python_version()}"
    if settings.model_name:
        name += f"-{settings.model_name.strip('/').replace('/', '--')[-150:]}"
    return cache_root() / "mini" / name
