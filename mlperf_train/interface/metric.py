"""Evaluation metrics. Each collects one rank's results and owns their reduction over all ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.parallel.world import World


class Metric(ABC):
    @abstractmethod
    def update(self, outputs: Sequence[Tensor], real: Tensor) -> None:
        """Add what `Benchmark.evaluate` returned for one batch. `real` is false for the rows that pad the batch."""

    @abstractmethod
    def compute(self, world: World) -> dict[str, float]:
        """Return the results for the whole set. Every rank calls this. `Facts.metric` names the one with a target."""

    def examples(self) -> dict[str, bytes]:
        """Return files that show this rank's results, by their suffixes. Offline evaluation saves those of rank 0."""
        return {}


class HostMetric(Metric):
    """A metric whose last part keeps the hosts busy for seconds. On an accelerator, training goes on beside that."""

    name: str

    @abstractmethod
    def host_work(self, world: World) -> Callable[[], Any]:
        """Return this rank's share of that part. Another process may call it, so it must pickle and use no device."""

    @staticmethod
    @abstractmethod
    def combine(shares: list[Any]) -> float:
        """Return the metric, given what each rank's share returned."""

    def compute(self, world: World) -> dict[str, float]:
        return {self.name: self.combine(world.gather(self.host_work(world)()))}


class RatioOfSums(Metric):
    """Divides the sum of the samples' numerators by the sum of their denominators, which are 1 if there are none."""

    def __init__(self, name: str, backend: Backend) -> None:
        self._name = name
        self._totals = torch.zeros(2, dtype=backend.widest_float, device=backend.device)

    def update(self, outputs: Sequence[Tensor], real: Tensor) -> None:
        pair = outputs if len(outputs) > 1 else (*outputs, real)
        self._totals += torch.stack([output.to(self._totals.dtype) for output in pair]).where(real, 0).sum(1)

    def compute(self, world: World) -> dict[str, float]:
        numerator, denominator = world.all_reduce(self._totals)
        return {self._name: (numerator / denominator).item()}


class WholeSetMetric(Metric):
    """Copies all samples' outputs to every host, in the set's order, and calls `function` on them as floats."""

    def __init__(self, name: str, backend: Backend, function: Callable[..., Tensor | float]) -> None:
        self._name, self._dtype, self._function = name, backend.widest_float, function
        self._batches: list[list[Tensor]] = []

    def update(self, outputs: Sequence[Tensor], real: Tensor) -> None:
        self._batches.append([tensor.to(self._dtype) for tensor in (real, *outputs)])

    def compute(self, world: World) -> dict[str, float]:
        real, *outputs = (_gather(torch.stack(parts), world) for parts in zip(*self._batches, strict=True))
        # NumPy drops the padding, so that no shape on the device depends on values.
        return {self._name: float(self._function(*(torch.from_numpy(output[real > 0]) for output in outputs)))}


def _gather(own: Tensor, world: World) -> np.ndarray:
    """Interleave the ranks' [batches, size, ...] tensors. This uses an all-reduce, which every device supports."""
    slots = [own if rank == world.rank else torch.zeros_like(own) for rank in range(world.size)]
    return world.all_reduce(torch.stack(slots, dim=1)).cpu().flatten(0, 2).numpy()
