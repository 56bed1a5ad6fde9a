"""Turn files that training cannot read, such as raw text, into files that it can. Only `prepare` does this."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from mlperf_train.data.pool import map_files
from mlperf_train.errors import InputError, note
from mlperf_train.host.cache import cache_root, derived_folder
from mlperf_train.host.writing import draft_in, writing

_COST = 32  # Building a byte takes many times as long as reading one, so less data repays a pool of processes.


@dataclass(frozen=True)
class Part:
    """A file or folder that is built on its own, in any process. It has its final name only when it is whole."""

    name: str
    build: Callable[[Path], None]  # It is pickled, and writes the file or folder at the path that it gets.
    size: int  # An estimate of the bytes that it writes.


@dataclass(frozen=True)
class Conversion:
    description: str  # This completes "`mlperf-train prepare` will ...".
    folder: Path  # With all parts, this takes the place of DATADIR. It may need a further conversion.
    parts: Sequence[Part]

    def missing(self) -> list[Part]:
        return [part for part in self.parts if not (self.folder / part.name).exists()]


def conversion_folder(kind: str, datadir: Path, sources: Sequence[Path], recipe: str) -> Path:
    """Return a folder whose name changes with any source file and with `recipe`, the options and format version."""
    return derived_folder(kind, sources, recipe, datadir)


def convert(conversion: Conversion, share: tuple[int, int] = (0, 1)) -> bool:
    """Build the missing parts on all cores, and return whether the conversion is now complete.

    Task I of N, counted from 0, passes the share (I, N) and builds every Nth part. A sole part is in every share.
    """
    folder, (task, tasks) = conversion.folder, share
    names = {part.name for part in (conversion.parts[task::tasks] if len(conversion.parts) > 1 else conversion.parts)}
    own = [part for part in conversion.missing() if part.name in names]
    if not own:
        return not conversion.missing()
    idle = [part for part in own if _is_idle(folder / part.name)]
    if idle:
        needed = sum(part.size for part in conversion.missing())
        require_space(folder, needed, f"to {conversion.description}")
        note(f"going to {conversion.description}: {len(idle):,} of {len(conversion.parts):,} part(s) in {folder}")
        map_files(partial(_build_unless_taken, folder), idle, _COST * sum(part.size for part in idle), "converting")
    for part in own:
        if not (folder / part.name).exists():
            note(f"waiting for another process, which is building {folder / part.name}")
            _build(folder, part, wait=True)
    return not conversion.missing()


def require_space(folder: Path, needed: float, purpose: str, advice: str = "") -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        sizes = f"it takes about {needed / 1e9:,.3g} GB {purpose}, and {folder} has {free / 1e9:,.3g} GB free."
        raise InputError(" ".join(filter(None, (sizes, folder_advice(folder), advice))))


def folder_advice(folder: Path) -> str:
    """Say how to move a folder of derived files. One beside a download stays there."""
    return "MLPERF_TRAIN_CACHE chooses another folder." * folder.is_relative_to(cache_root())


def _is_idle(path: Path) -> bool:
    """Return whether no process is building the part. If none is, this frees the space of its abandoned drafts."""
    with suppress(Timeout), _claimed(path, wait=False):
        return not path.exists()
    return False


def _build_unless_taken(folder: Path, part: Part) -> None:
    """Skip a part that another job is building, so that two jobs divide the work."""
    with suppress(Timeout):
        _build(folder, part, wait=False)


def _build(folder: Path, part: Part, wait: bool) -> None:
    with _claimed(path := folder / part.name, wait) as drafts:
        if path.exists():
            return
        drafts.mkdir()
        with draft_in(drafts) as draft:
            part.build(draft)
            for file in filter(Path.is_file, (draft, *draft.rglob("*"))):
                with file.open("rb") as written:
                    os.fsync(written.fileno())  # Otherwise a power loss could leave a final name without its content.
            draft.replace(path)


@contextmanager
def _claimed(path: Path, wait: bool) -> Iterator[Path]:
    """Lock the part, and yield an unused path for its drafts. Raise Timeout if it is taken and `wait` is false."""
    lock, drafts = FileLock(path.with_name(f".{path.name}.lock")), path.with_name(f".{path.name}.drafts")
    with writing(path, folder_advice(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):  # It is an OSError, which `writing` would report as a failure.
            lock.acquire(blocking=wait)
    if not lock.is_locked:
        raise Timeout(lock.lock_file)
    try:
        shutil.rmtree(drafts, ignore_errors=True)  # A killed process leaves its draft, but not its lock.
        with writing(path, folder_advice(path)):
            yield drafts
    finally:
        shutil.rmtree(drafts, ignore_errors=True)
        lock.release()
