"""Choose which samples share a row, from their lengths alone."""

from collections.abc import Iterator

import numpy as np

from mlperf_train.benchmarks.bert.shapes import MOST_IN_A_ROW, ROW_COUNTS_AS


def pack(lengths: np.ndarray, width: int, rng: np.random.Generator) -> list[list[int]]:
    """The numbers of the samples in each row. The rows come in a random order, and so do samples of one length.

    A row counts as two samples, so there are at least half as many rows as samples, however short those are.
    """
    waiting: list[list[int]] = [[] for _ in range(width + 1)]
    for number in rng.permutation(len(lengths)).tolist():
        waiting[lengths[number]].append(number)
    rows = [[waiting[length].pop() for length in row] for row in _lengths_of_rows(lengths, width)]
    too_few = max(0, -(-len(lengths) // ROW_COUNTS_AS) - len(rows))
    rows += [[row.pop()] for row in [row for row in rows if len(row) == MOST_IN_A_ROW][:too_few]]
    return [rows[number] for number in rng.permutation(len(rows))]


def _lengths_of_rows(lengths: np.ndarray, width: int) -> Iterator[list[int]]:
    """The longest sample that is left opens each row."""
    left = np.bincount(lengths, minlength=width + 1)
    for longest in range(width, 0, -1):
        while left[longest]:
            left[longest] -= 1
            others = _fullest(left, min(width - longest, 2 * longest))
            np.subtract.at(left, others, 1)
            yield [longest, *others]


def _fullest(left: np.ndarray, room: int) -> list[int]:
    """The lengths of up to two samples that fill the most of `room`. `left` counts the samples of each length.

    Two come before one, since rows of three must make up for those that one sample fills. Of the pairs, the one whose
    longer sample is most common wins, which leaves the most ways to fill later rows.
    """
    for total in range(room, 0, -1):
        shorter = np.arange(1, total // 2 + 1)
        longer = total - shorter
        plenty = (left[longer] - (longer == shorter)) * (left[shorter] > 0)
        if plenty.any():
            return [int(longer[plenty.argmax()]), int(shorter[plenty.argmax()])]
        if left[total]:
            return [total]
    return []
