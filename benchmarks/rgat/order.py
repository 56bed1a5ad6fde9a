"""Shuffle the seeds without a table. Drawing one of 95 million entries would stop a run for seconds in each epoch."""

from dataclasses import dataclass

import numpy as np

from mlperf_train.benchmarks.rgat.sampler import mix

_ROUNDS = 6


@dataclass
class ComputedShuffle:
    """Each epoch is a Feistel network's permutation. A result beyond the last sample goes through it again."""

    count: int
    seed: int

    def at(self, positions: np.ndarray) -> np.ndarray:
        epochs, offsets = np.divmod(positions, self.count)
        keys = mix(np.random.SeedSequence(self.seed).generate_state(_ROUNDS, np.uint64)[:, None] + epochs.astype("u8"))
        bits = np.uint64(max(2, (self.count.bit_length() + 1) // 2))
        mask, indices, open_ones = np.uint64(2 ** int(bits) - 1), offsets.astype("u8"), np.arange(len(positions))
        while len(open_ones):
            left, right = indices[open_ones] >> bits, indices[open_ones] & mask
            for key in keys[:, open_ones]:
                left, right = right, left ^ mix(key + right) & mask
            indices[open_ones] = left << bits | right
            open_ones = open_ones[indices[open_ones] >= self.count]
        return indices.astype(positions.dtype)
