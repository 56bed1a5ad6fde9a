"""Draw the mini's click log. No package ships a real one, so the labels come from a hidden model.

Its logit is a sum of effects of single categories, products of two tables' effects, and one dense value.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.dlrm.layout import CRITEO, EVALUATION_FILE, TRAIN_FILE

LAYOUT = replace(CRITEO, rows=tuple(min(rows, 200) for rows in CRITEO.rows))
COUNTS = (120_000, 12_000)
_ADDED_TABLES, _MULTIPLIED_TABLES = (0, 1, 3, 10), ((2, 6), (7, 17))


def write_mini_data(folder: Path) -> None:
    generator = np.random.default_rng(0)
    effects = [generator.choice([-1.0, 1.0], rows) for rows in LAYOUT.rows]
    # As in the official data, a category stands for its own row and for a fixed draw of others.
    others = [generator.integers(rows, size=(rows, n - 1)) for rows, n in zip(LAYOUT.rows, LAYOUT.lookups, strict=True)]
    for name, count in zip((TRAIN_FILE, EVALUATION_FILE), COUNTS, strict=True):
        categories = [(rows * generator.random(count) ** 2).astype(np.int32) for rows in LAYOUT.rows]
        dense = np.log(3 + generator.geometric(0.1, (count, LAYOUT.dense)), dtype=np.float32)
        own = [effect[category] for effect, category in zip(effects, categories, strict=True)]
        logits = 0.7 * sum(own[table] for table in _ADDED_TABLES) + dense[:, 0] - 4
        logits += 1.5 * sum(own[first] * own[second] for first, second in _MULTIPLIED_TABLES)
        labels = generator.logistic(size=count) < logits
        bags = [part for each, draw in zip(categories, others, strict=True) for part in (each[:, None], draw[each])]
        np.concatenate([labels[:, None], dense.view(np.int32), *bags], axis=1, dtype="<i4").tofile(folder / name)
    LAYOUT.write(folder)
