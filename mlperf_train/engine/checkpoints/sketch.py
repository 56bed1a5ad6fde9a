"""Recognise a user's model and data, which have no files whose digests could be compared."""

import numpy as np
import torch
from torch import Tensor

from mlperf_train.data.datasets import own_randomness, seed_all
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.dataset_benchmark import DatasetBenchmark
from mlperf_train.interface.whole_model import WholeModel

Sketches = dict[str, list[float]]
_SAMPLES, _VALUES = 16, 8


class StartingModel:
    """A user's model as it was built. For our own benchmarks, whose weights have a digest, it is empty."""

    def __init__(self, benchmark: Benchmark, stepper: Stepper) -> None:
        self.sketches: Sketches = {}  # The shapes of the trained weights, and some values of the frozen ones.
        self.frozen: dict[str, Tensor] = {}  # The frozen weights, unless they are sharded.
        if isinstance(benchmark, DatasetBenchmark):
            [stage] = stepper.models()
            assert isinstance(stage, WholeModel)
            frozen: dict[str, Tensor] = {
                name: each for name, each in stage.model.named_parameters() if not each.requires_grad
            }
            whole = frozen | stage.untrained_tensors()
            self.sketches = {name: list(shape) for name, shape in benchmark.trained_shapes().items()}
            self.sketches |= {name: _sketch(whole[name]) for name in frozen}
            self.frozen = frozen if isinstance(stepper, DataParallelStepper) else {}
        self._marks = {name: (each._version, _sampled(each).clone()) for name, each in self.frozen.items()}

    def changed_frozen(self) -> dict[str, Tensor]:
        """Return the weights without a gradient that training changes all the same, such as a moving average."""
        return {name: each for name, each in self.frozen.items() if _has_changed(each, *self._marks[name])}


def _has_changed(weight: Tensor, version: int, sampled: Tensor) -> bool:
    return weight._version != version or not torch.equal(_sampled(weight), sampled)  # `.data` bypasses the version.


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
    sampled = _sampled(tensor).cpu().double().nan_to_num(0, 0, 0)
    return [tensor.numel(), *(part.mean().item() for part in sampled.chunk(_VALUES) if len(part))]


def _sampled(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // 4096 | 1]
