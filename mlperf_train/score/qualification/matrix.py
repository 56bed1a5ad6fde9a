"""Lay out the measured links as a matrix. In a large cluster a cell covers several nodes."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from statistics import median_high, median_low

from mlperf_train.score.qualification.result import Link, Qualification

SHADES = (0.5, 0.75, 0.9)  # The shares of the median at which the shade changes.
_MAX_SIDE = 64


@dataclass(frozen=True)
class Cell:
    link: Link
    share: float  # The bandwidth over the median of the links of its kind.

    @property
    def shade(self) -> int:
        return bisect_right(SHADES, self.share)


@dataclass(frozen=True)
class Kind:
    name: str
    bus_gb_per_second: float
    latency_microseconds: float
    cells: list[Cell]  # The slowest comes first.


@dataclass(frozen=True)
class Matrix:
    labels: list[str]  # The first node of each row.
    nodes_per_row: int
    cells: dict[tuple[int, int], Cell]  # The slowest link in each cell that has one.
    kinds: list[Kind]


def matrix_of(result: Qualification) -> Matrix | None:
    if not result.links:
        return None
    ends = (name for link in result.links for name in (link.a, link.b))
    names = list(dict.fromkeys([*(node.name for node in result.nodes), *ends]))
    step = math.ceil(len(names) / _MAX_SIDE)
    rows = {name: at // step for at, name in enumerate(names)}
    kinds, cells = link_kinds(result), {}
    for cell in sorted((cell for kind in kinds for cell in kind.cells), key=lambda cell: -cell.share):
        row, column = rows[cell.link.a], rows[cell.link.b]
        cells[row, column] = cells[column, row] = cell
    return Matrix(names[::step], step, cells, kinds)


def link_kinds(result: Qualification) -> list[Kind]:
    """Links inside a node are many times faster, so each kind has its own median. Of repeats, the best counts."""
    best = {frozenset((link.a, link.b)): link for link in sorted(result.links, key=_rate)}
    kinds = []
    for name, ends in (("between nodes", 2), ("inside a node", 1)):
        if links := sorted((link for pair, link in best.items() if len(pair) == ends), key=_rate):
            rate, latency = median_high(map(_rate, links)), median_low(link.latency_microseconds for link in links)
            kinds.append(Kind(name, rate, latency, [Cell(link, rate and _rate(link) / rate) for link in links]))
    return kinds


def _rate(link: Link) -> float:
    return link.bus_gb_per_second if math.isfinite(link.bus_gb_per_second) else 0
