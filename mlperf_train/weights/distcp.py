"""Read parts of the tensors in a folder that torch.distributed.checkpoint wrote, without running what it names.

`.metadata` is a pickle that lists each tensor's chunks. A chunk is a whole `torch.save` archive inside a larger file.
"""

import io
import math
import pickle
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

METADATA = ".metadata"

_DTYPES = {("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_CONTAINERS = {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}
_ZIP_ENTRY = struct.Struct("<26xHH")  # It ends with the lengths of the name and the padding that come before the data.


@dataclass(frozen=True)
class Chunk:
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    path: Path
    start: int
    length: int


@dataclass(frozen=True)
class ChunkedTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[Chunk]


class ChunkReader:
    """Copies blocks of one tensor. Chunks are memory-mapped, so only the pages of a block are read."""

    def __init__(self, tensor: ChunkedTensor) -> None:
        self._tensor = tensor
        self._mapped: dict[Chunk, np.ndarray] = {}
        self.bits = np.dtype(f"<i{tensor.dtype.itemsize}")  # NumPy has no bfloat16, and torch no unaligned tensors.

    def copy(self, corner: Sequence[int], block: np.ndarray) -> None:
        """Fill `block`, which has as many axes as the tensor, with the values from `corner` on."""
        ends, filled = np.add(corner, block.shape), 0
        first, stop = corner[0], corner[0] + len(block)  # The first axis, often the layer, rules out most chunks.
        for chunk in (each for each in self._tensor.chunks if first - each.shape[0] < each.corner[0] < stop):
            low, high = np.maximum(corner, chunk.corner), np.minimum(ends, np.add(chunk.corner, chunk.shape))
            if (low < high).all():
                target, source = (tuple(map(slice, low - start, high - start)) for start in (corner, chunk.corner))
                block[target] = self._values(chunk)[source]
                filled += block[target].size
        if filled != block.size:
            raise ValueError(f"{METADATA} lists chunks that do not make up a whole tensor")

    def _values(self, chunk: Chunk) -> np.ndarray:
        if chunk not in self._mapped:
            with reading(chunk.path):
                self._mapped[chunk] = _map_chunk(chunk, self.bits)
        return self._mapped[chunk]


def read_metadata(folder: Path, prefixes: tuple[str, ...]) -> dict[str, ChunkedTensor]:
    """Return the tensors whose keys start with one of `prefixes`, after checking that their files are long enough."""
    path = folder / METADATA
    if not path.exists():
        raise InputError(f"{path} is missing. It is a hidden file, which a copy of `*` leaves behind.")
    with reading(path), path.open("rb") as file:
        metadata = _InertUnpickler(file).load().state
        places = {}
        for index, stored in metadata["storage_data"].items():
            if stored.state.get("transform_descriptors"):
                raise InputError(f"{folder} is compressed or encrypted, and cannot be read in place")
            place = folder / stored.state["relative_path"], stored.state["offset"], stored.state["length"]
            places[index.state["fqn"], tuple(index.state.get("offset") or ())] = place
        entries = {key: entry.state for key, entry in metadata["state_dict_metadata"].items() if entry.state}
        tensors = {key: _tensor(key, entry, places) for key, entry in entries.items() if key.startswith(prefixes)}
    _check_lengths([chunk for tensor in tensors.values() for chunk in tensor.chunks])
    return tensors


def _tensor(key: str, entry: dict[str, Any], places: dict[Any, tuple[Path, int, int]]) -> ChunkedTensor:
    boxes = [(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in entry["chunks"]]
    chunks = [Chunk(corner, shape, *places[key, corner]) for corner, shape in boxes if math.prod(shape)]
    return ChunkedTensor(tuple(entry["size"]), entry["properties"].state[0], chunks)


def _check_lengths(chunks: list[Chunk]) -> None:
    ends = {chunk.path: chunk.start + chunk.length for chunk in sorted(chunks, key=lambda chunk: chunk.start)}
    for path, end in ends.items():
        if not path.exists() and (pieces := sorted(path.parent.glob(f"{path.name}*.part"))):
            raise InputError(f"{path} is missing: join {' and '.join(piece.name for piece in pieces)} with `cat`")
        with reading(path):
            size = path.stat().st_size
        if size < end:
            refuse_lfs_pointer(path)
            raise InputError(f"{path} is incomplete: it has {size:,} bytes, and {METADATA} needs {end:,}")


def _map_chunk(chunk: Chunk, bits: np.dtype) -> np.ndarray:
    content = np.memmap(chunk.path, np.uint8, "r", chunk.start, chunk.length)
    with zipfile.ZipFile(_Window(content)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        tensor = _InertUnpickler(io.BytesIO(archive.read(entries["data.pkl"]))).load()
    (_, _, key, *_), first, shape, strides = tensor.arguments[:4]  # A chunk may be a view of a larger storage.
    storage = entries[f"data/{key}"]
    if shape != chunk.shape:
        raise ValueError(f"a chunk has shape {list(shape)}, but {METADATA} says {list(chunk.shape)}")
    start = storage.header_offset + _ZIP_ENTRY.size + sum(_ZIP_ENTRY.unpack_from(content.data, storage.header_offset))
    values = content[start : start + storage.file_size]
    return np.ndarray(shape, bits, values, first * bits.itemsize, [stride * bits.itemsize for stride in strides])


class _Inert:
    """Stands in for every class and function that a pickle names. It only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _DTYPES.get((module, name)) or _CONTAINERS.get((module, name)) or type("Inert", (_Inert,), {})

    def persistent_load(self, identity: Any) -> Any:
        return identity


class _Window(io.RawIOBase):
    """A file over mapped bytes. `io.BytesIO` would copy them all."""

    def __init__(self, content: np.ndarray) -> None:
        self._content, self._position = content, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._content))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        piece = self._content[self._position :][: size if size >= 0 else None].tobytes()
        self._position += len(piece)
        return piece
