"""Find a slow rank.

In a real step the fast ranks wait for the slow one, so all take the same time. Here each rank trains a shallow copy
of the model by itself, on the same batch, with no collective to wait in.
"""

import gc
import time
from collections.abc import Sequence
from statistics import median, quantiles
from typing import Any

from mlperf_train.backends.base import Backend
from mlperf_train.commands.bench.start import on_one_device
from mlperf_train.commands.bench.synthetic import synthetic_batches
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World

SLOW = 1.1  # Times the median of the other ranks.
_SETTLING_STEPS, _TIMED_STEPS = 3, 20


def time_alone(benchmark: Benchmark[Any, Any], backend: Backend, world: World) -> list[float]:
    """Seconds for each step of one micro-batch."""
    gc.collect()
    probe, seconds = estimator_of(benchmark).shallow_copy(on_one_device(benchmark.settings)), []
    stepper, batch = build_stepper(probe, backend, World(), Mesh()), synthetic_batches(probe, backend, seed=0)[0]
    for _ in range(backend.least_warm_up_steps + _SETTLING_STEPS + _TIMED_STEPS):
        world.barrier()  # All work at once, as in a run, since they share cores, power and cooling.
        began = time.perf_counter()
        backend.read_later(stepper.step([batch], 0.0))()
        seconds.append(time.perf_counter() - began)
    return seconds[-_TIMED_STEPS:]


def slow_ranks(seconds_of_ranks: Sequence[Sequence[float]]) -> list[int]:
    """Those that are slow in three steps out of four, so that a passing disturbance names nobody."""
    medians = [median(seconds) for seconds in seconds_of_ranks]
    return [
        rank
        for rank, seconds in enumerate(seconds_of_ranks)
        if quantiles(seconds, n=4)[0] > SLOW * median(medians[:rank] + medians[rank + 1 :])
    ]
