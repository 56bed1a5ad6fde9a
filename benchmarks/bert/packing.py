"""Choose which samples share a row, from their lengths alone."""

from collections.abc import Iterator

import numpy as np

from mlperf_train.benchmarks.bert.shapes import MAX_PER_ROW, ROW_COUNTS_AS


def pack(lengths: np.ndarray, width: int, rng: np.random.Generator) -> list[list[int]]:
    """Return the sample indices in each row. The rows are in random order, and so are samples of equal length.

    A row counts as two samples, so there are at least half as many rows as samples, however short the samples are.
    """
    waiting: list[list[int]] = [[] for _ in range(width + 1)]
    for number in rng.permutation(len(lengths)).tolist():
        waiting[lengths[number]].append(number)
    rows = [[waiting[length].pop() for length in row] for row in _lengths_of_rows(lengths, width)]
    too_few = max(0, -(-len(lengths) // ROW_COUNTS_AS) - len(rows))
    rows += [[row.pop()] for row in [row for row in rows if len(row) == MAX_PER_ROW][:too_few]]
    return [rows[number] for number in rng.permutation(len(rows))]


def _lengths_of_rows(lengths: np.ndarray, width: int) -> Iterator[list[int]]:
    """Yield the sample lengths in each row. Each row starts with the longest remaining sample."""
    left = np.bincount(lengths, minlength=width + 1)
    for longest in range(width, 0, -1):
        while left[longest]:
            left[longest] -= 1
            others = _fullest(left, min(width - longest, 2 * longest))
            np.subtract.at(left, others, 1)
            yield [longest, *others]


def _fullest(left: np.ndarray, room: int) -> list[int]:
    """Return the lengths of up to two samples that best fill `room`. `left` counts the remaining samples by length.

    A pair beats a single sample, since rows of three must make up for rows of one. Among pairs, the one whose longer
    sample has the most common length wins, which leaves the most ways to fill later rows.
    """
    for total in range(room, 0, -1):
        shorter = np.arange(1, total // 2 + 1)
        longer = total - shorter
        available = (left[longer] - (longer == shorter)) * (left[shorter] > 0)
        if available.any():
            return [int(longer[available.argmax()]), int(shorter[available.argmax()])]
        if left[total]:
            return [total]
    return []
