"""Megatron's token files: documents back to back in `.bin`, and their lengths and places in `.idx`."""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, token type, documents, entries of a last table that we skip.
_MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_GROUP = 256  # Documents. Only each group's place in the stream is kept, since every rank holds that table.
_AT_ONCE = _GROUP << 12
_COMPARED = range(32, 1024)  # Tokens of a document. Shorter ones, such as headings, may be equal by chance.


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
    order: DocumentOrder | None = None  # Without one, the file's.
    compares_documents: bool = True

    @property
    def index_path(self) -> Path:
        return paired_path(self.path)

    def files(self) -> list[Path]:
        return [self.path, self.index_path]

    def contents(self, sample: Sample) -> list[np.ndarray]:
        """With the documents that begin in it, since the other set would cut them at other places."""
        if not self.compares_documents:
            return [sample["tokens"]]
        lengths, offsets = _tables(self.index_path, self.documents)
        borders = (sample["start"] + np.array([0, self.length])) * self.token_type.itemsize
        begun = (number for number in range(*offsets.searchsorted(borders)) if lengths[number] >= _COMPARED.start)
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            sizes = ((min(lengths[n], _COMPARED.stop) * self.token_type.itemsize, offsets[n]) for n in begun)
            documents = [np.frombuffer(os.pread(file.fileno(), *place), self.token_type) for place in sizes]
        return [sample["tokens"], *documents]

    def shuffled(self, generator: np.random.Generator) -> "TokenShard":
        """The same documents in a random order. Reads only the index, and keeps four bytes for each document."""
        documents = np.arange(self.documents, dtype=np.min_scalar_type(self.documents))
        generator.shuffle(documents)
        lengths, _ = _tables(self.index_path, self.documents)
        parts = (lengths[documents[first : first + _AT_ONCE]] for first in range(0, self.documents, _AT_ONCE))
        sizes = [np.add.reduceat(part, np.arange(0, len(part), _GROUP), dtype=np.int64) for part in parts]
        return replace(self, order=DocumentOrder(documents, np.concatenate([[0], *sizes]).cumsum()))

    def open(self) -> Read:
        spans = self._spans_in(self.order) if self.order else self._spans_in_file_order

        def read(start: int, stop: int) -> list[Sample]:
            # Not through a map: a file that shrinks or a failing disk would then kill the process without a word.
            with self.path.open("rb", buffering=0) as file:
                return [sample(file.fileno(), index) for index in range(start, stop)]

        def sample(file: int, index: int) -> Sample:
            wanted = spans(index * self.length, (index + 1) * self.length + 1)
            content = b"".join(os.pread(file, size, offset) for offset, size in wanted)
            if len(content) != (self.length + 1) * self.token_type.itemsize:
                raise InputError(f"{self.path} is shorter than {self.index_path.name} says")
            return {"tokens": np.frombuffer(content, self.token_type), "start": index * self.length}

        return read

    def _spans_in_file_order(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The offset and size in bytes of each piece of the stream's tokens from `start` up to `stop`."""
        return [(start * self.token_type.itemsize, (stop - start) * self.token_type.itemsize)]

    def _spans_in(self, order: DocumentOrder) -> Callable[[int, int], list[tuple[int, int]]]:
        lengths, offsets = _tables(self.index_path, self.documents)
        width = self.token_type.itemsize

        def spans(start: int, stop: int) -> list[tuple[int, int]]:
            first, last = np.searchsorted(order.group_starts, [start, stop - 1], side="right") - 1
            documents = order.documents[first * _GROUP : (last + 1) * _GROUP]
            borders = np.concatenate([[order.group_starts[first]], lengths[documents]]).cumsum()
            sizes = np.diff(borders.clip(start, stop))
            skipped = (start - borders[:-1]).clip(min=0)
            used = np.flatnonzero(sizes)
            return list(zip(offsets[documents[used]] + skipped[used] * width, sizes[used] * width, strict=True))

        return spans


def paired_path(path: Path) -> Path:
    """The .idx of a .bin, or the .bin of an .idx."""
    suffix = ".idx" if path.suffix.lower() == ".bin" else ".bin"
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)


def token_shard(index_path: Path, length: int) -> TokenShard:
    """Holds the index against itself and against the size of its `.bin`, which is not read. It may have no sample."""
    path = paired_path(index_path)
    token_type, documents = _read_header(index_path)
    lengths, offsets = _tables(index_path, documents)
    tokens = 0
    for first in range(0, documents, _AT_ONCE):
        part = lengths[first : first + _AT_ONCE]
        ends = tokens + part.cumsum(dtype=np.int64)
        if part.min() < 0 or (offsets[first : first + _AT_ONCE] != (ends - part) * token_type.itemsize).any():
            raise InputError(f"{index_path} is damaged: its documents do not follow each other")
        tokens = int(ends[-1])
    with reading(path):
        size = path.stat().st_size
    if size != tokens * token_type.itemsize:
        refuse_lfs_pointer(path)
        raise InputError(f"{path} has {size:,} bytes, and {index_path.name} says {tokens * token_type.itemsize:,}")
    return TokenShard(path, max(0, tokens - 1) // length, length, token_type, documents, tokens)


def write_tokens(prefix: Path, documents: Sequence[np.ndarray]) -> None:
    """The documents' own type becomes the file's token type."""
    tokens = np.concatenate(documents)
    code = next(code for code, name in _TOKEN_TYPES.items() if np.dtype(name) == tokens.dtype)
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (lengths.cumsum(dtype="<i8") - lengths) * tokens.itemsize
    header = _HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1)
    tables = (lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8"))
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    Path(f"{prefix}.bin").write_bytes(tokens.tobytes())


def _read_header(path: Path) -> tuple[np.dtype, int]:
    with reading(path), path.open("rb") as file:
        header, size = file.read(_HEADER.size), os.fstat(file.fileno()).st_size
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        refuse_lfs_pointer(path)
        raise InputError(f"{path} is not a Megatron index: it does not begin with an MMIDIDX header")
    _, version, code, documents, entries = _HEADER.unpack(header)
    if version != 1:
        raise InputError(f"{path} has version {version}, and only version 1 is known")
    if code not in _TOKEN_TYPES:
        raise InputError(f"{path} has token type {code}, which is not an integer type")
    if size != (expected := _HEADER.size + 12 * documents + 8 * entries):
        raise InputError(f"{path} has {size:,} bytes, and its header says {expected:,}")
    if not documents:
        raise InputError(f"{path} holds no documents")
    return np.dtype(_TOKEN_TYPES[code]), documents


def _tables(path: Path, documents: int) -> tuple[np.ndarray, np.ndarray]:
    """Lengths in tokens and offsets in bytes. They are mapped, so that the ranks of a node share one copy."""
    with reading(path):
        lengths = np.memmap(path, "<i4", "r", _HEADER.size, documents)
        offsets = np.memmap(path, "<i8", "r", _HEADER.size + 4 * documents, documents)
    return np.asarray(lengths), np.asarray(offsets)
