"""Sample the seeds' neighbours as the reference does: without replacement, and expanding each node once.

A node's draws depend only on the batch's seed, the relation and the node. So a batch that does not fit its shapes is
sampled again into larger ones, and has the same edges.
"""

import ctypes
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlperf_train.benchmarks.rgat.data import Edges, damaged
from mlperf_train.benchmarks.rgat.schema import SEED_TYPE, Relation
from mlperf_train.benchmarks.rgat.sizes import Shapes, Sizes
from mlperf_train.data.loader import empty_batch
from mlperf_train.host.c_library import build_library

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Subgraph:
    shapes: Shapes
    growth: int
    nodes: dict[str, np.ndarray]  # The node in each row of each type, or -1.
    edges: Tensor  # All tables, one after another.
    seeds: np.ndarray  # The row of each seed.

    def level_counts(self) -> dict[str, list[int]]:
        parts = {kind: np.split(self.nodes[kind], np.cumsum(rows[:-1])) for kind, rows in self.shapes.levels.items()}
        return {kind: [int((level >= 0).sum()) for level in levels] for kind, levels in parts.items()}


@cache
def library() -> ctypes.CDLL | str:
    """Return sampler.c, or the reason why it does not build."""
    return build_library(Path(__file__).with_suffix(".c"), ["-O3", "-shared", "-fPIC"])


class Sampler:
    def __init__(self, sizes: Sizes, edges: Edges, compiled: bool) -> None:
        self.sizes, self._edges = sizes, edges
        self.in_c = compiled and not isinstance(library(), str)

    def sample(self, papers: np.ndarray, seed: int, growth: int = 0) -> Subgraph:
        """Return the batch in the smallest shapes, from `growth` upwards, that hold all of it."""
        return next(filter(None, (self._attempt(papers, seed, larger) for larger in count(growth))))

    def _attempt(self, papers: np.ndarray, seed: int, growth: int) -> Subgraph | None:
        shapes, relations = self.sizes.shapes(len(papers), growth), self.sizes.counts.relations
        keys = dict(zip(relations, np.random.SeedSequence(seed).generate_state(len(relations), np.uint64), strict=True))
        kinds = {kind: _Nodes(rows, self.in_c) for kind, rows in shapes.levels.items()}
        edges, seeds = empty_batch([sum(shapes.slots)], torch.int32), papers.astype(np.int32)
        kinds[SEED_TYPE].merge(seeds, level=0)
        for table, slots in zip(shapes.tables, np.split(edges.numpy(), np.cumsum(shapes.slots[:-1])), strict=True):
            destinations, rows = kinds[table.relation.destination].of_level(table.hop), slots.reshape(-1, table.width)
            drawn = rows[: len(destinations)]
            self._draw(table.relation, destinations, keys[table.relation], drawn)
            rows[len(destinations) :] = -1
            if not kinds[table.relation.source].merge(drawn.reshape(-1), table.hop + 1):
                return None
        return Subgraph(shapes, growth, {kind: each.nodes for kind, each in kinds.items()}, edges, seeds)

    def _draw(self, relation: Relation, nodes: np.ndarray, key: np.uint64, table: np.ndarray) -> None:
        """Fill each node's row of the table with the sources of some of its edges, and then with -1."""
        offsets, sources = self._edges.of(relation)
        if self.in_c:
            sound = not _call("draw", offsets, sources, len(sources), nodes, len(nodes), table.shape[1], key, table)
        else:
            starts, ends = offsets[nodes], offsets[nodes + 1]
            if sound := bool(((starts >= 0) & (starts <= ends) & (ends <= len(sources))).all()):
                chosen = _choose(mix(key + nodes.astype(np.uint64) * _GOLDEN), ends - starts, table.shape[1])
                present = chosen < (ends - starts)[:, None]
                table[:], table[present] = -1, sources[(starts[:, None] + chosen)[present]]
        if not sound or table.min(initial=0) < -1 or table.max(initial=0) >= self.sizes.counts.nodes[relation.source]:
            raise damaged(self._edges.folder / relation.name, "is damaged")


class _Nodes:
    """The nodes of one type that a batch has reached."""

    def __init__(self, rows: list[int], in_c: bool) -> None:
        self.nodes = np.full(sum(rows), -1, np.int32)
        self._starts = [0, *accumulate(rows)]
        self._ends = self._starts[:-1]
        self._bits = (3 * len(self.nodes) // 2 + 1).bit_length()
        self._seen = np.full(2 << self._bits, -1, np.int32) if in_c else None

    def of_level(self, level: int) -> np.ndarray:
        return self.nodes[self._starts[level] : self._ends[level]]

    def merge(self, table: np.ndarray, level: int) -> bool:
        """Replace the table's nodes by their rows. New ones join `level`. Return whether that has room for them."""
        free, limit = self._ends[level], self._starts[level + 1]
        if self._seen is not None:
            self._ends[level] = _call("merge", table, len(table), self._seen, self._bits, self.nodes, free, limit)
            return self._ends[level] >= 0
        known_and_new = np.concatenate([[-1], self.nodes[:free], table])
        values, firsts, inverse = np.unique(known_and_new, return_index=True, return_inverse=True)
        rows = firsts - 1
        new = np.flatnonzero(rows >= free)
        new, end = new[np.argsort(rows[new])], free + len(new)
        if end <= limit:
            rows[new], self.nodes[free:end], self._ends[level] = np.arange(free, end), values[new], end
            table[:] = rows[inverse[1 + free :]]
        return end <= limit


def _call(name: str, *arguments: np.ndarray | np.uint64 | int) -> int:
    function = getattr(library(), name)
    function.restype = ctypes.c_int64
    return function(
        *(each.ctypes if isinstance(each, np.ndarray) else ctypes.c_uint64(int(each)) for each in arguments)
    )


def _choose(streams: np.ndarray, degrees: np.ndarray, width: int) -> np.ndarray:
    """Run Floyd's algorithm for all nodes at once. A node with at most `width` edges gets 0, 1, 2 and so on."""
    chosen = np.tile(np.arange(width), (len(degrees), 1))
    many = np.flatnonzero(degrees > width)
    draws = mix(streams[many, None] + np.arange(width, dtype=np.uint64) * _GOLDEN)
    tops = (degrees[many] - width)[:, None] + np.arange(width)
    picks = (draws % (tops + 1).astype(np.uint64)).astype(np.int64)
    for slot in range(1, width):
        taken = (picks[:, :slot] == picks[:, slot, None]).any(axis=1)
        picks[taken, slot] = tops[taken, slot]
    chosen[many] = picks
    return chosen


def mix(x: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
