"""Download MLPerf's part of Open Images, and write the COCO files that the reference's script writes."""

import csv
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TextIO

import numpy as np
from PIL import Image

from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.writing import drafted
from mlperf_train.interface.sources import Fetch

CLASSES = Path(__file__).with_name("open_images_classes.txt").read_text().splitlines()
LABELS = "labels/openimages-mlperf.json"
SPLITS = {"train": "v6/oidv6-train-annotations-bbox.csv", "validation": "v5/validation-annotations-bbox.csv"}

_TABLES, _IMAGES = "https://storage.googleapis.com/openimages", "https://open-images-dataset.s3.amazonaws.com"
_CLASS_NAMES = "v5/class-descriptions-boxable.csv"
_COLUMNS = "ImageID", "LabelName", "IsGroupOf", "XMin", "XMax", "YMin", "YMax"
_ID = np.dtype("S16")  # As Python's strings and tuples, a million images would take 300 MB.


def download(folder: Path, fetch: Fetch) -> None:
    """A split's COCO file is written last, so it shows that the split is complete."""
    for split, table in SPLITS.items():
        if (folder / split / LABELS).exists():
            continue
        names, boxes = folder / split / "metadata/classes.csv", folder / split / "labels/detections.csv"
        fetch([(f"{_TABLES}/{_CLASS_NAMES}", names), (f"{_TABLES}/{table}", boxes)])
        labels, data = _labels(names), folder / split / "data"
        images = np.unique(np.fromiter((image for image, _ in groupby(box[0] for box in _boxes(boxes, labels))), _ID))
        note(f"{split} has {len(images):,} images with a box of MLPerf's {len(CLASSES)} classes")
        fetch((f"{_IMAGES}/{split}/{image}.jpg", data / f"{image}.jpg") for image in map(bytes.decode, images))
        with drafted(folder / split / LABELS) as draft, draft.open("w") as file:
            _write_coco(file, data, images, _boxes(boxes, labels))


def _labels(path: Path) -> dict[str, int]:
    """Return the class of each of Open Images' label names, such as /m/01317."""
    with reading(path), path.open(encoding="utf-8", newline="") as file:
        labels = {code: CLASSES.index(name) for code, name in csv.reader(file) if name in CLASSES}
    if lacking := [name for label, name in enumerate(CLASSES) if label not in labels.values()]:
        raise InputError(f"{path} lacks the class {lacking[0]}. Delete it, and download again.")
    return labels


def _boxes(path: Path, labels: dict[str, int]) -> Iterator[tuple[str, int, int, list[float]]]:
    with reading(path), path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        columns = list(map(next(rows).index, _COLUMNS))
        for row in rows:
            image, code, group, *sides = (row[column] for column in columns)
            if not (image.isascii() and image.isalnum() and len(image) <= _ID.itemsize):  # It becomes a file's name.
                raise ValueError(f"line {rows.line_num} has the ImageID {image!r:.80}")
            if code in labels:
                yield image, labels[code], int(int(group) != 0), list(map(float, sides))


def _write_coco(
    file: TextIO, data: Path, images: np.ndarray, boxes: Iterator[tuple[str, int, int, list[float]]]
) -> None:
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    file.write(f'{{"categories": {json.dumps(categories)},\n"images": [')
    sizes = np.zeros((len(images), 2), np.int32)
    for number, image in enumerate(map(bytes.decode, images), 1):
        with reading(path := data / f"{image}.jpg"), Image.open(path) as opened:
            sizes[number - 1] = opened.size
        entry = {"id": number, "file_name": path.name, "width": opened.width, "height": opened.height}
        file.write(",\n" * (number > 1) + json.dumps(entry))
    file.write('],\n"annotations": [')
    for number, (image, label, crowd, (left, right, top, bottom)) in enumerate(boxes, 1):
        image_id = 1 + int(images.searchsorted(np.array(image, _ID)))
        width, height = sizes[image_id - 1].tolist()
        box = [left * width, top * height, (right - left) * width, (bottom - top) * height]
        entry = {"id": number, "image_id": image_id, "category_id": label, "bbox": box, "area": box[2] * box[3]}
        file.write(",\n" * (number > 1) + json.dumps(entry | {"iscrowd": crowd}))
    file.write("]}\n")
