"""Recognise a user's model and data, which have no files whose digests could be compared."""

import numpy as np
import torch
from torch import Tensor

from mlperf_train.data.datasets import own_randomness, seed_all
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.dataset_benchmark import DatasetBenchmark
from mlperf_train.interface.whole_model import WholeModel

Sketches = dict[str, list[float]]
_SAMPLES, _VALUES = 16, 8


def model_sketches(benchmark: Benchmark, stepper: Stepper) -> Sketches:
    """Describe the shapes of the trained weights, and the values of the frozen ones, which no checkpoint holds."""
    if not isinstance(benchmark, DatasetBenchmark):
        return {}
    [stage] = stepper.models()
    assert isinstance(stage, WholeModel)
    whole = stage.untrained_tensors()
    frozen = {name: whole.get(name, each) for name, each in stage.model.named_parameters() if not each.requires_grad}
    shapes: Sketches = {name: list(shape) for name, shape in benchmark.trained_shapes().items()}
    return shapes | {name: _sketch(each) for name, each in frozen.items()}


def sample_sketches(benchmark: Benchmark) -> Sketches:
    """Describe the batches that the warm-up reads too. A field that differs between two readings is left out."""

    def read() -> Sketches:
        with own_randomness():
            seed_all(0)
            batches = {
                split: next(benchmark.warm_up_batches(_SAMPLES, torch.Generator().manual_seed(0), split == "training"))
                for split in ("training", "evaluation")
            }
        return {f"{split} {name}": _sketch(each) for split, batch in batches.items() for name, each in batch.items()}

    if not isinstance(benchmark, DatasetBenchmark):
        return {}
    first, second = read(), read()
    return {name: values for name, values in first.items() if values == second.get(name)}


def differing(saved: Sketches, now: Sketches) -> list[str]:
    """Name what differs by more than another processor's rounding would explain."""
    pairs = {name: (saved[name], now[name]) for name in saved if name in now}
    return [name for name, (a, b) in pairs.items() if len(a) != len(b) or not np.allclose(a, b, rtol=1e-5, atol=1e-5)]


def _sketch(tensor: Tensor) -> list[float]:
    flat = tensor.detach().flatten()
    sampled = flat[:: max(1, len(flat) // 4096)].cpu().double().nan_to_num(0, 0, 0)
    return [len(flat), *(part.mean().item() for part in sampled.chunk(_VALUES) if len(part))]
