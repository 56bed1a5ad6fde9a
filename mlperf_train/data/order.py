"""Choose each rank's samples. The global batches depend only on the seed, not on the number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
import numpy.ma  # Otherwise `np.unique` imports it on the clock.


@dataclass(frozen=True)
class Batching:
    per_replica: int  # Samples per optimizer step.
    micro: int
    evaluation: int
    replicas: int
    fixed_evaluation: bool = False  # If true, evaluation has the same batches on any number of replicas.

    @property
    def global_size(self) -> int:
        return self.per_replica * self.replicas

    @property
    def accumulation(self) -> int:
        return self.per_replica // self.micro


@dataclass(frozen=True)
class Request:
    """The samples to read for one micro-batch."""

    indices: np.ndarray
    real: int  # The number of real samples. The rest are padding.
    seeds: range | None  # One augmentation seed per training sample.


class Order(Protocol):
    """An endless stream of sample indices."""

    seed: int  # With a sample's position, it seeds the sample's augmentation.

    def at(self, positions: np.ndarray) -> np.ndarray: ...


class Shuffle:
    """An endless stream of indices in which each epoch holds every sample once, in a new order.

    Samples are shuffled in runs of `run` neighbours, so that a rank can read each run in one call. The boundaries
    between runs shift every epoch.
    """

    def __init__(self, count: int, run: int, seed: int) -> None:
        self._count, self._run, self.seed = count, run, seed
        self._epoch = lru_cache(2)(self._draw_epoch)
        self._epoch(0)  # The rules allow this before the timed region.

    def at(self, positions: np.ndarray) -> np.ndarray:
        epochs, offsets = np.divmod(positions, self._count)
        indices = np.empty_like(positions)
        for epoch in np.unique(epochs):
            runs, shift = self._epoch(int(epoch))
            number, within = np.divmod(offsets[epochs == epoch], self._run)
            indices[epochs == epoch] = (runs[number] * self._run + within + shift) % self._count
        return indices

    def _draw_epoch(self, epoch: int) -> tuple[np.ndarray, int]:
        generator = np.random.default_rng([self.seed, epoch])
        whole_runs = self._count // self._run
        return np.append(generator.permutation(whole_runs), whole_runs), int(generator.integers(self._count))


@dataclass
class Sequential:
    """The order of the files, in every epoch."""

    count: int
    seed: int

    def at(self, positions: np.ndarray) -> np.ndarray:
        return positions if positions.max() < self.count else positions % self.count  # The division is slow.


def training_requests(
    order: Order, batching: Batching, replica: int, steps: int, first_step: int = 0
) -> Iterator[list[Request]]:
    for step in range(first_step, steps):
        first = step * batching.global_size + replica * batching.per_replica
        requests = []
        for start in range(first, first + batching.per_replica, batching.micro):
            seed = (order.seed << 64) + start
            indices = order.at(np.arange(start, start + batching.micro))
            requests.append(Request(indices, batching.micro, range(seed, seed + batching.micro)))
        yield requests


def evaluation_size(count: int, batching: Batching) -> int:
    """Return the batch size that covers a replica's samples in the fewest batches, with the least padding."""
    per_replica = count if batching.fixed_evaluation else -(-count // batching.replicas)
    return -(-per_replica // -(-per_replica // batching.evaluation))


def evaluation_requests(
    count: int, batching: Batching, replica: int, seed: int | None = None
) -> Iterator[list[Request]]:
    """Yield every sample once. All ranks get the same number and size of batches, so none recompiles or waits."""
    size = evaluation_size(count, batching)
    for first in range(0, count, size * batching.replicas):
        indices = np.arange(size) + first + replica * size
        seeds = None if seed is None else range(start := (seed << 64) + first + replica * size, start + size)
        yield [Request(indices % count, int((indices < count).sum()), seeds)]
