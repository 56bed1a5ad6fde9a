"""The user cache: mini data, record indexes and verification results. All of it can be rebuilt."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from mlperf_train.errors import reading


def cache_root() -> Path:
    if chosen := os.environ.get("MLPERF_TRAIN_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mlperf-train"


def entry_for(kind: str, files: Iterable[Path], salt: str = "") -> Path:
    """Where to keep something derived from `files`. The place changes when any of them does."""
    digest = hashlib.sha256(salt.encode())
    for file in files:
        with reading(file):
            status = file.stat()
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return cache_root() / kind / digest.hexdigest()


def remember(entry: Path, content: bytes) -> None:
    """Without a writable cache the work is merely done again next time."""
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft = entry.with_suffix(f".{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(entry)


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Make `folder` whole or not at all, also when several processes ask at once."""
    if folder.is_dir():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if folder.is_dir():
            return
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            draft = scratch / folder.name
            draft.mkdir()
            build(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(scratch)
