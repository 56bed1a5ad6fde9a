"""A training or evaluation set: shards that know their length, and are opened only when a sample is wanted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from mlperf_train.errors import reading

Sample = dict[str, Any]  # The reader adds "origin", which names the sample in a message, if it is missing.
Read = Callable[[int, int], list[Sample]]  # The samples from `start` up to `stop`.

_OPEN_SHARDS = 16
_SAMPLES_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Shard(ABC):
    """Describes a file, and holds none of its samples."""

    path: Path
    count: int

    @abstractmethod
    def open(self) -> Read: ...

    def files(self) -> list[Path]:
        return [self.path]

    def own_files(self) -> list[Path]:
        """Those of `files` that the other split must not have. A file whose rows are divided is not one."""
        return self.files()

    @abstractmethod
    def contents(self, sample: Sample) -> list[Any]:
        """Return what identifies the sample, to detect it in the other split: images as bytes, or arrays of tokens."""

    def copies(self) -> list[Path]:
        """The files in the user cache that are read in the place of its own."""
        return []

    def origin(self, index: int) -> str:
        return f"{self.path}, sample {index}"


class Split:
    # Of an evaluation set that we draw ourselves: reads the samples, and gives both sets with copies kept together.
    redraw: Callable[[], tuple["Split", "Split"]] | None = None

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = list(shards)
        self.starts = np.cumsum([0, *(shard.count for shard in shards)])

    def __len__(self) -> int:
        return int(self.starts[-1])


class Reader:
    """Owns the open files and whatever they have decoded, so that none of it outlives a run."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._open = lru_cache(_OPEN_SHARDS)(lambda number: split.shards[number].open())

    def read(self, indices: np.ndarray) -> list[Sample]:
        """Neighbouring indices are fetched in one call."""
        numbers = np.searchsorted(self._split.starts, indices, side="right") - 1
        breaks = np.flatnonzero((np.diff(indices) != 1) | (np.diff(numbers) != 0)) + 1
        samples = []
        for first, end in zip([0, *breaks], [*breaks, len(indices)], strict=True):
            shard = self._split.shards[numbers[first]]
            start = int(indices[first] - self._split.starts[numbers[first]])
            with reading(shard.path):
                fetched = self._open(numbers[first])(start, start + int(end - first))
            samples += [{"origin": shard.origin(index), **sample} for index, sample in enumerate(fetched, start)]
        return samples


def read_through(split: Split) -> Iterator[tuple[int, list[Sample]]]:
    """All samples in order, a few at a time, each lot with the index of its first."""
    reader = Reader(split)
    for start in range(0, len(split), _SAMPLES_AT_ONCE):
        yield start, reader.read(np.arange(start, min(start + _SAMPLES_AT_ONCE, len(split))))
