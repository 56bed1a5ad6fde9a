"""A config's benchmark with random weights, and batches for it. Nothing is downloaded, and no sample is read."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from mlperf_train.backends.base import Backend
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.data.loader import Batch
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.settings import Settings
from mlperf_train.weights.checkpoint import Checkpoint, Part

DIFFERENT_BATCHES = 8


class RandomWeights(Checkpoint):
    """Drawn where they will lie: the host's generator would take minutes for a few layers of 70B."""

    def __init__(self) -> None:
        super().__init__(Path("random"), [])

    @torch.no_grad()
    def load_parts(self, parts: Iterable[Part]) -> None:
        for name, _, destination in parts:
            destination.normal_(mean=float(destination.ndim == 1 and name.endswith("weight")), std=0.02)


def synthetic_benchmark(settings: Settings, replicas: int) -> tuple[Benchmark[Any, Any], list[str]]:
    """With warnings. A MODEL that is on this machine gives its shape; otherwise that is the benchmark's usual one."""
    assumed = Assumed(settings, replicas)
    if faults := [finding.message for finding in assumed.findings if finding.severity == "error"]:
        raise InputError(faults[0])
    guess = f"MODEL={settings.model_name} is not on this machine, so the benchmark's usual model is timed"
    return assumed.benchmark.variant(settings, checkpoint=RandomWeights()), [guess] * assumed.guessed


def synthetic_batches(benchmark: Benchmark[Any, Any], backend: Backend, seed: int) -> list[Batch]:
    """Micro-batches on the host, as a loader hands them over, so that their copy to the device is part of a step."""
    generator, size = torch.Generator().manual_seed(seed), benchmark.batching.micro
    real = {"real": torch.ones(size, dtype=torch.bool)}
    batches = [benchmark.synthetic_batch(size, generator) | real for _ in range(DIFFERENT_BATCHES)]
    if backend.pins_memory:
        return [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
    return batches
