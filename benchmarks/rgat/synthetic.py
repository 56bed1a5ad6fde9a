"""Batches like those of a random graph with the real one's counts and mean degrees, for the warm-up and `bench`."""

import numpy as np
import torch

from mlperf_train.benchmarks.rgat.sizes import Sizes
from mlperf_train.data.loader import Batch

_DIFFERENT_ROWS = 1021


def synthetic_subgraph(sizes: Sizes, seeds: int, growth: int, dtype: torch.dtype, generator: torch.Generator) -> Batch:
    shapes, means = sizes.shapes(seeds, growth), sizes.mean_levels(seeds)
    rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    filled = {kind: np.clip(np.ceil(means[kind]), 1, rows).astype(int) for kind, rows in shapes.levels.items()}
    tables = []
    for table in shapes.tables:
        source, _, destination = table.relation
        first, count = sum(shapes.levels[source][: table.hop + 1]), filled[source][table.hop + 1]
        slots = first + rng.integers(count, size=(table.rows, table.width), dtype=np.int32)
        is_empty = rng.random((table.rows, 1)) >= sizes.chances(table.relation, table.hop)
        is_empty[filled[destination][table.hop] :] = True
        is_empty[0] = False  # Every relation then has a gradient.
        slots[is_empty] = -1
        tables.append(slots.reshape(-1))
    # Drawing billions of values would take minutes.
    pool = torch.randn(_DIFFERENT_ROWS, sizes.counts.features, generator=generator).to(dtype).view(torch.uint8)
    features = pool.index_select(0, torch.randint(_DIFFERENT_ROWS, [sum(shapes.rows)], generator=generator))
    batch = shapes.unpack(torch.from_numpy(np.concatenate(tables)), features.view(dtype))
    return batch | {"seeds": torch.arange(seeds, dtype=torch.int32)}
