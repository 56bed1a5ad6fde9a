"""A TensorFlow checkpoint: a LevelDB table of entries (`.index`) that point into raw data files."""

import glob
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.data.formats.tensorflow import masked_crc, parse_message
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.weights.checkpoint import Shapes, WeightFile

_FOOTER_BYTES = 48
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FLOAT32 = 1


class TensorFlowFile(WeightFile):
    def _read_shapes(self) -> Shapes:
        entries = self._entries()
        for data_file, entry in entries.values():
            with reading(data_file):
                size = data_file.stat().st_size
            if size < entry.offset + entry.size:
                refuse_lfs_pointer(data_file)
                raise InputError(f"{data_file} is truncated: it has {size} bytes, and its index points beyond them")
        return {name: tuple(dimension.size for dimension in entry.shape.dim) for name, (_, entry) in entries.items()}

    def tensors(self, names: Sequence[str]) -> Iterator[Tensor]:
        entries = self._entries()
        for name in names:
            data_file, entry = entries[name]
            if entry.dtype != _FLOAT32 or not entry.size:
                raise InputError(f"{self.path}: {name} is not one whole float32 tensor")
            with data_file.open("rb") as file:
                file.seek(entry.offset)
                content = file.read(entry.size)
            if masked_crc(content) != entry.crc32c:
                raise InputError(f"{data_file} is damaged: the checksum of {name} does not match")
            yield torch.frombuffer(bytearray(content), dtype=torch.float32).view(self.shapes[name])

    def _entries(self) -> dict[str, tuple[Path, Any]]:
        table = dict(_table_items(self.path.read_bytes()))
        shards = parse_message("BundleHeader", table.pop(b"")).num_shards
        entries = {name.decode(): parse_message("BundleEntry", value) for name, value in table.items()}
        files = {shard: self._data_file(shard, shards) for shard in {entry.shard_id for entry in entries.values()}}
        return {name: (files[entry.shard_id], entry) for name, entry in entries.items()}

    def _data_file(self, shard: int, shards: int) -> Path:
        """Google Drive adds a number such as `-003` to the name of a large file, and MLCommons hosts it that way."""
        usual = self.path.with_suffix(f".data-{shard:05}-of-{shards:05}")
        numbered = self.path.parent.glob(f"{glob.escape(usual.stem)}-[0-9][0-9][0-9]{usual.suffix}")
        without_index = [path for path in numbered if not path.with_suffix(".index").exists()]
        return without_index[0] if len(without_index) == 1 and not usual.exists() else usual


def _table_items(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not table.endswith(_TABLE_MAGIC):
        raise ValueError("it is truncated, or is not the index of a TensorFlow checkpoint")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _varint(footer), _varint(footer)  # Skip the offset and size of the meta-index, which is empty.
    for _, place in _block_items(table, footer):
        yield from _block_items(table, io.BytesIO(place))


def _block_items(table: bytes, place: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    start = _varint(place)
    end = start + _varint(place)
    if table[end] != 0 or masked_crc(table[start : end + 1]) != int.from_bytes(table[end + 1 : end + 5], "little"):
        raise ValueError("a block is damaged or compressed")
    restart_points = int.from_bytes(table[end - 4 : end], "little")
    items = table[start : end - 4 * (restart_points + 1)]
    stream, key = io.BytesIO(items), b""
    while stream.tell() < len(items):
        shared, fresh, value_size = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(fresh)
        yield key, stream.read(value_size)


def _varint(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else (byte & 0x7F) | (_varint(stream) << 7)
