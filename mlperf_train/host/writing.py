"""Write a file or a folder whole or not at all. What is written follows the umask."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mlperf_train.errors import InputError


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Name the output when the system refuses it, as with a full disk."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {what}: {error.strerror or error}" + (advice and f". {advice}")) from error


def write_file(path: Path, content: bytes) -> None:
    """Replaces a file of that name, and makes missing parent folders."""
    with drafted(path) as draft:
        draft.write_bytes(content)


@contextmanager
def drafted(path: Path, advice: str = "") -> Iterator[Path]:
    """An unused path for a file or folder, which becomes `path` if the block ends well.

    A file replaces a file. A folder replaces only an empty folder.
    """
    target = Path(os.path.realpath(path))
    with writing(path, advice), draft_in(next(parent for parent in target.parents if parent.exists())) as draft:
        yield draft
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """An empty folder, whose content appears in `path` if the block ends well. `path` must be missing or empty."""
    with writing(path):
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise _occupied(path)
        with _drafted_inside(path) if path.is_dir() else drafted(path) as draft:
            draft.mkdir()
            yield draft


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A hidden, unused path on the file system of `folder`. Whatever is left there is removed.

    The temporary folder is private whatever the umask, so the draft lies inside it and is not that folder itself.
    """
    with tempfile.TemporaryDirectory(prefix=".mlperf-draft-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch, "draft")


def move_content(source: Path, folder: Path) -> None:
    """If one entry cannot move, the others move back."""
    with ExitStack() as undo:
        for part in sorted(source.iterdir()):
            undo.callback(part.rename(folder / part.name).rename, part)
        undo.pop_all()


@contextmanager
def _drafted_inside(folder: Path) -> Iterator[Path]:
    """The user's own folder stays: it has its permissions, and may be a mount or a shell's working directory."""
    with draft_in(folder) as draft:
        yield draft
        if len(list(folder.iterdir())) > 1:
            raise _occupied(folder)
        move_content(draft, folder)


def _occupied(path: Path) -> InputError:
    return InputError(f"{path} exists and is not an empty folder; nothing is ever overwritten")
