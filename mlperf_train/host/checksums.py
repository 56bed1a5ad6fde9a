"""Compute files' MD5s, and remember each for as long as the file keeps its size and modification time."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlperf_train.errors import reading
from mlperf_train.host.cache import read_record, record_entries, write_record

new_md5 = partial(hashlib.md5, usedforsecurity=False)  # A FIPS system refuses MD5 without this flag.


def stored_md5(path: Path) -> str | None:
    return read_record(checksum_entries(path))


def checksum_entries(path: Path) -> list[Path]:
    """Take these before reading the file, so that a file that changes meanwhile is left without a checksum."""
    return record_entries("md5", [Path(os.path.normpath(path))])


def compute_md5(path: Path, advance: Callable[[int], None]) -> None:
    """Read the file and store its MD5. `advance` gets the size of each block."""
    entries = checksum_entries(path)
    write_record(entries, md5_of(path, advance))


def md5_of(path: Path, advance: Callable[[int], None] = lambda _: None) -> str:
    digest = new_md5()
    with reading(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()
