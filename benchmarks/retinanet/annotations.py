"""Convert a COCO file, once and as a stream, to arrays that a run maps into memory."""

import json
import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlperf_train.benchmarks.retinanet.json_lists import list_items
from mlperf_train.data.split_names import split_called, split_in
from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.cache import build_once, derived_folder

# `bbox` is as in the file: left, top, width and height, not clipped. `label` counts the file's categories by id.
BOX = np.dtype([("image", "i4"), ("label", "i4"), ("bbox", "f8", 4), ("crowd", "?")])
# `name` and `boxes` are where the image's start. A last record holds their ends. A size of 0 is not stated.
IMAGE = np.dtype([("name", "i8"), ("boxes", "i8"), ("width", "f8"), ("height", "f8"), ("split", "i1")])
UNMARKED = -1  # Otherwise `split` is the `SplitName` that the image's entry or its folder gives.

_FORMAT = "1"
_ARRAYS = {"images": IMAGE, "boxes": BOX, "names": np.dtype("u1")}
_AT_ONCE = 1 << 14
_SLOW_BYTES = 1 << 27
_SPLIT_FIELDS = ("split", "subset", "set")
_CROWD = {"0": False, "false": False, "none": False, "": False, "1": True, "true": True}

Id = int | str


@dataclass(frozen=True)
class Annotations:
    """Counts and names only. The images are ordered by id, as in COCO's evaluation."""

    source: Path
    folder: Path
    images: int
    most_boxes: int
    categories: list[tuple[Id, str]]
    ordinary_boxes: list[int]  # For each category, its boxes that are not crowds.
    empty_boxes: int

    def files(self) -> list[Path]:
        return [self.folder / name for name in _ARRAYS]

    def build(self) -> None:
        """A node with a cache of its own lacks what rank 0 has converted."""
        build_once(self.folder, partial(_convert, self.source))

    def mapped(self, name: str) -> np.ndarray:
        self.build()
        with reading(path := self.folder / name):
            return np.asarray(np.memmap(path, _ARRAYS[name], "r"))


def converted(source: Path) -> Annotations:
    return convert_into(derived_folder("coco", [source], _FORMAT, source.parent), source)


def convert_into(folder: Path, source: Path) -> Annotations:
    build_once(folder, partial(_convert, source))
    with reading(folder / "summary.json"):
        summary = json.loads((folder / "summary.json").read_text())
    return Annotations(source, folder, **summary | {"categories": list(map(tuple, summary["categories"]))})


def _convert(source: Path, folder: Path) -> None:
    if source.stat().st_size > _SLOW_BYTES:
        note(f"converting {source} to arrays, which is done once and may take a few minutes")
    with (folder / "unsorted").open("w+b") as spilled:
        found = _Found(source, spilled)
        for key, index, item in _items(source):
            try:
                found.add(key, item)
            except KeyError as error:
                raise InputError(f'{source}: {key}[{index}] has no "{error.args[0]}"') from None
            except ValueError as error:
                raise InputError(f"{source}: {key}[{index}] {error}") from None
        summary = found.write(folder)
    (folder / "unsorted").unlink()
    (folder / "summary.json").write_text(json.dumps(summary))


def _items(source: Path) -> Iterator[tuple[str, int, Any]]:
    with reading(source):
        yield from list_items(source)


class _Found:
    """Collects the lists, which may come in any order. Boxes go to a file, so memory holds only the images' names."""

    def __init__(self, source: Path, spilled: BinaryIO) -> None:
        self._source, self._spilled = source, spilled
        self._images: dict[Id, int] = {}  # The place of each in the next two.
        self._names: list[str] = []
        self._facts = array("d")  # Width, height and split.
        self._categories: dict[Id, str] = {}
        self._used_images: dict[Id, int] = {}  # Boxes hold these numbers until the lists are complete.
        self._used_categories: dict[Id, int] = {}
        self._waiting: list[tuple[int, int, list[float], bool]] = []

    def add(self, key: str, item: Any) -> None:
        if key not in ("annotations", "images", "categories"):
            return
        if not isinstance(item, dict):
            raise ValueError("is not an object")
        if key == "annotations":
            self._add_box(item)
        elif (number := _id(item["id"])) in (self._images if key == "images" else self._categories):
            raise ValueError(f"repeats the id {number}")
        elif key == "categories":
            self._categories[number] = str(item.get("name", number))
        else:
            self._images[number] = len(self._names)
            self._names.append(str(item["file_name"]).replace("\\", "/"))
            self._facts.extend(_numbers([item.get("width") or 0, item.get("height") or 0], 2, "a width and height"))
            field = next((str(item[name]) for name in _SPLIT_FIELDS if name in item), "")
            self._facts.append(_marked(field, self._names[-1].rpartition("/")[0]))

    def _add_box(self, item: dict[str, Any]) -> None:
        image = self._used_images.setdefault(_id(item["image_id"]), len(self._used_images))
        label = self._used_categories.setdefault(_id(item["category_id"]), len(self._used_categories))
        if (crowd := _CROWD.get(str(item.get("iscrowd", 0)).lower().removesuffix(".0"))) is None:
            raise ValueError(f"has the iscrowd {item['iscrowd']!r:.80}, which must be 0 or 1")
        self._waiting.append((image, label, _numbers(item["bbox"], 4, "a bbox"), crowd))
        if len(self._waiting) == _AT_ONCE:
            self._spill()

    def _spill(self) -> None:
        self._spilled.write(np.array(self._waiting, BOX).tobytes())
        self._waiting.clear()

    def _spilled_boxes(self) -> Iterator[np.ndarray]:
        self._spilled.seek(0)
        while block := self._spilled.read(_AT_ONCE * BOX.itemsize):
            yield np.frombuffer(block, BOX).copy()

    def write(self, folder: Path) -> dict[str, Any]:
        self._spill()
        lists = {"images": self._images, "categories": self._categories, "annotations": self._used_images}
        if lacking := [name for name, found in lists.items() if not found]:
            raise InputError(f'{self._source} has no "{lacking[0]}", which a COCO file for detection lists')
        image_ids, category_ids = (sorted(ids, key=_by_value) for ids in (self._images, self._categories))
        rows = self._ranks(self._used_images, image_ids, "image_id", "images")
        labels = self._ranks(self._used_categories, category_ids, "category_id", "categories")
        places, counts = [self._images[number] for number in image_ids], np.zeros(len(image_ids), np.int64)
        for boxes in self._spilled_boxes():
            np.add.at(counts, rows[boxes["image"]], 1)
        images = np.zeros(len(places) + 1, IMAGE)
        images["width"][:-1], images["height"][:-1], images["split"][:-1] = np.reshape(self._facts, (-1, 3))[places].T
        with (folder / "names").open("wb") as file:
            lengths = [file.write(self._names[place].encode(errors="surrogateescape")) for place in places]
        images["name"][1:], images["boxes"][1:] = np.cumsum(lengths), np.cumsum(counts)
        (folder / "images").write_bytes(images.tobytes())
        categories = [(number, self._categories[number]) for number in category_ids]
        summary = {"images": len(places), "most_boxes": int(counts.max()), "categories": categories}
        return summary | self._write_boxes(folder / "boxes", images, rows, labels)

    def _ranks(self, used: dict[Id, int], listed: list[Id], field: str, name: str) -> np.ndarray:
        ranks = {number: rank for rank, number in enumerate(listed)}
        if (unknown := next((number for number in used if number not in ranks), None)) is not None:
            raise InputError(f'{self._source}: an annotation has the {field} {unknown!r:.80}, which "{name}" lacks')
        return np.array([ranks[number] for number in used])

    def _write_boxes(self, path: Path, images: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Group the boxes by image. Within one they keep the file's order, which decides ties."""
        free, ordinary = images["boxes"].copy(), np.zeros(len(self._categories), np.int64)
        kinds = np.zeros(4, np.int64)
        with path.open("wb") as file:
            for boxes in self._spilled_boxes():
                boxes["image"], boxes["label"] = rows[boxes["image"]], labels[boxes["label"]]
                np.add.at(ordinary, boxes["label"][~boxes["crowd"]], 1)
                kinds += _kinds(boxes["bbox"], images[boxes["image"]])
                boxes = boxes[np.argsort(boxes["image"], kind="stable")]
                content, runs = boxes.tobytes(), np.unique(boxes["image"], return_index=True, return_counts=True)
                for row, first, count in zip(*(each.tolist() for each in runs), strict=True):
                    file.seek(int(free[row]) * BOX.itemsize)
                    file.write(content[first * BOX.itemsize : (first + count) * BOX.itemsize])
                    free[row] += count
        (empty, fractions, like_corners, outside), total = kinds.tolist(), int(images["boxes"][-1])
        if fractions == total or (like_corners == total and outside > total / 10):
            form = "fractions of the image" if fractions == total else "two corners"
            raise InputError(f"{self._source}: each bbox seems to be {form}, and must be x, y, width, height in pixels")
        return {"ordinary_boxes": ordinary.tolist(), "empty_boxes": empty}


def _kinds(boxes: np.ndarray, images: np.ndarray) -> list[int]:
    """Count the boxes that are empty, that could be fractions, that could be corners, and that leave their image."""
    starts, sides, sizes = boxes[:, :2], boxes[:, 2:], np.stack([images["width"], images["height"]], 1)
    sizes[sizes == 0] = np.inf
    empty = ((starts + sides).clip(0, sizes) <= starts.clip(0, sizes)).any(1)
    kinds = empty, (boxes <= 1).all(1), (sides > starts).all(1), (starts + sides > 1.05 * sizes).any(1)
    return [int(each.sum()) for each in kinds]


@lru_cache
def _marked(field: str, folder: str) -> int:
    splits = (split_in(field), *map(split_called, reversed(folder.split("/"))))
    return next((split for split in splits if split is not None), UNMARKED)


def _id(value: Any) -> Id:
    """Tools write the same id as 7, 7.0 or "7"."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if value.isdecimal() and str(int(value)) == value else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"has the id {value!r:.80}, which must be a whole number or a string")


def _by_value(number: Id) -> tuple[bool, Id]:
    return isinstance(number, str), number


def _numbers(values: Any, count: int, what: str) -> list[float]:
    with suppress(TypeError, ValueError, OverflowError):
        if (
            isinstance(values, list)
            and len(numbers := list(map(float, values))) == count
            and math.isfinite(sum(numbers))
        ):
            return numbers
    raise ValueError(f"has {what} of {values!r:.80}, which must be {count} numbers")
