"""Time a benchmark's training steps, taken as the engine takes them."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, cycle, islice, pairwise
from pathlib import Path

from mlperf_train.backends.base import Backend
from mlperf_train.commands.bench.synthetic import synthetic_batches
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.engine.trace import TRACED_STEPS, Tracer
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World

_MAX_STEPS, _MIN_STEPS, _ENOUGH_MICRO_BATCHES = 20, 3, 200


@dataclass(frozen=True)
class Timing:
    """One rank's measurements."""

    build_seconds: float
    warm_up_seconds: float
    step_seconds: list[float]
    peak_bytes: int
    last_loss: float
    batches: list[Batch]  # The micro-batches of the timed steps.


def default_steps(benchmark: Benchmark) -> int:
    return max(_MIN_STEPS, min(_MAX_STEPS, _ENOUGH_MICRO_BATCHES // benchmark.batching.accumulation))


def time_steps(
    benchmark: Benchmark, backend: Backend, world: World, mesh: Mesh, steps: int, trace: Path | None = None
) -> Timing:
    gc.collect()  # Free any earlier model before this one is built.
    began = time.perf_counter()
    stepper = build_stepper(benchmark, backend, world, mesh)
    backend.synchronize()
    build_seconds = time.perf_counter() - began
    accumulation, pool = benchmark.batching.accumulation, synthetic_batches(benchmark, backend, mesh.replica)
    batches, numbers = cycle(pool), count()

    def queue_step() -> Callable[[], float]:
        rate = benchmark.learning_rate(min(next(numbers), benchmark.last_step - 1))
        return backend.read_async(stepper.step(list(islice(batches, accumulation)), rate))

    began = time.perf_counter()
    warm_up(benchmark, stepper, backend, evaluates=False)
    queue_step()()  # The warm-up may use fewer micro-batches, so take one whole step too.
    world.barrier()
    warm_up_seconds = time.perf_counter() - began

    # As in a run, a loss is read after the next step is queued. Two reads are one step apart.
    ends, previous = [], queue_step()
    for _ in range(steps + 1):
        latest = queue_step()
        previous()
        ends.append(time.perf_counter())
        previous = latest
    loss, peak = previous(), backend.peak_memory()
    if trace:
        _write_trace(queue_step, backend, trace)
    seconds = [later - earlier for earlier, later in pairwise(ends)]
    timed = list(islice(cycle(pool), 2 * accumulation, (2 + steps) * accumulation))
    return Timing(build_seconds, warm_up_seconds, seconds, peak, loss, timed)


def _write_trace(queue_step: Callable[[], Callable[[], float]], backend: Backend, path: Path) -> None:
    """Profile extra steps, since the profiler would slow the timed ones."""
    tracer = Tracer(backend)
    try:
        for _ in range(TRACED_STEPS):
            tracer.begin_step()
            read_loss = queue_step()
        read_loss()
    finally:
        tracer.stop()
    tracer.export(path)
