"""Expect a throughput at a size that nobody has published, from the entries on both sides of it."""

import math
from collections.abc import Callable, Sequence
from statistics import median

from mlperf_train.score.entries import Entry
from mlperf_train.score.published.table import nearest_round


def on_both_sides(entries: Sequence[Entry], size: int, wanted_round: str | None) -> list[Entry]:
    """Return the entries of the next smaller and the next larger size, from one round if any round has both."""

    def sides(among: Sequence[Entry]) -> tuple[int, ...]:
        sizes = {entry.accelerators for entry in among if entry.accelerators}
        below, above = [each for each in sizes if each < size], [each for each in sizes if each > size]
        return (max(below), min(above)) if below and above else ()

    rounds = {entry.round for entry in entries}
    whole = {name for name in rounds if sides([entry for entry in entries if entry.round == name])}
    pool = nearest_round([entry for entry in entries if entry.round in whole], wanted_round) or entries
    at_each_side = ([entry for entry in pool if entry.accelerators == side] for side in sides(pool))
    return [entry for alike in at_each_side for entry in nearest_round(alike, wanted_round)]


def interpolated(entries: Sequence[Entry], size: int, rate: Callable[[Entry], float]) -> float:
    """Assume that each doubling between the two sizes loses the same share. `rate` is scaled to `size` already."""
    low, high = sorted({entry.accelerators or 0 for entry in entries})
    at_low, at_high = (median(rate(entry) for entry in entries if entry.accelerators == side) for side in (low, high))
    return at_low * math.pow(at_high / at_low, math.log(size / low) / math.log(high / low))
