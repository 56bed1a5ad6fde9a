"""Find a slow rank.

In a real step the fast ranks wait for the slow one, so all take the same time. Here each rank trains a shallow copy
of the model on the same batch, with no collectives.
"""

import gc
import time
from collections.abc import Sequence
from statistics import median, quantiles

from mlperf_train.backends.base import Backend
from mlperf_train.commands.bench.synthetic import synthetic_batches
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World

SLOW = 1.1  # A rank is slow if it takes this many times the median of the other ranks.
_SETTLING_STEPS, _TIMED_STEPS = 3, 20


def time_alone(benchmark: Benchmark, backend: Backend, world: World) -> list[float]:
    """Return the duration of each step, in seconds. A step has one micro-batch."""
    gc.collect()
    probe, seconds = estimator_of(benchmark).shallow_copy(benchmark.settings.on_one_device()), []
    stepper, batch = build_stepper(probe, backend, World(), Mesh()), synthetic_batches(probe, backend, seed=0)[0]
    for _ in range(backend.min_warm_up_steps + _SETTLING_STEPS + _TIMED_STEPS):
        world.barrier()  # Ranks work at the same time, since they share cores, power and cooling.
        began = time.perf_counter()
        backend.read_async(stepper.step([batch], 0.0))()
        seconds.append(time.perf_counter() - began)
    return seconds[-_TIMED_STEPS:]


def slow_ranks(seconds_of_ranks: Sequence[Sequence[float]]) -> list[int]:
    """Return the ranks that are slow in three steps out of four, so that a brief disturbance blames none."""
    medians = [median(seconds) for seconds in seconds_of_ranks]
    return [
        rank
        for rank, seconds in enumerate(seconds_of_ranks)
        if quantiles(seconds, n=4)[0] > SLOW * median(medians[:rank] + medians[rank + 1 :])
    ]
