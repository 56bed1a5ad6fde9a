"""Convert a COCO file, once and as a stream, to arrays that a run maps into memory."""

import json
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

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
_CACHE_KIB = 32_768
# `id` and `image` hold a `_key`. `number` is the place in the file, which decides ties within an image.
_TABLES = """
    CREATE TABLE images (id PRIMARY KEY, name, width, height, split) WITHOUT ROWID;
    CREATE TABLE boxes (image, number, category, x, y, w, h, crowd, PRIMARY KEY (image, number)) WITHOUT ROWID;
"""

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
    scratch = folder.absolute() / "lists.sqlite"
    try:  # No other process sees this file, and some network file systems have no locks.
        with closing(sqlite3.connect(f"{scratch.as_uri()}?nolock=1", uri=True)) as database:
            found = _Found(source, database)
            for key, index, item in _items(source):
                try:
                    found.add(key, item)
                except KeyError as error:
                    raise InputError(f'{source}: {key}[{index}] has no "{error.args[0]}"') from None
                except ValueError as error:
                    raise InputError(f"{source}: {key}[{index}] {error}") from None
            summary = found.write(folder)
    except sqlite3.OperationalError as error:  # The cache reports an OSError, such as a full disk.
        raise OSError(str(error)) from error
    scratch.unlink()
    (folder / "summary.json").write_text(json.dumps(summary))


def _items(source: Path) -> Iterator[tuple[str, int, Any]]:
    with reading(source):
        yield from list_items(source)


class _Found:
    """Collects the lists, which may come in any order. SQLite sorts them on disk, so memory holds only categories."""

    def __init__(self, source: Path, database: sqlite3.Connection) -> None:
        self._source, self._database, self._boxes = source, database, 0
        database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-{_CACHE_KIB};")
        database.executescript(_TABLES)
        self._categories: dict[Id, str] = {}
        self._used_categories: dict[Id, int] = {}  # Boxes hold these numbers until the lists are complete.

    def add(self, key: str, item: Any) -> None:
        if key not in ("annotations", "images", "categories"):
            return
        if not isinstance(item, dict):
            raise ValueError("is not an object")
        if key == "annotations":
            self._add_box(item)
        elif key == "images":
            self._add_image(item)
        elif (number := _id(item["id"])) in self._categories:
            raise ValueError(f"repeats the id {number}")
        else:
            self._categories[number] = str(item.get("name", number))

    def _add_image(self, item: dict[str, Any]) -> None:
        number, name = _id(item["id"]), str(item["file_name"]).replace("\\", "/")
        size = _numbers([item.get("width") or 0, item.get("height") or 0], 2, "a width and height")
        field = next((str(item[name]) for name in _SPLIT_FIELDS if name in item), "")
        row = _key(number), name.encode(errors="surrogateescape"), *size, _marked(field, name.rpartition("/")[0])
        if not self._database.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?)", row).rowcount:
            raise ValueError(f"repeats the id {number}")

    def _add_box(self, item: dict[str, Any]) -> None:
        label = self._used_categories.setdefault(_id(item["category_id"]), len(self._used_categories))
        if (crowd := _CROWD.get(str(item.get("iscrowd", 0)).lower().removesuffix(".0"))) is None:
            raise ValueError(f"has the iscrowd {item['iscrowd']!r:.80}, which must be 0 or 1")
        row = _key(_id(item["image_id"])), self._boxes, label, *_numbers(item["bbox"], 4, "a bbox"), int(crowd)
        self._database.execute("INSERT INTO boxes VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        self._boxes += 1

    def write(self, folder: Path) -> dict[str, Any]:
        [(images,)] = self._database.execute("SELECT count(*) FROM images")
        lists = {"images": images, "categories": self._categories, "annotations": self._boxes}
        if lacking := [name for name, found in lists.items() if not found]:
            raise InputError(f'{self._source} has no "{lacking[0]}", which a COCO file for detection lists')
        for (key,) in self._database.execute("SELECT image FROM boxes WHERE image NOT IN (SELECT id FROM images)"):
            raise self._unknown("image_id", key if isinstance(key, int) else key.decode(errors="replace"), "images")
        ranks = {number: rank for rank, number in enumerate(sorted(self._categories, key=_by_value))}
        if unknown := [number for number in self._used_categories if number not in ranks]:
            raise self._unknown("category_id", unknown[0], "categories")
        categories = [(number, self._categories[number]) for number in ranks]
        summary = {"images": images, "most_boxes": self._write_images(folder), "categories": categories}
        return summary | self._write_boxes(folder, np.array([ranks[number] for number in self._used_categories]))

    def _unknown(self, field: str, value: Id, name: str) -> InputError:
        return InputError(f'{self._source}: an annotation has the {field} {value!r:.80}, which "{name}" lacks')

    def _write_images(self, folder: Path) -> int:
        """Return the most boxes that an image has."""
        query = "SELECT name, width, height, split, (SELECT count(*) FROM boxes WHERE image = id) FROM images"
        letters = boxes = most = 0
        with (folder / "images").open("wb") as images, (folder / "names").open("wb") as names:
            for name, width, height, split, count in self._database.execute(f"{query} ORDER BY id"):
                images.write(np.array((letters, boxes, width, height, split), IMAGE).tobytes())
                letters, boxes, most = letters + names.write(name), boxes + count, max(most, count)
            images.write(np.array((letters, boxes, 0, 0, 0), IMAGE).tobytes())
        return most

    def _write_boxes(self, folder: Path, labels: np.ndarray) -> dict[str, Any]:
        """Group the boxes by image. `labels` has the label for each of `_used_categories`."""
        ordinary, kinds = np.zeros(len(self._categories), np.int64), np.zeros(4, np.int64)
        images = enumerate(self._database.execute("SELECT id, width, height FROM images ORDER BY id"))
        query = "SELECT category, x, y, w, h, crowd FROM boxes WHERE image = ? ORDER BY number"
        rows = ((row, *size, *box) for row, (key, *size) in images for box in self._database.execute(query, [key]))
        with (folder / "boxes").open("wb") as file:
            while len(block := np.array(list(islice(rows, _AT_ONCE)))):
                boxes, sizes = np.zeros(len(block), BOX), block[:, 1:3]
                boxes["image"], boxes["label"] = block[:, 0], labels[block[:, 3].astype(int)]
                boxes["bbox"], boxes["crowd"] = block[:, 4:8], block[:, 8]
                np.add.at(ordinary, boxes["label"][~boxes["crowd"]], 1)
                kinds += _kinds(boxes["bbox"], np.where(sizes, sizes, np.inf))
                file.write(boxes.tobytes())
        (empty, fractions, like_corners, outside), total = kinds.tolist(), self._boxes
        if fractions == total or (like_corners == total and outside > total / 10):
            form = "fractions of the image" if fractions == total else "two corners"
            raise InputError(f"{self._source}: each bbox seems to be {form}, and must be x, y, width, height in pixels")
        return {"ordinary_boxes": ordinary.tolist(), "empty_boxes": empty}


def _kinds(boxes: np.ndarray, sizes: np.ndarray) -> list[int]:
    """Count the boxes that are empty, that could be fractions, that could be corners, and that leave their image."""
    starts, sides = boxes[:, :2], boxes[:, 2:]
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


def _key(number: Id) -> int | bytes:
    """SQLite's integers have 64 bits, and sort before bytes."""
    fits = isinstance(number, int) and number.bit_length() < 64
    return int(number) if fits else str(number).encode(errors="surrogatepass")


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
