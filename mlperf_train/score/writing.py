"""Write a file or a tree whole or not at all, and over nothing that is the user's own."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mlperf_train.errors import InputError

_HEAD_BYTES = 500
_HIDDEN = ".mlperf-score-"


def check_replaceable(path: Path, signature: str) -> None:
    """A file that has `signature` near its start is an earlier output of the same command."""
    if os.path.lexists(path):
        with _writing(path):
            if not path.is_file():
                raise InputError(f"{path} exists, and is not a file")
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
        if head and signature.encode() not in head:
            raise InputError(f"{path} exists, and this command did not write it; choose another name")


def replace_file(path: Path, text: str) -> None:
    with _draft(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def new_tree(path: Path) -> Iterator[Path]:
    with _writing(path):
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise _occupied(path)
    with _draft_inside(path) if path.is_dir() else _draft(path) as draft:
        draft.mkdir()
        yield draft


def _occupied(path: Path) -> InputError:
    return InputError(f"{path} exists and is not an empty folder; nothing is ever overwritten")


@contextmanager
def _draft_inside(folder: Path) -> Iterator[Path]:
    """The user's own folder stays: it has its permissions, and may be a mount or a shell's working directory."""
    with _writing(folder), tempfile.TemporaryDirectory(prefix=_HIDDEN, dir=folder) as scratch, ExitStack() as undo:
        yield Path(scratch, "draft")
        if len(list(folder.iterdir())) > 1:
            raise _occupied(folder)
        for part in list(Path(scratch, "draft").iterdir()):
            undo.callback(part.rename(folder / part.name).rename, part)
        undo.pop_all()


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """Hidden, and on the same file system. Renaming it fails if a folder there has gained a file meanwhile."""
    target = path.resolve()
    with _writing(path):
        near = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=_HIDDEN, dir=near) as scratch:
            yield Path(scratch, "draft")
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, "draft").replace(target)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
