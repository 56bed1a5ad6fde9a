"""The user cache: mini data, record indexes and verification results. All of it can be rebuilt."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout

from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.writing import drafted, write_file, writing

STORE = ".mlperf-train"
_ADVICE = "MLPERF_TRAIN_CACHE chooses another folder."


def cache_root() -> Path:
    if chosen := os.environ.get("MLPERF_TRAIN_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mlperf-train"


def store_for(folder: Path) -> Path:
    """Return where to keep what is derived from the data or weights in `folder`.

    That is beside them if a download has made a store there or in a folder above, and otherwise the user cache.
    """
    return next((above / STORE for above in (folder, *folder.parents) if (above / STORE).is_dir()), cache_root())


def entry_for(kind: str, files: Iterable[Path], salt: str = "", root: Path | None = None) -> Path:
    """Return the cache path for something derived from `files`. It changes with any file's path, size or mtime.

    In a store, paths count from the folder that holds it, so that a download can move with all that was derived.
    """
    return _entries(kind, files, salt, [root or cache_root()])[0]


def _entries(kind: str, files: Iterable[Path], salt: str, roots: Iterable[Path]) -> list[Path]:
    """Return the entry under each different root, from one pass over the files."""
    digests = {root: hashlib.sha256(salt.encode()) for root in roots}
    tops = [f"{root.parent}{os.sep}" if root.name == STORE else "" for root in digests]
    for file in files:
        with reading(file):
            status = file.stat()
        for top, digest in zip(tops, digests.values(), strict=True):
            digest.update(os.fsencode(f"{str(file).removeprefix(top)}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return [root / kind / digest.hexdigest() for root, digest in digests.items()]


def derived_folder(kind: str, files: Sequence[Path], salt: str, beside: Path) -> Path:
    """Return the folder for data that is built from `files`. A read-only store serves only if it has that already."""
    entry = entry_for(kind, files, salt, store := store_for(beside))
    return entry if entry.exists() or os.access(store, os.W_OK) else entry_for(kind, files, salt)


def write_entry(entry: Path, content: bytes) -> None:
    """Write a cache entry. A failure is ignored, since the work can be redone next time."""
    with suppress(InputError):
        write_file(entry, content)


def record_entries(kind: str, files: Iterable[Path], salt: str = "") -> list[Path]:
    """Return the places for a short result about `files`: their store, which may be read-only, and the user cache."""
    first = next(others := iter(files))
    return _entries(kind, chain([first], others), salt, [store_for(first.parent), cache_root()])


def read_record(entries: Iterable[Path]) -> str | None:
    for entry in entries:
        with suppress(OSError):
            return entry.read_text() or None
    return None


def write_record(entries: Iterable[Path], text: str) -> None:
    for entry in entries:
        write_entry(entry, text.encode())
        if os.access(entry, os.R_OK):
            return


@contextmanager
def locked(path: Path, work: str) -> Iterator[None]:
    """Hold the lock file `path`. If another process has it, say which `work` that is doing, and wait."""
    lock = FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        note(f"waiting for another process, which is {work}")
        held = lock.acquire()
    with held:
        yield


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Build `folder` atomically unless it exists. A lock makes this safe for concurrent processes."""
    with writing(folder, _ADVICE):
        if folder.is_dir():
            return
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                with drafted(folder, _ADVICE) as draft:
                    draft.mkdir()
                    build(draft)
