"""A training or evaluation set, made of shards that know their length and are opened only to read samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mlperf_train.errors import reading

Sample = dict[str, Any]  # `Reader` adds "origin", the sample's name in messages, unless the shard has set it.
# Returns the samples from `start` up to `stop`. For small samples, one item may hold them all as a block of arrays.
Read = Callable[[int, int], list[Sample]]

_OPEN_SHARDS = 16


@dataclass(frozen=True, eq=False)
class Shard(ABC):
    """A description of one file or folder of samples. It holds no sample data."""

    samples_at_once: ClassVar[int] = 256  # For reading a whole shard.

    path: Path
    count: int

    @abstractmethod
    def open(self) -> Read: ...

    def files(self) -> Iterable[Path]:
        """Return the files that hold the samples. A shard with a file for each sample yields them one by one."""
        return [self.path]

    def own_files(self) -> Iterable[Path]:
        """Return the files that the other split must not use. A file whose rows are divided is not among them."""
        return self.files()

    @abstractmethod
    def contents(self, sample: Sample) -> list[Any]:
        """Return what identifies the sample, to detect it in the other split: images as bytes, or arrays of tokens."""

    def copies(self) -> list[Path]:
        """Return the files in the user cache that are read instead of the shard's own."""
        return []

    def origin(self, index: int) -> str:
        return f"{self.path}, sample {index}"


class Split:
    # An evaluation set that we hold out ourselves has this. It reads the samples and returns both splits again,
    # with all duplicates of a sample in the same split.
    redraw: Callable[[], tuple["Split", "Split"]] | None = None
    gather: Callable[[np.ndarray], list[Sample]] | None = None  # If it is set, it reads any indices in one call.

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = list(shards)
        self.starts = np.cumsum([0, *(shard.count for shard in shards)])

    def __len__(self) -> int:
        return int(self.starts[-1])


class Reader:
    """Reads a split. It owns the open files and their decoded data, so that none of it outlives a run."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._open = lru_cache(_OPEN_SHARDS)(lambda number: split.shards[number].open())

    def read(self, indices: np.ndarray) -> list[Sample]:
        """Return the samples at `indices`. Consecutive indices are read in one call."""
        if self._split.gather:
            return self._split.gather(indices)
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


def files_of(shards: Iterable[Shard]) -> Iterator[Path]:
    """Yield the shards' files. There can be millions, so callers do not keep them."""
    return (file for shard in shards for file in shard.files())


def read_chunks(shards: Sequence[Shard], indices: range | None = None) -> Iterator[list[Sample]]:
    """Yield the samples at `indices`, by default all, in order and a chunk at a time."""
    split = Split(shards)
    reader, indices = Reader(split), range(len(split)) if indices is None else indices
    size = min((shard.samples_at_once for shard in shards), default=1)
    for start in indices[::size]:
        yield reader.read(np.arange(start, min(start + size, indices.stop)))


def read_through(shards: Sequence[Shard], indices: range | None = None) -> Iterator[Sample]:
    return chain.from_iterable(read_chunks(shards, indices))
