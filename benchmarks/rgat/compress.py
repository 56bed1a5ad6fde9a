"""Sort a relation's edges by their destination, on disk, since those of `cites` take 68 GB.

The edges are sorted in chunks. Then each range of destinations is collected from all chunks and sorted again.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.rgat.igbh import Array
from mlperf_train.benchmarks.rgat.schema import CITES, STORED, Relation
from mlperf_train.errors import InputError

CHUNK = 2**24
OFFSETS, SOURCES = "offsets.int64", "sources.int32"
_BINS = 2**20  # The ranges are unions of this many equal ones, whose edges are counted.


def compress(relation: Relation, edges: Array, nodes: dict[str, int], folder: Path) -> None:
    """Write the files in which node v has the sources `sources[offsets[v] : offsets[v + 1]]`."""
    folder.mkdir()
    count, scratch = nodes[relation.destination], folder / "chunks"
    bin_width = -(-count // _BINS)
    weights, ends = np.full(-(-count // bin_width), bin_width), [0]  # A node takes memory as an edge does.
    with scratch.open("wb") as file:
        for keys in _keys(relation, edges, nodes):
            keys.sort()
            file.write(keys.data)
            weights += np.bincount((keys >> 32) // bin_width, minlength=len(weights))
            ends.append(ends[-1] + len(keys))
    cuts = np.flatnonzero(np.diff(weights.cumsum() // CHUNK)) + 1
    borders = np.array([0, *(cuts * bin_width), count])
    chunks = Array(scratch, np.dtype(np.int64), (ends[-1],))
    places = [a + np.searchsorted(chunks.read(slice(a, b)), borders << 32) for a, b in pairwise(ends) if b > a]
    with (folder / OFFSETS).open("wb") as offsets, (folder / SOURCES).open("wb") as sources:
        offsets.write(bytes(8))
        for number, (first, end) in enumerate(pairwise(borders)):
            pieces = [chunks.read(slice(each[number], each[number + 1])) for each in places]
            keys = np.concatenate([np.empty(0, np.int64), *pieces])
            keys.sort()
            degrees = np.bincount((keys >> 32) - first, minlength=end - first)
            offsets.write((sources.tell() // 4 + degrees.cumsum()).data)
            sources.write(keys.astype(np.int32).data)
    scratch.unlink()


def _keys(relation: Relation, edges: Array, nodes: dict[str, int]) -> Iterator[np.ndarray]:
    """Yield numbers with a destination in the upper half and a source in the lower. Repeated edges are kept."""
    source, destination = (0, 1) if relation in STORED else (1, 0)
    kinds = {source: relation.source, destination: relation.destination}
    for first in range(0, len(edges), CHUNK):
        pairs = edges.read(slice(first, first + CHUNK)).astype(np.int64, copy=False)
        if (bad := (pairs < 0) | (pairs >= [nodes[kinds[0]], nodes[kinds[1]]])).any():
            row, column = np.argwhere(bad)[0]
            raise InputError(
                f"{edges.path}, row {first + row + 1}, names {kinds[column]} {pairs[row, column]}, "
                f"and {kinds[column]}/node_feat.npy has the rows 0 to {nodes[kinds[column]] - 1}"
            )
        if relation == CITES:
            pairs = pairs[pairs[:, 0] != pairs[:, 1]]
            yield pairs[:, source] << 32 | pairs[:, destination]
        yield pairs[:, destination] << 32 | pairs[:, source]
    if relation == CITES:  # The reference adds its self loops before it reverses the edges, so each paper has two.
        for first in range(0, papers := nodes[relation.source], CHUNK // 2):
            loops = np.arange(first, min(first + CHUNK // 2, papers)).repeat(2)
            yield loops << 32 | loops
