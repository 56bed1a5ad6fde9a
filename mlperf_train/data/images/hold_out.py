"""Hold out an evaluation set from images that have no splits. Duplicates of an image stay in the same split."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mlperf_train.data.overlap import keys_of
from mlperf_train.data.pool import map_files
from mlperf_train.data.split import Sample, Shard, Split, files_of, read_through
from mlperf_train.errors import note
from mlperf_train.host.cache import entry_for, write_entry

# Takes each shard's image ids, which duplicates share, and returns the ids to hold out.
Choose = Callable[[list[np.ndarray]], np.ndarray]


class Divisible(Shard):
    """A shard with one image in each sample."""

    @abstractmethod
    def select(self, indices: np.ndarray) -> "Divisible": ...

    def contents(self, sample: Sample) -> list[bytes]:
        return [sample["image"]]

    def source(self) -> str:
        """Describe where in its files the images are, if that can vary. The text is part of a cache key."""
        return ""


def hold_out(shards: Sequence[Divisible], choose: Choose) -> tuple[Split, Split]:
    """Split the images without reading them. All count as distinct until the evaluation set's `redraw` is called."""
    train, evaluation = _divide(shards, choose, np.arange(len(Split(shards))))
    evaluation.redraw = partial(_redraw, shards, choose)
    return train, evaluation


def _redraw(shards: Sequence[Divisible], choose: Choose) -> tuple[Split, Split]:
    numbers: dict[int, int] = {}
    images = np.array([numbers.setdefault(digest, len(numbers)) for digest in _digests(shards).tolist()])
    train, evaluation = _divide(shards, choose, images)
    note(f"the data has no evaluation split, so {len(evaluation):,} of the {len(images):,} samples are held out")
    return train, evaluation


def _divide(shards: Sequence[Divisible], choose: Choose, images: np.ndarray) -> tuple[Split, Split]:
    borders = Split(shards).starts[1:-1]
    held = np.split(np.isin(images, choose(np.split(images, borders))), borders)

    def side(evaluation: bool) -> Split:
        chosen = (shard.select(np.flatnonzero(each == evaluation)) for shard, each in zip(shards, held, strict=True))
        return Split([shard for shard in chosen if shard.count])

    return side(False), side(True)


def _digests(shards: Sequence[Divisible]) -> np.ndarray:
    entry = entry_for("contents", files_of(shards), repr([(shard.count, shard.source()) for shard in shards]))
    if entry.is_file():
        return np.fromfile(entry, np.uint64)
    size = sum(file.stat().st_size for file in files_of(shards))
    digests = np.concatenate(map_files(_read_digests, shards, size, "looking for duplicates"))
    write_entry(entry, digests.tobytes())
    return digests


def _read_digests(shard: Shard) -> np.ndarray:
    return keys_of(shard, read_through([shard]))["digest"]
