"""Open a table of images and texts, and read its rows in any order.

Reading one parquet row decodes its whole row group, which may hold a gigabyte of images. So the first worker that needs
a row unpacks its group into the user cache, and all workers then read single rows from there.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlperf_train.benchmarks.pairs.parquet_table import open_parquet
from mlperf_train.benchmarks.pairs.table_base import Columns, Table, image_name
from mlperf_train.benchmarks.pairs.text_table import JSON_LINES, TextTable, open_text
from mlperf_train.data.images.hold_out import Divisible
from mlperf_train.data.split import Read, Sample
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.cache import build_once, entry_for

SUFFIXES = (".parquet", ".csv", ".tsv", *JSON_LINES)
_FIELDS = 3  # An unpacked row holds the image's bytes, its path and the text.
_UNPACKED_VERSION = 2


@dataclass(frozen=True, eq=False)
class Pairs(Divisible):
    table: Table
    rows: np.ndarray | range
    unpacked: Path | None = None  # Replaces the user cache for a table that is itself temporary.

    def open(self) -> Read:
        cache = self._cache()
        return lambda start, stop: [self._read(cache, index) for index in range(start, stop)]

    def files(self) -> Iterator[Path]:
        yield self.path
        yield from self._image_files()

    def own_files(self) -> Iterator[Path]:
        if self.count == len(self.table):
            yield self.path
        yield from self._image_files()

    def select(self, indices: np.ndarray) -> "Pairs":
        if len(indices) == self.count:
            return self
        return replace(self, count=len(indices), rows=np.asarray(self.rows)[indices])

    def source(self) -> str:
        return str(self.table.columns)

    def copies(self) -> list[Path]:
        return [path for name in ("fields", "bounds") for path in self._cache().glob(f"*/{name}")]

    def origin(self, index: int) -> str:
        return _origin(self.table, self.rows[index])

    def _image_files(self) -> Iterator[Path]:
        """Several rows may name one image, so this holds the names of one table."""
        if self.table.holds_paths:
            names = self.table.image_paths()
            yield from (self.path.parent / name for name in dict.fromkeys(names[row] for row in self.rows) if name)

    def _cache(self) -> Path:
        return self.unpacked or entry_for("unpacked", [self.path], f"{_UNPACKED_VERSION} {self.table.columns}")

    def _read(self, cache: Path, index: int) -> Sample:
        row = int(self.rows[index])
        group = bisect_right(self.table.starts, row) - 1
        build_once(cache / str(group), partial(_unpack, self.table, group))
        image, name, text = _unpacked_row(cache / str(group), row - self.table.starts[group])
        if image:
            return {"image": image, "text": text.decode()}
        path = self.path.parent / name.decode()
        with reading(origin := f"{path} ({self.origin(index)})", path):
            return {"image": path.read_bytes(), "text": text.decode(), "origin": origin}


def _unpack(table: Table, group: int, folder: Path) -> None:
    """Write the group's fields back to back into "fields", and their offsets into "bounds"."""
    bounds, rows = [0], table.rows(group)
    with (folder / "fields").open("wb") as file:
        for row in range(table.starts[group], table.starts[group + 1]):
            with reading(_origin(table, row)):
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
    content, name = image.get("bytes") if isinstance(image, dict) else image, image_name(image)
    content = content if isinstance(content, bytes) else b""
    if not content and not name:
        raise InputError(f"{_origin(table, row)} has no image in column {table.columns.image}")
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{_origin(table, row)} needs a text in column {table.columns.text}, but has {text!r:.80}")
    return content, name.encode(), text.strip().replace("\r\n", "\n").encode()


def _origin(table: Table, row: int) -> str:
    return f"{table.path}, row {row + 1}"


def open_table(path: Path, wanted: Columns) -> Table:
    """Open the table and count its rows. An empty name in `wanted` selects one of the usual column names."""
    refuse_lfs_pointer(path)
    with reading(path):
        table = open_parquet(path, wanted) if path.suffix.lower() == ".parquet" else open_text(path, wanted)
    if not len(table):
        raise InputError(f"{path} holds no rows")
    return table


def open_checked(path: Path, columns: Columns) -> Table:
    """Open a table. A text table holds no images, so its rows can be checked before the timed region."""
    table = open_table(path, columns)
    if isinstance(table, TextTable):
        with reading(path):
            for row, cells in enumerate(table.rows(0)):
                _checked(table, row, *cells)
    return table
