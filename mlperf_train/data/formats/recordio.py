"""MXNet's RecordIO files of labelled images, with random access through a cached index."""

import os
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from mlperf_train.data.pool import cached_indexes
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

_MAGIC = struct.pack("<I", 0xCED7230A)
_FRAME = struct.Struct("<4sI")  # The magic number, and a piece's kind above its length.
_LENGTH_BITS = 29
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_HEADER = struct.Struct("<IfQQ")  # How many labels follow, the label if none does, and two ids.
_LABEL = struct.Struct("<f")
_ROW = np.dtype([("offset", "i8"), ("size", "i8"), ("id", "u8"), ("label", "f8")])

ReadAt = Callable[[int, int], bytes]  # Takes a size and an offset, as os.pread does.
Piece = tuple[int, int]  # A size and an offset.


def list_records(path: Path) -> np.ndarray:
    """Return each record's "offset", "size", "id" and "label", and check any .idx file. Only headers are read."""
    records = cached_indexes(_build_index, [path], "recordio", stride=1)[path].view(_ROW)
    if (index := path.with_suffix(".idx")).exists():
        with reading(index):
            offsets = np.sort(np.array(index.read_bytes().split()[1::2], np.int64))
        if not np.array_equal(offsets, records["offset"]):
            raise InputError(
                f"the {len(offsets):,} records that {index} lists are not the {len(records):,} in {path.name}: "
                "one of the two files is truncated, or belongs to other data"
            )
    return records


def image_of(record: bytes) -> bytes:
    def read(size: int, offset: int) -> bytes:
        return record[offset : offset + size]

    payload = _payload(read, _pieces(read, 0)[0], len(record))
    return payload[_HEADER.size + _LABEL.size * _HEADER.unpack_from(payload)[0] :]


def _build_index(path: Path) -> np.ndarray:
    rows: list[tuple[int, int, int, float]] = []
    offset = 0
    with reading(path), path.open("rb", buffering=0) as file:
        read, size = partial(os.pread, file.fileno()), os.fstat(file.fileno()).st_size
        while offset < size or not rows:
            try:
                pieces, end = _pieces(read, offset)
                if end > size:
                    raise EOFError
                rows.append((offset, end - offset, *_id_and_label(read, pieces)))
            except EOFError:
                raise InputError(f"{path} is truncated: it ends inside a record, after {size:,} bytes") from None
            except ValueError as error:
                refuse_lfs_pointer(path)
                raise InputError(f"{path} is not RecordIO of labelled images at byte {offset:,}: {error}") from None
            offset = end
    return np.array(rows, _ROW).view(np.int64)


def _pieces(read: ReadAt, offset: int) -> tuple[list[Piece], int]:
    """Return the pieces of the record at `offset`, and its end. A writer cuts a record at each magic number in it."""
    pieces: list[Piece] = []
    while True:
        if len(frame := read(_FRAME.size, offset)) < _FRAME.size:
            raise EOFError("the record is truncated")
        magic, word = _FRAME.unpack(frame)
        kind, size = divmod(word, 1 << _LENGTH_BITS)
        if magic != _MAGIC or kind not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST)):
            raise ValueError("a record's frame is damaged")
        pieces.append((size, offset + _FRAME.size))
        offset += _FRAME.size + size + -size % 4
        if kind in (_WHOLE, _LAST):
            return pieces, offset


def _payload(read: ReadAt, pieces: list[Piece], limit: int) -> bytes:
    return _MAGIC.join(read(min(size, limit), offset) for size, offset in pieces)[:limit]


def _id_and_label(read: ReadAt, pieces: list[Piece]) -> tuple[int, float]:
    head = _payload(read, pieces, _HEADER.size + _LABEL.size)
    if len(head) < _HEADER.size + _LABEL.size:
        raise ValueError("a record holds no image")
    following, label, number, _ = _HEADER.unpack_from(head)
    if following > 1:
        raise ValueError(f"a record has {following:,} labels instead of one")
    return number, _LABEL.unpack_from(head, _HEADER.size)[0] if following else label
