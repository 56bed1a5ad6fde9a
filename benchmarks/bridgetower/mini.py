"""The mini's model, and its data: handwritten digits with captions, as parquet."""

import io
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.benchmarks.bridgetower.text import BYTE_VOCABULARY
from mlperf_train.data.digits import digits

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
_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def write_digits(folder: Path) -> None:
    splits: dict[str, list[dict]] = {"train": [], "validation": []}
    for name, image, label, held_out in digits():
        image.save(encoded := io.BytesIO(), "PNG")
        row = {"image": {"bytes": encoded.getvalue(), "path": name}, "text": f"digit {_NAMES[label]}"}
        splits["validation" if held_out else "train"].append(row)
    for split, rows in splits.items():
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{split}.parquet")
