"""The reference's data order: each of its loaders draws shards with replacement, and reads through a shuffle buffer."""

from functools import lru_cache

import numpy as np

# The reference runs on 32 GPUs have these loaders and this batch. Here they stay the same on any number of ranks.
_LOADERS, _BATCH = 128, 8
_BUFFER = 1000


class ResampledShards:
    """The loaders take turns. Where the reference's buffer slides, this one is filled and emptied."""

    def __init__(self, starts: np.ndarray, seed: int) -> None:
        """`starts` holds each shard's first index, then the number of samples."""
        self._starts, self.seed = starts, seed
        self._shards = [np.empty(0, int)] * _LOADERS  # What each loader has drawn so far.
        self._buffer = lru_cache(2 * _LOADERS)(self._fill)

    def at(self, positions: np.ndarray) -> np.ndarray:
        batches, within = np.divmod(positions, _BATCH)
        turns, loaders = np.divmod(batches, _LOADERS)
        places = zip(
            loaders.tolist(), *(each.tolist() for each in np.divmod(turns * _BATCH + within, _BUFFER)), strict=True
        )
        return np.array([self._buffer(loader, number)[offset] for loader, number, offset in places])

    def _fill(self, loader: int, number: int) -> np.ndarray:
        wanted = number * _BUFFER + np.random.default_rng([self.seed, 1, loader, number]).permutation(_BUFFER)
        counts, shards = np.diff(self._starts), self._shards[loader]
        while counts[shards].sum() <= wanted.max():
            more = np.random.default_rng([self.seed, 0, loader, len(shards)]).integers(
                len(counts), size=len(shards) + 1
            )
            shards = self._shards[loader] = np.append(shards, more)
        ends = np.cumsum(counts[shards])
        draws = np.searchsorted(ends, wanted, side="right")
        return self._starts[shards[draws] + 1] - (ends[draws] - wanted)
