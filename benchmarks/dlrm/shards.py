"""Read both of MLCommons' prepared forms. A read returns one block, whose "rows" are int32 [samples, values]."""

import os
import struct
import weakref
import zipfile
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mlperf_train.benchmarks.dlrm.layout import RowLayout
from mlperf_train.data.formats import npy
from mlperf_train.data.loader import empty_batch
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the member's name and of its extra field.


class _OpenFile:
    def __init__(self, path: Path) -> None:
        with reading(path):
            self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read_into(self, rows: np.ndarray, offset: int) -> None:
        rest = rows.data.cast("B")
        while rest:
            with reading(self._path):
                count = os.preadv(self._descriptor, [rest], offset)
            if not count:
                raise InputError(f"{self._path} has become shorter since the command began")
            rest, offset = rest[count:], offset + count


@dataclass(frozen=True, eq=False)
class ClickShard(Shard):
    samples_at_once = 8192

    values: int

    def open(self) -> Read:
        """The files stay open, so that the kernel goes on reading ahead. Several threads may read at once."""
        files = {path: _OpenFile(path) for path in self.files()}

        def read(start: int, stop: int) -> list[Sample]:
            rows = empty_batch((stop - start, self.values), torch.int32)
            self._fill(rows.numpy(), start, files)
            return [{"rows": rows, "shard": self, "first": start}]

        return read

    @abstractmethod
    def _fill(self, rows: np.ndarray, start: int, files: dict[Path, _OpenFile]) -> None: ...

    def contents(self, sample: Sample) -> list[Any]:
        return []  # Two impressions of one advertisement give equal rows, so a repeat is no sign of a leak.

    def origin(self, index: int) -> str:
        return f"{self.path}, row {index + 1}"


@dataclass(frozen=True, eq=False)
class RowFile(ClickShard):
    def _fill(self, rows: np.ndarray, start: int, files: dict[Path, _OpenFile]) -> None:
        files[self.path].read_into(rows, start * 4 * self.values)


class _Array(NamedTuple):
    path: Path
    offset: int
    rows: int
    columns: int


@dataclass(frozen=True, eq=False)
class Day(ClickShard):
    """The reference's form, which has an array for the labels, for the dense values and for each table."""

    arrays: list[_Array]

    def files(self) -> list[Path]:
        return list(dict.fromkeys(array.path for array in self.arrays))

    def _fill(self, rows: np.ndarray, start: int, files: dict[Path, _OpenFile]) -> None:
        parts = [np.empty((len(rows), array.columns), np.int32) for array in self.arrays]
        for part, array in zip(parts, self.arrays, strict=True):
            files[array.path].read_into(part, array.offset + start * 4 * array.columns)
        np.concatenate(parts, axis=1, out=rows)

    def origin(self, index: int) -> str:
        return f"{str(self.path).removesuffix('labels.npy')}*, row {index + 1}"


def row_file(path: Path, layout: RowLayout) -> RowFile:
    refuse_lfs_pointer(path)
    with reading(path):
        size = path.stat().st_size
    if not size or size % (row := 4 * layout.values):
        raise InputError(
            f"{path} has {size:,} bytes, which are not whole rows of {row}: it is cut short or another form"
        )
    return RowFile(path, size // row, layout.values)


def day(labels: Path, dense: Path, sparse: Path, layout: RowLayout) -> Day:
    arrays = [_array(labels, 0, "<i4", 1), _array(dense, 0, "<f4", layout.dense)]
    with reading(sparse), zipfile.ZipFile(sparse) as archive, sparse.open("rb") as file:
        for table, lookups in enumerate(layout.lookups):
            member = archive.getinfo(f"{table}.npy")
            if member.compress_type != zipfile.ZIP_STORED:
                raise InputError(f"{sparse} is compressed, so a batch cannot be read from it: write it with np.savez")
            file.seek(member.header_offset)
            start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            arrays.append(_array(sparse, start, "<i4", lookups))
    if other := next((array for array in arrays if array.rows != arrays[0].rows), None):
        raise InputError(f"{labels} has {arrays[0].rows:,} rows, and {other.path} has {other.rows:,}")
    return Day(labels, arrays[0].rows, layout.values, arrays)


def _array(path: Path, start: int, dtype: str, columns: int) -> _Array:
    with reading(path), path.open("rb") as file:
        file.seek(start)
        shape, by_column, found = npy.read_header(file)
        if found != dtype or (shape[1:] or (1,)) != (columns,) or (by_column and columns > 1):
            wanted = f"{np.dtype(dtype)} [rows, {columns}] in C order"
            raise InputError(f"{path} holds an array of {found} {list(shape)}, where there must be {wanted}")
        if file.tell() + 4 * shape[0] * columns > path.stat().st_size:
            raise InputError(f"{path} is cut short: it lacks some of its {shape[0]:,} rows")
        return _Array(path, file.tell(), shape[0], columns)


def check_rows(block: Sample, layout: RowLayout, limits: np.ndarray) -> None:
    """Raise an error that names the block's first bad row, if it has one."""
    values = block["rows"].numpy().view(np.uint32)
    dense = values[:, 1 : 1 + layout.dense].view(np.float32)
    if (values.max(axis=0) <= limits).all() and np.isfinite(dense).all():
        return
    bad = values > limits
    bad[:, 1 : 1 + layout.dense] = ~np.isfinite(dense)
    row, column = map(int, np.argwhere(bad)[0])
    where, value = block["shard"].origin(block["first"] + row), int(block["rows"][row, column])
    if column == 0:
        raise InputError(f"{where} has the label {value}, which must be 0 or 1")
    if column <= layout.dense:
        raise InputError(f"{where} has {dense[row, column - 1]} as dense value {column}")
    table = int(np.searchsorted(np.cumsum(layout.lookups), column - layout.dense))
    raise InputError(f"{where} has the index {value:,} for table {table}, which takes 0 to {limits[column]:,}")
