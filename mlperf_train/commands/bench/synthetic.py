"""Build a config's benchmark with random weights and synthetic batches. Nothing is downloaded or read."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mlperf_train.backends.base import Backend
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.data.loader import Batch, all_real
from mlperf_train.engine.run_spec import make_run_spec
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.settings import Settings
from mlperf_train.weights.checkpoint import Checkpoint, Part

DIFFERENT_BATCHES = 8
_OF_THE_WHOLE_RUN = ("steps", "cadence", "target")  # They make a run custom, but change no step.


class RandomWeights(Checkpoint):
    """Draw the weights on their device. The host would take minutes for a few layers of a large model."""

    @torch.no_grad()
    def load_parts(self, parts: Iterable[Part]) -> None:
        for name, _, destination in parts:
            destination.normal_(mean=float(destination.ndim == 1 and name.endswith("weight")), std=0.02)


def synthetic_benchmark(settings: Settings, replicas: int) -> tuple[Benchmark, list[str]]:
    """Return the benchmark and its warnings. A local MODEL gives the shape; otherwise the official model does."""
    assumed = Assumed(settings, replicas)
    if faults := [finding.message for finding in assumed.findings if finding.severity == "error"]:
        raise InputError(faults[0])
    guess = f"MODEL={settings.model_name} is not on this machine, so the benchmark's usual model is timed"
    return assumed.benchmark.variant(settings, checkpoint=RandomWeights(Path("random"), [])), [guess] * assumed.guessed


def logged_name(settings: Settings, replicas: int) -> str:
    """Return the name that runs of the whole model would log, which tells whether MLPerf's entries do the same work."""
    whole: dict[str, Any] = {"overwritten_num_layers": None} if settings.is_slice else {}
    benchmark = Assumed(replace(settings, **whole), replicas).benchmark
    spec = make_run_spec(benchmark, settings.mini and not settings.datadir)
    same_step = spec.facts.is_built_in and not settings.mini
    same_step &= all(trait in _OF_THE_WHOLE_RUN for trait, _ in spec.departures)
    return spec.facts.official_name if same_step else spec.name


def synthetic_batches(benchmark: Benchmark, backend: Backend, seed: int) -> list[Batch]:
    """Return micro-batches on the host, as a loader does, so that a timed step includes their upload."""
    generator, size = torch.Generator().manual_seed(seed), benchmark.batching.micro
    batches = [all_real(benchmark.synthetic_batch(size, generator), size) for _ in range(DIFFERENT_BATCHES)]
    if backend.pins_memory:
        return [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
    return batches
