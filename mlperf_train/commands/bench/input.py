"""Carry out `mlperf-train bench --part input` on one rank: time a run's input pipeline without the model."""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_rank
from mlperf_train.commands.bench import photographs
from mlperf_train.commands.bench.host_memory import peak_during
from mlperf_train.commands.bench.input_report import InputReport, LoaderRate
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.bench.timing import default_steps, time_steps
from mlperf_train.commands.prepare import converted, prepare
from mlperf_train.config.registry import estimator_of
from mlperf_train.data.images.stages import FALLBACKS
from mlperf_train.data.order import Request, training_requests
from mlperf_train.data.split import Split
from mlperf_train.engine.explain import explained
from mlperf_train.engine.feed import Feed
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.score.text import figure
from mlperf_train.settings import Settings

_SECONDS, _ROUNDS = 5, 10
_PHOTOGRAPHS = 512
_CPU_STEPS, _CPU_STEP_FLOPS = 3, 2e11  # At these FLOPs a step takes a second or two.
_MIN_SAMPLES = 2  # Batch norm and a contrastive loss need two samples.

Requests = Iterator[list[Request]]


def bench_input(
    settings: Settings, placement: Placement, sweep: list[dict[str, Any]], steps: int | None, with_model: bool
) -> InputReport:
    with open_rank(settings, placement) as (backend, world, mesh), TemporaryDirectory() as scratch:
        synthetic = world.broadcast_from_rank0(lambda: synthetic_benchmark(settings, mesh.layout.dp))[0]
        generated = settings.has_images and not settings.datadir
        benchmark, data = _on_photographs(synthetic, Path(scratch)) if generated else _on_real_data(synthetic, world)
        split = benchmark.training_split(seed=0)
        world.note(f"{settings.family}: time {len(sweep)} loader(s) on {data}")
        # The loaders continue one stream, so none reads what an earlier one left in the page cache.
        shuffle = benchmark.order(len(split), seed=0)
        requests = training_requests(shuffle, benchmark.batching, mesh.replica, sys.maxsize)
        with explained(benchmark, backend, world):
            variants = [benchmark.variant(replace(settings, **changes)) for changes in sweep]
            loaders = [_time_loader(each, backend, world, split, requests, steps) for each in variants]
            model, remark = _time_model(synthetic, backend, world, mesh) if with_model else (None, "not timed")
    return InputReport(
        benchmark=settings.family,
        data=data,
        generated=generated,
        device=backend.describe(),
        world_size=world.size,
        cores=world.placement.cores,
        global_batch_size=benchmark.batching.global_size,
        samples_per_second=max(loader.samples_per_second for loader in loaders),
        loaders=loaders,
        model_samples_per_second=model,
        model_remark=remark,
    )


def _on_photographs(synthetic: Benchmark, folder: Path) -> tuple[Benchmark, str]:
    """Each rank writes its own images, since nodes need not share a temporary folder."""
    files = photographs.photographs(_PHOTOGRAPHS)
    size = f"{photographs.WIDTH} x {photographs.HEIGHT} pixels and {fmean(map(len, files)) / 1000:.0f} kB"
    return estimator_of(synthetic).on_photographs(files, folder), f"{len(files)} generated JPEGs of {size}"


def _on_real_data(synthetic: Benchmark, world: World) -> tuple[Benchmark, str]:
    settings, replicas = synthetic.settings, synthetic.batching.replicas
    if not settings.facts.is_built_in:
        return synthetic, f"its {len(synthetic.inputs.train):,} training samples"
    if settings.datadir:
        kind = type(synthetic)
        datadir = world.broadcast_from_rank0(lambda: converted(settings, settings.datadir, build=False)[0])
        benchmark = kind(settings, world.broadcast_from_rank0(lambda: kind.find_inputs(settings, datadir)), replicas)
    elif settings.mini:
        prepared = world.broadcast_from_rank0(lambda: prepare(settings, replicas, thorough=False))
        benchmark, datadir = prepared.benchmark, prepared.datadir
    else:
        raise InputError(f"--part input needs DATADIR: only images can be generated, and {settings.family} has none")
    return benchmark, f"{len(benchmark.inputs.train):,} samples in {datadir}"


def _time_loader(
    benchmark: Benchmark, backend: Backend, world: World, split: Split, requests: Requests, steps: int | None
) -> LoaderRate:
    """Time from the first request to the last batch, so that prefetching is timed too."""
    with Feed(benchmark, backend, split, world.placement.cores, training=True) as feed:
        feed.stage.connect(world)
        feed.stage.start()
        one_each = max(1, feed.workers)  # This many steps give each worker one.
        if feed.stage.has_collectives and world.size > 1:  # The ranks cannot each follow their own clock.
            [one_each] = world.host_max([one_each])
            steps = steps or _ROUNDS * one_each
        _drain(feed, backend, islice(requests, one_each))
        world.barrier()  # Ranks load at the same time, as in a run, since they share cores and disks.
        fallbacks, began = feed.stage.counts().get(FALLBACKS, 0), time.perf_counter()
        taken = _drain(feed, backend, islice(requests, steps) if steps else _for_some_seconds(requests, one_each))
        pace, fallbacks = taken / (time.perf_counter() - began), feed.stage.counts().get(FALLBACKS, 0) - fallbacks
        world.barrier()
        memory = peak_during(lambda: _drain(feed, backend, islice(requests, one_each)))
    paces, memories, all_fallbacks = zip(*world.gather((pace, memory, fallbacks)), strict=True)
    rate = min(paces) * benchmark.batching.global_size  # The slowest rank sets the rate of a run.
    decoder = feed.stage.log_values().get("decoder")
    world.note(f"{f'{decoder} decoder, ' * bool(decoder)}{feed.workers} worker(s): {figure(rate)} samples/s")
    return LoaderRate(decoder, feed.workers, taken, rate, max(memories) / 2**30, sum(all_fallbacks))


def _drain(feed: Feed, backend: Backend, requests: Iterable[list[Request]]) -> int:
    steps = sum(1 for _ in feed.load(requests))
    backend.synchronize()
    return steps


def _for_some_seconds(requests: Requests, workers: int) -> Requests:
    """Yield the same number of requests for each worker, so that they finish together."""
    deadline = time.perf_counter() + _SECONDS
    yield from islice(requests, workers)
    while time.perf_counter() < deadline:
        yield from islice(requests, workers)


def _time_model(benchmark: Benchmark, backend: Backend, world: World, mesh: Mesh) -> tuple[float | None, str | None]:
    """Return the model's samples/s and a remark. A CPU times a smaller batch, on which its rate is about the same."""
    steps, remark = default_steps(benchmark), None
    if backend.device.type == "cpu":
        batch = benchmark.synthetic_batch(_MIN_SAMPLES, torch.Generator().manual_seed(0))
        flops = estimator_of(benchmark).flops_per_sample([batch]) or 1  # A user's model may have no matmul.
        steps, affordable = _CPU_STEPS, int(_CPU_STEP_FLOPS / flops)
        if affordable < benchmark.batching.per_replica:
            smaller = benchmark.settings.batch_changes(affordable)
            if affordable < _MIN_SAMPLES or not smaller:
                return None, "not timed, since that takes long on a CPU; --part model does it"
            benchmark = benchmark.variant(replace(benchmark.settings, **smaller))
            remark = f"at batch {benchmark.batching.global_size}, to be quick on a CPU"
    world.note(f"warm up, then time {steps} step(s) of the model; --no-model leaves that out")
    seconds = fmean(time_steps(benchmark, backend, world, mesh, steps).step_seconds)
    return benchmark.batching.global_size / seconds, remark
