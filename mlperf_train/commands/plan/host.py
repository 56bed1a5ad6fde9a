"""Estimate the host memory that a job needs on each node, and find how much this machine has available."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from mlperf_train.backends.cpu.kernels import MAX_PACKED_BYTES
from mlperf_train.config.registry import estimator_of
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import FP32, Precision
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
RANK_BYTES = 0.7 * 2**30  # Python, torch and our libraries.
_ACCELERATOR_RANK_BYTES = 3 * 2**30  # An unmeasured allowance that includes the vendor's libraries and the compiler.
_WORKER_BYTES = 0.05 * 2**30  # A forked worker shares its other pages with its rank.
_PARKED_BYTES = 1 + 9 / 8
_COPIES_OF_HOST_WORK = 5  # At their peaks, a rank holds three as it sends the work, and the metric's process two.
_STEPS_AHEAD = 2  # Each worker prefetches this many steps.


class HostMemory(NamedTuple):
    """Bytes on one node."""

    processes: float
    training: float  # The whole step on a CPU; otherwise what the warm-up, checkpoints or FP4_STEPS keep here.
    batches: float
    data: float  # What a run loads at its start and keeps.

    @property
    def gib(self) -> float:
        return sum(self) / 2**30


def host_memory(
    benchmark: Benchmark, layout: Layout, cpu: Precision | None, ranks: int, held_batches: int | None = None
) -> HostMemory:
    """Estimate a node with `ranks` ranks. `cpu` is their precision if they train on the CPU.

    With `held_batches`, each rank keeps that many micro-batches in memory and has no loader.
    """
    settings, batching, estimator = benchmark.settings, benchmark.batching, estimator_of(benchmark)
    workers, has_loader = 0, held_batches is None
    if held_batches is None:
        workers = benchmark.useful_workers if settings.num_workers is None else settings.num_workers
        held_batches = (1 + _STEPS_AHEAD * workers) * (batching.accumulation + 1)  # Evaluation has its own loader.
    batches = held_batches * estimator.batch_bytes(has_loader)
    restores = settings.warmup_train_steps and not (layout.divides_model or layout.zero_stage)
    trained = estimator.trained_parameters() * FP32
    training = trained * bool(restores)
    if settings.fp4 and settings.fp4_steps and settings.freezes_weights and not cpu:
        # The frozen weights wait here in FP8. During the warm-up their FP4 form, which is larger, does too.
        frozen = estimator.memory(layout, Precision(Kernels(), 1)).weights - trained
        training += _PARKED_BYTES * frozen
    if settings.checkpoint_dir:  # The ranks share the work of copying the trained weights and the optimizer's state.
        whole = estimator.memory(Layout(), Precision(Kernels(), FP32))
        weights = whole.weights if benchmark.has_local_modules else min(whole.weights, trained)
        training += (weights + whole.optimizer) / layout.world_size
    if cpu:
        step = estimator.memory(layout, cpu)
        frozen = max(0, step.weights - trained)
        training += sum(step) + min(2 * frozen, MAX_PACKED_BYTES)
    processes = (RANK_BYTES if cpu else _ACCELERATOR_RANK_BYTES) + 2 * workers * _WORKER_BYTES
    if benchmark.has_host_metric and workers and not cpu:  # Each rank has a process that computes it beside training.
        processes += _WORKER_BYTES + _COPIES_OF_HOST_WORK * estimator.host_work_bytes()
    pinned_copies = 1 if cpu else 2
    data = estimator.resident_bytes(layout, ranks) * has_loader
    return HostMemory(ranks * processes, ranks * training, ranks * batches * pinned_copies, data)


def available_host_memory(running_ranks: int = 1) -> float:
    """Return the bytes available to this machine's ranks, including what the running ones already use."""
    free = psutil.virtual_memory().available + running_ranks * min(psutil.Process().memory_info().rss, RANK_BYTES)
    return min([free, *_cgroup_limits()])


def _cgroup_limits() -> list[int]:
    """Return the memory limits that Slurm or a container set on this process's cgroup and its parents."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # Versions 2 and 1.
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    limits.append(int((CGROUPS / controllers / folder / name).read_text()))
    return limits
