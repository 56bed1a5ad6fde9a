"""How many nodes a sampled batch has, and the fixed shapes that hold it.

A node's level is the hop in which it first appears, and the seeds have level 0. Each node type has one range of rows
for each level. Each relation has one table for each hop, with a row for each destination of that hop's level. A table
holds the rows of the sampled sources, and -1 where there is no edge.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlperf_train.benchmarks.rgat.schema import CITES, SEED_TYPE, GraphCounts, Relation
from mlperf_train.data.loader import Batch

_USUAL_LARGEST_DEGREES = {"rev_published": 1, "rev_venue": 1}
_DEVIATIONS, _SPARE_ROWS, _ALIGNMENT = 5, 16, 8
_LEAST_SPREAD = 0.8
_GROWTH, _ROWS_FOR_EACH_GROWTH = 1.1, 256  # A step of growth adds these, or _DEVIATIONS again if that is more.
WARMED_GROWTH = 1  # The shapes of this growth too are compiled and captured before the clock.


class Table(NamedTuple):
    relation: Relation
    hop: int
    rows: int
    width: int

    @property
    def key(self) -> str:
        return f"{self.relation.name}/{self.hop}"


@dataclass(frozen=True)
class Shapes:
    levels: dict[str, list[int]]  # The rows of each node type, by level.
    tables: list[Table]

    @property
    def rows(self) -> list[int]:
        return [sum(rows) for rows in self.levels.values()]

    @property
    def slots(self) -> list[int]:
        return [table.rows * table.width for table in self.tables]

    def unpack(self, edges: Tensor, features: Tensor) -> Batch:
        """Return the fields that the model reads, as views of all tables and of all nodes' features."""
        tables = zip(self.tables, edges.split(self.slots), strict=True)
        batch = {table.key: values.view(table.rows, table.width) for table, values in tables}
        return batch | dict(zip(self.levels, features.split(self.rows), strict=True))


@dataclass(frozen=True)
class Sizes:
    """The last three fields are measured by `prepare`. Without them, the sizes are those of a random graph."""

    counts: GraphCounts
    fan_out: tuple[int, ...]
    largest_degrees: Mapping[str, int] = field(default_factory=lambda: _USUAL_LARGEST_DEGREES)
    per_seed: Sequence[tuple[int, Mapping[str, list[float]]]] = ()  # Batch sizes, each with its mean levels for a seed.
    # The standard deviation of the nodes that one seed adds to each level, as a fraction of their mean.
    spreads: Mapping[str, list[float]] = field(default_factory=dict)

    @cached_property
    def _known_shapes(self) -> dict[tuple[int, int], Shapes]:
        return {}

    def width(self, relation: Relation, hop: int) -> int:
        return max(1, min(self.fan_out[hop], self.largest_degrees.get(relation.name, self.fan_out[hop])))

    def chances(self, relation: Relation, hop: int) -> np.ndarray:
        """Return the chance that each slot of a row has an edge, if degrees are geometric with the relation's mean."""
        loops, width = 2 * (relation == CITES), self.width(relation, hop)
        mean = self.counts.edge_count(relation) / self.counts.nodes[relation.destination] - loops
        ratio = min(1, mean) if self.largest_degrees.get(relation.name) == 1 else mean / (1 + mean)
        return ratio ** np.maximum(0, np.arange(1, width + 1) - loops)

    def mean_levels(self, seeds: int) -> dict[str, list[float]]:
        if not self.per_seed:
            return self._in_a_random_graph(seeds)
        batches = np.log([size for size, _ in self.per_seed])

        def interpolated(kind: str) -> Iterator[float]:
            for values in zip(*(levels[kind] for _, levels in self.per_seed), strict=True):
                yield min(self.counts.nodes[kind], seeds * float(np.interp(math.log(seeds), batches, values)))

        return {kind: list(interpolated(kind)) for kind in self.counts.nodes}

    def _in_a_random_graph(self, seeds: int) -> dict[str, list[float]]:
        nodes = self.counts.nodes
        levels = {kind: [float(min(seeds, count) * (kind == SEED_TYPE))] for kind, count in nodes.items()}
        for hop in range(len(self.fan_out)):
            draws = dict.fromkeys(nodes, 0.0)
            for relation in self.counts.relations:
                edges = self.chances(relation, hop).sum()
                if relation == CITES:  # Self loops bring no node.
                    edges *= 1 - 2 * nodes[SEED_TYPE] / self.counts.edge_count(CITES)
                draws[relation.source] += levels[relation.destination][hop] * edges
            for kind, count in nodes.items():
                levels[kind].append((count - sum(levels[kind])) * -math.expm1(-draws[kind] / count))
        return levels

    def shapes(self, seeds: int, growth: int = 0) -> Shapes:
        """Return shapes that hold nearly every batch. Each step of `growth` enlarges them, up to the worst case."""
        if (seeds, growth) not in self._known_shapes:
            self._known_shapes[seeds, growth] = self._compute_shapes(seeds, growth)
        return self._known_shapes[seeds, growth]

    def _compute_shapes(self, seeds: int, growth: int) -> Shapes:
        def rows_for(kind: str, level: int) -> int:
            mean, spread = means[kind][level], self.spreads[kind][level] if self.spreads else 0
            deviation = mean * max(spread, _LEAST_SPREAD) / math.sqrt(seeds) + math.sqrt(mean)
            usual = 1.02 * mean + _DEVIATIONS * deviation + _SPARE_ROWS
            grown = usual * _GROWTH**growth + _ROWS_FOR_EACH_GROWTH * growth
            return math.ceil(max(grown, usual + _DEVIATIONS * deviation * growth) / _ALIGNMENT) * _ALIGNMENT

        means, relations = self.mean_levels(seeds), self.counts.relations
        levels, tables = {kind: [seeds * (kind == SEED_TYPE)] for kind in means}, []
        for hop in range(len(self.fan_out)):
            new = [Table(each, hop, levels[each.destination][hop], self.width(each, hop)) for each in relations]
            tables += [table for table in new if table.rows]
            for kind, count in self.counts.nodes.items():
                slots = sum(table.rows * table.width for table in new if table.relation.source == kind)
                levels[kind].append(min(count, slots, rows_for(kind, hop + 1)))
        return Shapes(levels, tables)

    def warmed_growths(self, seeds: int) -> list[int]:
        """Return the largest first. In a very small graph, the usual shapes already hold the worst case."""
        return [WARMED_GROWTH, 0] if self.shapes(seeds, WARMED_GROWTH) != self.shapes(seeds) else [0]
