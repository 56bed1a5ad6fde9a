"""scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI repository), with captions, as parquet."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.benchmarks.bridgetower.text import BYTE_VOCABULARY

SHAPE = BridgeTowerShape(
    layers=2,
    cross_layers=2,
    hidden=64,
    heads=2,
    intermediate=128,
    vocabulary=BYTE_VOCABULARY,
    vision_hidden=64,
    image_size=24,
    patch_size=8,
    contrastive=32,
)
COUNTS = 1437, 360  # Training and held-out samples.
_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_HELD_OUT_EVERY = 5
_BRIGHTEST = 16


def write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits  # Slow to import, and needed once.

    digits = load_digits()
    splits: dict[str, list[dict]] = {"train": [], "validation": []}
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        encoded = io.BytesIO()
        Image.fromarray((pixels * 255 / _BRIGHTEST).round().astype(np.uint8)).save(encoded, "PNG")
        row = {"image": {"bytes": encoded.getvalue(), "path": f"{index:04}.png"}, "text": f"digit {_NAMES[label]}"}
        splits["train" if index % _HELD_OUT_EVERY else "validation"].append(row)
    for split, rows in splits.items():
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
