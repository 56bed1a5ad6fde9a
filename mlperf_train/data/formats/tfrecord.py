"""TFRecord files of `tf.train.Example`, with random access through a cached index of record offsets."""

import os
import struct
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlperf_train.data.formats.tensorflow import masked_crc, parse_message
from mlperf_train.data.pool import cached_indexes
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

Features = dict[str, Sequence[Any]]

_HEADER = struct.Struct("<QI")  # The payload's length, and that length's checksum.
_FOOTER = struct.Struct("<I")  # The payload's checksum.


@dataclass(frozen=True, eq=False)
class TFRecordShard(Shard):
    offsets: np.ndarray  # Only every `stride`-th record has one, which keeps the index of a huge data set small.
    stride: int

    @abstractmethod
    def decode(self, features: Features) -> Sample: ...

    def open(self) -> Read:
        return self._read

    def _read(self, start: int, stop: int) -> list[Sample]:
        samples = []
        with self.path.open("rb") as file:
            file.seek(self.offsets[start // self.stride])
            for index in range(start - start % self.stride, stop):
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                if index < start:
                    file.seek(length + _FOOTER.size, os.SEEK_CUR)
                    continue
                payload = file.read(length)
                if _FOOTER.pack(masked_crc(payload)) != file.read(_FOOTER.size):
                    raise InputError(f"{self.origin(index)} is damaged: its checksum does not match")
                try:
                    samples.append(self.decode(_features(payload)))
                except KeyError as name:
                    raise InputError(f"{self.origin(index)} has no feature {name}") from None
        return samples


def find_records(paths: Sequence[Path], shard_type: type[TFRecordShard], stride: int = 1) -> list[Shard]:
    """Return a shard for each file, and reject truncated files. Only the record headers are read."""
    indexes = cached_indexes(partial(_build_index, stride), paths, "tfrecord", stride)
    return [shard_type(path, int(indexes[path][0]), indexes[path][1:], stride) for path in paths]


def has_record_header(path: Path) -> bool:
    with reading(path), path.open("rb", buffering=0) as file:
        header = file.read(_HEADER.size)
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == masked_crc(header[:8])


def _build_index(stride: int, path: Path) -> np.ndarray:
    """Return the number of records, followed by the offset of every `stride`-th record."""
    offsets, offset = [], 0
    with reading(path), path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        while offset + _HEADER.size <= size:
            header = os.pread(file.fileno(), _HEADER.size, offset)
            length, checksum = _HEADER.unpack(header)
            if checksum != masked_crc(header[:8]):
                refuse_lfs_pointer(path)
                problem = f"is damaged at byte {offset}" if offset else "is not an uncompressed TFRecord file"
                raise InputError(f"{path} {problem}")
            offsets.append(offset)
            offset += _HEADER.size + length + _FOOTER.size
    if offset != size or not offsets:
        raise InputError(f"{path} is truncated: it ends inside a record, after {size} bytes")
    return np.array([len(offsets), *offsets[::stride]], np.int64)


def _features(payload: bytes) -> Features:
    return {
        entry.key: entry.value.int64_list.value or entry.value.bytes_list.value or entry.value.float_list.value
        for entry in parse_message("Example", payload).features.feature
    }
