"""Megatron's token files: `.bin` holds the concatenated documents, and `.idx` their lengths and offsets."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

AddDocuments = Callable[[Sequence[np.ndarray]], None]
_Tables = tuple[np.ndarray, np.ndarray]

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, documents, entries in a final, unused table.
_MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_GROUP = 256  # Documents per group. Every rank holds the table of start positions, so it has one entry per group.
_AT_ONCE = _GROUP << 12
# Documents are compared on their first 1024 tokens. Those with fewer than 32 may match by chance.
COMPARED_TOKENS = range(32, 1024)


@dataclass(frozen=True)
class DocumentOrder:
    documents: np.ndarray
    group_starts: np.ndarray  # In tokens.


@dataclass(frozen=True, eq=False)
class TokenShard(Shard):
    """Documents joined without a separator, and cut into samples of `length` + 1 tokens that overlap by one."""

    length: int
    token_type: np.dtype
    documents: int
    tokens: int
    order: DocumentOrder | None = None  # None means file order.
    compares_documents: bool = True

    @property
    def index_path(self) -> Path:
        return paired_path(self.path)

    def files(self) -> list[Path]:
        return [self.path, self.index_path]

    def contents(self, sample: Sample) -> list[np.ndarray]:
        """Include the documents that begin in the sample, since the other split would cut them elsewhere."""
        if not self.compares_documents:
            return [sample["tokens"]]
        lengths, offsets = _tables(self.index_path, self.documents)
        borders = (sample["start"] + np.array([0, self.length])) * self.token_type.itemsize
        begun = (n for n in range(*offsets.searchsorted(borders)) if lengths[n] >= COMPARED_TOKENS.start)
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            sizes = ((min(lengths[n], COMPARED_TOKENS.stop) * self.token_type.itemsize, offsets[n]) for n in begun)
            documents = [np.frombuffer(os.pread(file.fileno(), *place), self.token_type) for place in sizes]
        return [sample["tokens"], *documents]

    def shuffled(self, generator: np.random.Generator) -> "TokenShard":
        """Return this shard with its documents shuffled. It reads only the index, and keeps 4 bytes per document."""
        documents = np.arange(self.documents, dtype=np.min_scalar_type(self.documents))
        generator.shuffle(documents)
        lengths, _ = _tables(self.index_path, self.documents)
        parts = (lengths[documents[first : first + _AT_ONCE]] for first in range(0, self.documents, _AT_ONCE))
        sizes = [np.add.reduceat(part, np.arange(0, len(part), _GROUP), dtype=np.int64) for part in parts]
        return replace(self, order=DocumentOrder(documents, np.concatenate([[0], *sizes]).cumsum()))

    def open(self) -> Read:
        return partial(self._read, _tables(self.index_path, self.documents))

    def _read(self, tables: _Tables, start: int, stop: int) -> list[Sample]:
        samples = []
        # With mmap, a file that shrinks or a failing disk would kill the process without a message.
        with self.path.open("rb", buffering=0) as file:
            for first in range(start * self.length, stop * self.length, self.length):
                spans = self._spans(tables, first, first + self.length + 1)
                content = b"".join(os.pread(file.fileno(), size, offset) for offset, size in spans)
                if len(content) != (self.length + 1) * self.token_type.itemsize:
                    raise InputError(f"{self.path} is shorter than {self.index_path.name} says")
                samples.append({"tokens": np.frombuffer(content, self.token_type), "start": first})
        return samples

    def _spans(self, tables: _Tables, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the byte offset and size of each piece of the file that holds tokens `start` to `stop`."""
        (lengths, offsets), order, width = tables, self.order, self.token_type.itemsize
        if order is None:
            return [(start * width, (stop - start) * width)]
        first, last = np.searchsorted(order.group_starts, [start, stop - 1], side="right") - 1
        documents = order.documents[first * _GROUP : (last + 1) * _GROUP]
        borders = np.concatenate([[order.group_starts[first]], lengths[documents]]).cumsum()
        sizes = np.diff(borders.clip(start, stop))
        skipped = (start - borders[:-1]).clip(min=0)
        used = np.flatnonzero(sizes)
        return list(zip(offsets[documents[used]] + skipped[used] * width, sizes[used] * width, strict=True))


def paired_path(path: Path) -> Path:
    """Return the .idx path for a .bin, or the .bin path for an .idx."""
    suffix = ".idx" if path.suffix.lower() == ".bin" else ".bin"
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)


def token_shard(index_path: Path, length: int) -> TokenShard:
    """Validate the index and the size of its `.bin`, which is not read. The shard may have no samples."""
    path = paired_path(index_path)
    token_type, documents = _read_header(index_path)
    lengths, offsets = _tables(index_path, documents)
    tokens = 0
    for first in range(0, documents, _AT_ONCE):
        part = lengths[first : first + _AT_ONCE]
        ends = tokens + part.cumsum(dtype=np.int64)
        if part.min() < 0 or (offsets[first : first + _AT_ONCE] != (ends - part) * token_type.itemsize).any():
            raise InputError(f"{index_path} is damaged: its documents are not contiguous")
        tokens = int(ends[-1])
    with reading(path):
        size = path.stat().st_size
    if size != tokens * token_type.itemsize:
        refuse_lfs_pointer(path)
        raise InputError(f"{path} has {size:,} bytes, but {index_path.name} says {tokens * token_type.itemsize:,}")
    return TokenShard(path, max(0, tokens - 1) // length, length, token_type, documents, tokens)


def token_type_for(vocabulary: int) -> np.dtype:
    """Return the type that Megatron chooses."""
    return np.dtype("<u2" if vocabulary < 65_500 else "<i4")


def write_tokens(prefix: Path, documents: Sequence[np.ndarray]) -> None:
    with token_writer(prefix) as add:
        add(documents)


@contextmanager
def token_writer(prefix: Path) -> Iterator[AddDocuments]:
    """Yield a function that appends to `prefix`.idx and `prefix`.bin. The documents' one dtype is the token type."""
    count, token_type = 0, np.dtype("u1")
    with Path(f"{prefix}.bin").open("wb") as tokens, Path(f"{prefix}.idx").open("w+b") as index:

        def add(documents: Sequence[np.ndarray]) -> None:
            nonlocal count, token_type
            if documents:
                count, token_type = count + len(documents), documents[0].dtype
                tokens.write(np.concatenate(documents).data)
                index.write(np.array([len(document) for document in documents], "<i4").data)

        index.seek(_HEADER.size)
        yield add
        index.flush()
        written = 0
        for first in range(0, count, _AT_ONCE):
            size = 4 * min(_AT_ONCE, count - first)
            lengths = np.frombuffer(os.pread(index.fileno(), size, _HEADER.size + 4 * first), "<i4")
            ends = written + lengths.cumsum(dtype="<i8")
            index.write(((ends - lengths) * token_type.itemsize).data)
            written = int(ends[-1])
        for first in range(0, count + 1, _AT_ONCE):
            index.write(np.arange(first, min(first + _AT_ONCE, count + 1), dtype="<i8").data)
        code = next(code for code, name in _TOKEN_TYPES.items() if np.dtype(name) == token_type)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))


def read_token_blocks(index_path: Path) -> Iterator[list[np.ndarray]]:
    """Yield all documents in file order, a few hundred at a time."""
    shard = token_shard(index_path, 1)
    lengths, _ = _tables(index_path, shard.documents)
    with reading(shard.path), shard.path.open("rb") as file:
        for first in range(0, shard.documents, _GROUP):
            borders = [0, *lengths[first : first + _GROUP].cumsum().tolist()]
            tokens = np.frombuffer(file.read(borders[-1] * shard.token_type.itemsize), shard.token_type)
            yield [tokens[start:stop] for start, stop in pairwise(borders)]


def _read_header(path: Path) -> tuple[np.dtype, int]:
    with reading(path), path.open("rb") as file:
        header, size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        refuse_lfs_pointer(path)
        raise InputError(f"{path} is not a Megatron index: it does not begin with an MMIDIDX header")
    _, version, code, documents, entries = _HEADER.unpack(header)
    if version != 1:
        raise InputError(f"{path} has version {version}, but only version 1 is supported")
    if code not in _TOKEN_TYPES:
        raise InputError(f"{path} has token type {code}, which is not an integer type")
    if size != (expected := _HEADER.size + 12 * documents + 8 * entries):
        raise InputError(f"{path} has {size:,} bytes, but its header says {expected:,}")
    if not documents:
        raise InputError(f"{path} holds no documents")
    return np.dtype(_TOKEN_TYPES[code]), documents


def _tables(path: Path, documents: int) -> _Tables:
    """Return the lengths in tokens and the offsets in bytes, memory-mapped so that a node's ranks share one copy."""
    with reading(path):
        lengths = np.memmap(path, "<i4", "r", _HEADER.size, documents)
        offsets = np.memmap(path, "<i8", "r", _HEADER.size + 4 * documents, documents)
    return np.asarray(lengths), np.asarray(offsets)
