"""Write files and folders atomically. Their permissions follow the umask."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mlperf_train.errors import InputError


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Turn an OSError, such as a full disk, into an InputError that names the output."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {what}: {error.strerror or error}" + (advice and f". {advice}")) from error


def write_file(path: Path, content: bytes) -> None:
    """Write or replace a file atomically, and create missing parent folders."""
    with drafted(path) as draft:
        draft.write_bytes(content)


@contextmanager
def drafted(path: Path, advice: str = "") -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and rename it to `path` if the block succeeds.

    A file replaces a file. A folder replaces only an empty folder.
    """
    target = Path(os.path.realpath(path))
    with writing(path, advice), draft_in(next(parent for parent in target.parents if parent.exists())) as draft:
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, whose content moves to `path` if the block succeeds. `path` must be missing or empty."""
    with writing(path):
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise _occupied(path)
        with _drafted_inside(path) if path.is_dir() else drafted(path) as draft:
            draft.mkdir()
            yield draft


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a hidden, unused path on the file system of `folder`, and remove whatever is left there afterwards.

    A temporary folder is private regardless of the umask, so the draft is a child of it.
    """
    with tempfile.TemporaryDirectory(prefix=".mlperf-draft-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch, "draft")


def move_content(source: Path, folder: Path) -> None:
    """Move the entries of `source` into `folder`. If one move fails, undo the others."""
    with ExitStack() as undo:
        for part in sorted(source.iterdir()):
            undo.callback(part.rename(folder / part.name).rename, part)
        undo.pop_all()


@contextmanager
def _drafted_inside(folder: Path) -> Iterator[Path]:
    """Fill an existing folder without replacing it: it has its own permissions, and may be a mount or someone's cwd."""
    with draft_in(folder) as draft:
        yield draft
        if len(list(folder.iterdir())) > 1:
            raise _occupied(folder)
        move_content(draft, folder)


def _occupied(path: Path) -> InputError:
    return InputError(f"{path} exists and is not an empty folder; nothing is ever overwritten")
