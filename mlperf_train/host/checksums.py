"""Compute files' MD5s, and remember each for as long as the file keeps its size and modification time."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlperf_train.errors import reading
from mlperf_train.host.cache import cache_root, entry_for, store_for, write_entry

new_md5 = partial(hashlib.md5, usedforsecurity=False)  # A FIPS system refuses MD5 without this flag.


def stored_md5(path: Path) -> str | None:
    for entry in checksum_entries(path):
        with suppress(OSError):
            return entry.read_text() or None
    return None


def store_md5(entries: list[Path], md5: str) -> None:
    """Take `entries` before reading the file, so that a file that changes meanwhile has no checksum."""
    for entry in entries:
        write_entry(entry, md5.encode())
        if os.access(entry, os.R_OK):
            return


def checksum_entries(path: Path) -> list[Path]:
    """Return the places for a file's MD5. One in a store moves with its folder, but the store may be read-only."""
    path = Path(os.path.normpath(path))
    in_cache, store = entry_for("md5", [path]), store_for(path.parent)
    if store == cache_root():
        return [in_cache]
    status = path.stat()
    key = os.fsencode(f"{path.relative_to(store.parent)} {status.st_size} {status.st_mtime_ns}")
    return [entry_for("md5", [], key.hex(), store), in_cache]


def compute_md5(path: Path, advance: Callable[[int], None]) -> None:
    """Read the file and store its MD5. `advance` gets the size of each block."""
    entries, digest = checksum_entries(path), new_md5()
    with reading(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            advance(len(block))
    store_md5(entries, digest.hexdigest())
