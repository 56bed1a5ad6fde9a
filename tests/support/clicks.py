"""Click logs in MLCommons' prepared forms, written without the product's own writers."""

import json
from dataclasses import asdict

import numpy as np

from mlperf_train.benchmarks.dlrm.layout import RowLayout

TINY_CLICKS = RowLayout(3, (50, 3, 400, 17), (2, 1, 7, 3))


def click_arrays(count, seed, layout=TINY_CLICKS):
    """Return the labels, the dense values and each table's indices."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=(count, 1), dtype=np.int32)
    sizes = zip(layout.rows, layout.lookups, strict=True)
    bags = [generator.integers(rows, size=(count, lookups), dtype=np.int32) for rows, lookups in sizes]
    return labels, 3 * generator.random((count, layout.dense), np.float32), bags


def as_rows(labels, dense, bags):
    return np.hstack([labels, dense.view(np.int32), *bags])


def write_day(folder, number, labels, dense, bags, save=np.savez):
    np.save(folder / f"day_{number}_labels.npy", labels)
    np.save(folder / f"day_{number}_dense.npy", dense)
    save(folder / f"day_{number}_sparse_multi_hot.npz", **{str(table): bag for table, bag in enumerate(bags)})


def write_tiny_clicks(folder, counts=(64, 41), layout=TINY_CLICKS):
    """Return settings for four steps."""
    folder.mkdir(parents=True)
    (folder / "layout.json").write_text(json.dumps(asdict(layout)))
    for seed, (name, count) in enumerate(zip(("train_data.bin", "val_data.bin"), counts, strict=True)):
        as_rows(*click_arrays(count, seed, layout)).tofile(folder / name)
    model = {"EMBEDDING_DIM": 16, "MAX_TABLE_ROWS": 400}
    return model | {"DATADIR": folder, "BATCHSIZE": 16, "EVALS_PER_EPOCH": 2, "LR": 0.002, "TARGET": 1}


def write_hollow_criteo(folder):
    """Sparse files with the sizes of MLCommons' download."""
    folder.mkdir()
    for name, size in {"train_data.bin": 3_826_020_295_104, "val_data.bin": 81_293_234_928}.items():
        with (folder / name).open("wb") as file:
            file.truncate(size)
    return folder
