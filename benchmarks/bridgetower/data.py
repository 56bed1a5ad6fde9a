"""Find the tables of a data set, and read their rows in any order.

Parquet gives a row only by decoding its whole group, which may be a gigabyte of images. So the first worker that wants
a row of a group unpacks that group into the user cache, and from then on every worker reads single rows from there.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlperf_train.benchmarks.bridgetower.tables import SUFFIXES, Columns, Table, TextTable, open_table
from mlperf_train.cache import build_once, entry_for
from mlperf_train.data.listing import existing_datadir, visible, whole_series
from mlperf_train.data.split import Read, Sample, Shard, Split
from mlperf_train.errors import InputError, note, reading

ADVICE = (
    "The published runs use the Hugging Face dataset jmhessel/newyorker_caption_contest. DATADIR must hold its "
    "matching/ folder, or other tables of images and texts (.parquet, .csv, .tsv or .jsonl)."
)

_TRAIN_NAMES = ("train", "training")
_EVALUATION_NAMES = ("validation", "val", "valid", "dev", "eval", "evaluation", "test", "testing")
_FIELDS = 3  # Of an unpacked row: the image's bytes, its path, and the text.
_UNPACKED_VERSION = 2


@dataclass(frozen=True, eq=False)
class Pairs(Shard):
    table: Table
    rows: np.ndarray | range
    unpacked: Path | None = None  # In place of the user cache, for a table that is itself temporary.

    def open(self) -> Read:
        cache = self._cache()
        return lambda start, stop: [self._read(cache, index) for index in range(start, stop)]

    def files(self) -> list[Path]:
        names = self.table.image_names()
        if names is None:
            return [self.path]
        images = dict.fromkeys(_image_name(names[row]) for row in self.rows)
        return [self.path, *(self.path.parent / name for name in images if name)]

    def copies(self) -> list[Path]:
        return [path for name in ("fields", "bounds") for path in self._cache().glob(f"*/{name}")]

    def origin(self, index: int) -> str:
        return _place(self.table, self.rows[index])

    def _cache(self) -> Path:
        return self.unpacked or entry_for("unpacked", [self.path], f"{_UNPACKED_VERSION} {self.table.columns}")

    def _read(self, cache: Path, index: int) -> Sample:
        row = int(self.rows[index])
        group = bisect_right(self.table.starts, row) - 1
        try:
            build_once(cache / str(group), partial(_unpack, self.table, group))
        except OSError as error:
            cause = f"cannot unpack {self.path} into {cache.parent}: {error.strerror or error}"
            raise InputError(f"{cause}. MLPERF_TRAIN_CACHE chooses another folder.") from error
        image, name, text = _unpacked_row(cache / str(group), row - self.table.starts[group])
        if image:
            return {"image": image, "text": text.decode()}
        path = self.path.parent / name.decode()
        with reading(origin := f"{path} ({self.origin(index)})"):
            return {"image": path.read_bytes(), "text": text.decode(), "origin": origin}


def _unpack(table: Table, group: int, folder: Path) -> None:
    """The rows' fields end to end, and where each of them begins."""
    bounds, rows = [0], table.rows(group)
    with (folder / "fields").open("wb") as file:
        for row in range(table.starts[group], table.starts[group + 1]):
            with reading(_place(table, row)):
                fields = _checked(table, row, *next(rows))
            for field in fields:
                bounds.append(bounds[-1] + file.write(field))
    (folder / "bounds").write_bytes(np.array(bounds, "<i8").tobytes())


def _unpacked_row(folder: Path, row: int) -> list[bytes]:
    with reading(folder), (folder / "bounds").open("rb") as index, (folder / "fields").open("rb") as file:
        index.seek(8 * _FIELDS * row)
        bounds = np.frombuffer(index.read(8 * (_FIELDS + 1)), "<i8")
        file.seek(bounds[0])
        return [file.read(size) for size in np.diff(bounds)]


def _checked(table: Table, row: int, image: Any, text: Any) -> tuple[bytes, bytes, bytes]:
    content, name = image.get("bytes") if isinstance(image, dict) else image, _image_name(image)
    content = content if isinstance(content, bytes) else b""
    if not content and not name:
        raise InputError(f"{_place(table, row)} has no image in column {table.columns.image}")
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{_place(table, row)} needs a text in column {table.columns.text}, and has {text!r:.80}")
    return content, name.encode(), text.strip().replace("\r\n", "\n").encode()


def _image_name(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name.strip().replace("\\", "/") if isinstance(name, str) else ""


def _place(table: Table, row: int) -> str:
    return f"{table.path}, row {row + 1}"


def find_pairs(datadir: Path | None, columns: Columns, held_out: float) -> tuple[Split, Split]:
    """The training set and the evaluation set. Without tables for the second, it is the share `held_out`."""
    datadir = existing_datadir(datadir, ADVICE)
    folder = next((datadir / name for name in ("matching", "data") if _tables(datadir / name)), datadir)
    evaluation = _part(folder, _EVALUATION_NAMES)
    train = _part(folder, _TRAIN_NAMES) or [path for path in _tables(folder) if not _words(path) & {*_EVALUATION_NAMES}]
    if not train:
        raise InputError(f"{folder} holds no table to train on. {ADVICE}")
    if twin := next((path for path in train if path.suffix.lower() != train[0].suffix.lower()), None):
        raise InputError(f"{twin.parent} holds both {train[0].name} and {twin.name}: keep the tables of one format")
    if both := set(train) & set(evaluation):
        raise InputError(f"{min(both)} is named both for training and for evaluation")
    tables = [[_open_checked(path, columns) for path in whole_series(paths)] for paths in (train, evaluation)]
    if not evaluation:
        return _hold_out(tables[0], held_out)
    return _all_rows(tables[0]), _all_rows(tables[1])


def _open_checked(path: Path, columns: Columns) -> Table:
    """A text table holds no image, so its rows may be checked before the clock, and not at the last evaluation."""
    table = open_table(path, columns)
    if isinstance(table, TextTable):
        with reading(path):
            for row, cells in enumerate(table.rows(0)):
                _checked(table, row, *cells)
    return table


def _all_rows(tables: list[Table]) -> Split:
    return Split([Pairs(table.path, len(table), table, range(len(table))) for table in tables])


def _tables(folder: Path) -> list[Path]:
    paths = visible(folder) if folder.is_dir() else []
    return [path for path in paths if path.suffix.lower() in SUFFIXES and not path.name.startswith("~$")]


def _words(path: Path) -> set[str]:
    """TrainData and trainset both hold `train`."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem)
    return {re.sub("(dataset|data|set)$", "", word.lower()) for word in words}


def _part(folder: Path, names: tuple[str, ...]) -> list[Path]:
    """The tables that have the first of these names in their own, or lie in a folder of that name."""
    for name in names:
        paths = [path for path in _tables(folder) if name in _words(path)]
        paths = paths or [path for inner in visible(folder) if inner.name.lower() == name for path in _tables(inner)]
        if paths:
            return paths
    return []


def _hold_out(tables: list[Table], share: float) -> tuple[Split, Split]:
    """The same rows in every run. Rows that name one image file stay together."""
    numbers: dict[object, int] = {}
    images = []
    for table in tables:
        keys = (_image_name(name) or (table.path, row) for row, name in enumerate(table.image_labels()))
        images.append(np.array([numbers.setdefault(key, len(numbers)) for key in keys]))
    if (count := max(2, round(share * len(numbers)))) > len(numbers) - 2:
        raise InputError(f"{tables[0].path.parent} has {len(numbers)} image(s), too few to hold out {count} and train")
    names = ", ".join(table.path.name for table in tables)[:200]
    unit = "rows" if len(numbers) == sum(map(len, tables)) else "images"
    note(f"no table is named for validation, so {count:,} of the {len(numbers):,} {unit} in {names} are held out")
    held = np.random.default_rng(0).permutation(len(numbers)) < count

    def split(evaluation: bool) -> Split:
        chosen = zip(tables, (np.flatnonzero(held[each] == evaluation) for each in images), strict=True)
        return Split([Pairs(table.path, len(rows), table, rows) for table, rows in chosen if len(rows)])

    return split(False), split(True)
