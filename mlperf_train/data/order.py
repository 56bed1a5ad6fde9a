"""Which samples each rank takes. The global batches depend on the seed alone, never on the number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Batching:
    per_replica: int  # Samples for each optimizer step.
    micro: int
    evaluation: int
    replicas: int

    @property
    def global_size(self) -> int:
        return self.per_replica * self.replicas

    @property
    def accumulation(self) -> int:
        return self.per_replica // self.micro


@dataclass(frozen=True)
class Request:
    """One micro-batch, before it is read."""

    indices: np.ndarray
    real: int  # Samples from here on only fill the batch.
    seeds: range | None  # One for each training sample, for its augmentation.


class Shuffle:
    """An endless stream in which each epoch holds every sample once, in an order of its own.

    Samples move in runs of neighbours, which a rank can read in one call. Where the runs begin changes every epoch.
    """

    def __init__(self, count: int, run: int, seed: int) -> None:
        self._count, self._run, self.seed = count, run, seed
        self._epoch = lru_cache(2)(self._draw_epoch)
        self._epoch(0)  # The rules let this happen before the clock starts.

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


def training_requests(shuffle: Shuffle, batching: Batching, replica: int, steps: int) -> Iterator[list[Request]]:
    for step in range(steps):
        first = step * batching.global_size + replica * batching.per_replica
        requests = []
        for start in range(first, first + batching.per_replica, batching.micro):
            seed = (shuffle.seed << 64) + start
            indices = shuffle.at(np.arange(start, start + batching.micro))
            requests.append(Request(indices, batching.micro, range(seed, seed + batching.micro)))
        yield requests


def evaluation_size(count: int, batching: Batching) -> int:
    """The batch size that covers a replica's share in as few batches as allowed, with the least filler."""
    share = -(-count // batching.replicas)
    return -(-share // -(-share // batching.evaluation))


def evaluation_requests(count: int, batching: Batching, replica: int) -> Iterator[list[Request]]:
    """Every sample once. All ranks get equally many batches of one size, so nothing recompiles or waits."""
    size = evaluation_size(count, batching)
    for first in range(0, count, size * batching.replicas):
        indices = np.arange(size) + first + replica * size
        yield [Request(indices % count, int((indices < count).sum()), None)]
