"""Read a log as chunks of UTF-8, however it was compressed and encoded."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain
from typing import Any

from mlperf_train.host.text import encoding_of

_CHUNK_BYTES = 1 << 17
_DECOMPRESSORS: dict[bytes, Callable[[BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
}
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2")


class BrokenStreamError(Exception):
    """The compressed data is cut off or corrupt."""


def text_chunks(file: BufferedReader) -> Generator[bytes, None, None]:
    chunks = _decompressed(file)
    first = next(chunks, b"")
    chunks = chain([first], chunks)
    if encoding_of(first) == "utf-16":
        yield from (text.encode() for text in codecs.iterdecode(chunks, "utf-16", errors="replace"))
    else:
        yield from chunks


def _decompressed(file: BufferedReader) -> Iterator[bytes]:
    head = file.peek(8)
    decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
    if decompress is None:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
        return
    try:
        with decompress(file) as stream:
            yield from iter(partial(stream.read1, _CHUNK_BYTES), b"")  # read1 returns the data before a corruption.
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise BrokenStreamError from error
