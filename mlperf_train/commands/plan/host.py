"""The host memory that a job takes on each node, and how much this machine can give."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from mlperf_train.backends.cpu.kernels import MOST_PACKED_BYTES
from mlperf_train.config.registry import estimator_of
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import FP32, Precision
from mlperf_train.parallel.layout import Layout

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
RANK_BYTES = 0.7 * 2**30  # Python, torch and our libraries.
_ACCELERATOR_RANK_BYTES = 3 * 2**30  # An allowance, for the vendor's libraries and the compiler too.
_WORKER_BYTES = 0.05 * 2**30  # It shares the rest with its rank.
_STEPS_AHEAD = 2  # That each worker has ready.


class HostMemory(NamedTuple):
    """Bytes on one node."""

    processes: float
    training: float  # On a CPU the whole step; otherwise the weights that the warm-up restores.
    batches: float

    @property
    def gib(self) -> float:
        return sum(self) / 2**30


def host_memory(
    benchmark: Benchmark[Any, Any], layout: Layout, cpu: Precision | None, ranks: int, held_batches: int | None = None
) -> HostMemory:
    """Of a node with so many `ranks`, which compute on its CPU if `cpu` is their precision.

    With `held_batches`, a rank has that many micro-batches at hand, and no loader.
    """
    settings, batching, estimator = benchmark.settings, benchmark.batching, estimator_of(benchmark)
    workers = 0
    if held_batches is None:
        workers = benchmark.useful_workers if settings.num_workers is None else settings.num_workers
        held_batches = (1 + _STEPS_AHEAD * workers) * (batching.accumulation + 1)  # Evaluation has its own loader.
    pair = benchmark.synthetic_batch(2, torch.Generator().manual_seed(0))
    batches = held_batches * batching.micro * sum(tensor.nbytes for tensor in pair.values()) / 2
    restores = settings.warmup_train_steps and not (layout.divides_model or layout.zero_stage)
    trained = estimator.trained_parameters() * FP32
    training = trained * bool(restores)
    if cpu:
        step = estimator.memory(layout, cpu)
        frozen = max(0, step.weights - trained)
        training += sum(step) + min(2 * frozen, MOST_PACKED_BYTES)
    processes = (RANK_BYTES if cpu else _ACCELERATOR_RANK_BYTES) + 2 * workers * _WORKER_BYTES
    pinned_copies = 1 if cpu else 2
    return HostMemory(ranks * processes, ranks * training, ranks * batches * pinned_copies)


def host_room(running_ranks: int = 1) -> float:
    """The bytes that this machine's ranks can have. Those that run already have taken some, as this process has."""
    free = psutil.virtual_memory().available + running_ranks * min(psutil.Process().memory_info().rss, RANK_BYTES)
    return min([free, *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """Slurm and containers set them, on this process's group or one above it."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # Versions 2 and 1.
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    limits.append(int((CGROUPS / controllers / folder / name).read_text()))
    return limits
