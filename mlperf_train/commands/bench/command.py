"""Carry out `mlperf-train bench` on one rank."""

import math
import socket
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median, pstdev

from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_rank
from mlperf_train.commands.bench.memory_check import memory_shortage
from mlperf_train.commands.bench.projection import Projection, project
from mlperf_train.commands.bench.ranks import slow_ranks, time_alone
from mlperf_train.commands.bench.report import Rank, Report, Spread
from mlperf_train.commands.bench.synthetic import logged_name, synthetic_benchmark
from mlperf_train.commands.bench.timing import Timing, default_steps, time_steps
from mlperf_train.commands.layout_check import require_sound_layout
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.explain import explained
from mlperf_train.engine.trace import read_profile, trace_files
from mlperf_train.errors import InputError, note
from mlperf_train.host.accelerators import peak_tflops
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.settings import Settings


def bench(
    settings: Settings, placement: Placement, steps: int | None, trace_dir: Path | None, project_to: Layout | None
) -> Report:
    """With `project_to`, time a slice on one device and project the result to that layout."""
    with open_rank(settings, placement) as (backend, world, mesh):
        benchmark, warnings = world.broadcast_from_rank0(lambda: synthetic_benchmark(settings, mesh.layout.dp))
        name = world.broadcast_from_rank0(lambda: logged_name(settings, mesh.layout.dp))
        shortage = memory_shortage(benchmark, mesh.layout, backend.name == "cpu", placement.local_size)
        if first_shortage := next(filter(None, world.gather(shortage)), None):
            raise InputError(first_shortage)
        traces = world.broadcast_from_rank0(lambda: trace_files(trace_dir, world.size) if trace_dir else [])
        require_sound_layout(settings, backend, world, mesh)
        steps = steps or default_steps(benchmark)
        for warning in warnings:
            world.note(f"warning: {warning}")
        world.note(f"{settings.family}: warm up, then time {steps} step(s) on {world.size} x {backend.describe()}")
        with explained(benchmark, backend, world):
            timing = time_steps(benchmark, backend, world, mesh, steps, traces[world.rank] if traces else None)
            report = _summarise(benchmark, backend, world, mesh.layout, timing)
            ranks = _compare_ranks(benchmark, backend, world) if world.size > 1 else []
            projection = _project(benchmark, backend, project_to, timing) if project_to else None
    if traces and placement.rank == 0:
        report = replace(report, traces=list(map(str, traces)), profile=read_profile(traces[0]))
    return replace(report, ranks=ranks, projection=projection, logged_as=name)


def _summarise(benchmark: Benchmark, backend: Backend, world: World, layout: Layout, timing: Timing) -> Report:
    """Report this rank's times, which collectives keep equal to the others', and the largest peak memory."""
    settings, batch = benchmark.settings, benchmark.batching.global_size
    estimator = estimator_of(benchmark)
    own = estimator.flops_per_sample(timing.batches), estimator.tokens_per_sample(timing.batches), timing.peak_bytes
    flops, tokens, peaks = zip(*world.gather(own), strict=True)
    step_seconds, rates = fmean(timing.step_seconds), [batch / seconds for seconds in timing.step_seconds]
    tflops = batch / step_seconds * fmean(flops) / world.size / 1e12
    peak = peak_tflops(backend.describe(), backend.matmul_precision)
    return Report(
        benchmark=settings.family,
        layers=estimator.layers,
        device=backend.describe(),
        precision=backend.matmul_precision,
        provider=backend.kernels.matmuls.description or None,
        world_size=world.size,
        layout=layout,
        global_batch_size=batch,
        micro_batch_size=benchmark.batching.micro,
        sequence_length=tokens[0] if len(set(tokens)) == 1 else fmean(tokens),
        steps=len(rates),
        step_seconds=step_seconds,
        samples_per_second=batch / step_seconds,
        spread=Spread(min(rates), median(rates), max(rates), pstdev(rates)),
        flops_per_sample=fmean(flops),
        tflops_per_device=tflops,
        peak_tflops=peak,
        share_of_peak=tflops / peak if peak else None,
        peak_memory_gib=max(peaks) / 2**30,
        build_seconds=timing.build_seconds,
        warm_up_seconds=timing.warm_up_seconds,
        loss_is_finite=math.isfinite(timing.last_loss),
        is_slice=settings.is_slice,
    )


def _compare_ranks(benchmark: Benchmark, backend: Backend, world: World) -> list[Rank]:
    hosts, seconds = zip(*world.gather((socket.gethostname(), time_alone(benchmark, backend, world))), strict=True)
    slow = slow_ranks(seconds)
    return [Rank(rank, host, median(seconds[rank]), rank in slow) for rank, host in enumerate(hosts)]


def _project(benchmark: Benchmark, backend: Backend, layout: Layout, timing: Timing) -> Projection:
    """Time a shallower slice too, to separate a layer's time from that of the embedding and the head."""
    layers = benchmark.settings.overwritten_num_layers
    timings = {layers: timing}
    if fewer := layers // 2:
        note(f"{benchmark.settings.family}: the same with {fewer} layer(s), for the projection")
        shallower = synthetic_benchmark(replace(benchmark.settings, overwritten_num_layers=fewer), replicas=1)[0]
        timings[fewer] = time_steps(
            shallower, backend, World(), Mesh(shallower.settings.layout(1)), len(timing.step_seconds)
        )
    return project(benchmark, layout, {depth: median(each.step_seconds) for depth, each in timings.items()})
