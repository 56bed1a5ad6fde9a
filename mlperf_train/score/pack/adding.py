"""Add to a tree that exists, so that a failure leaves it as it was."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.host.writing import draft_in, new_folder, writing


def is_tree(path: Path) -> bool:
    return os.path.isdir(path / "systems") and os.path.isdir(path / "results")  # noqa: PTH112 (it never raises)


def tree_draft(tree: Path) -> AbstractContextManager[Path]:
    """Yield an empty folder, whose content joins `tree` if the block succeeds. Only system files are replaced."""
    return _addition(tree) if is_tree(tree) else new_folder(tree)


@contextmanager
def _addition(tree: Path) -> Iterator[Path]:
    with writing(tree), _locked(tree), draft_in(tree) as draft:
        for stale in set(tree.glob(".mlperf-draft-*")) - {tree / draft.parent.name}:  # A killed command left it.
            shutil.rmtree(stale, ignore_errors=True)
        draft.mkdir()
        yield draft
        # A set's logs move in last and in one step, so even a kill leaves no set without its code or system file.
        moves = sorted(_moves(draft, tree, Path()), key=lambda place: place.parts[0] == "results")
        with ExitStack() as undo:
            for number, place in enumerate(moves):
                source, target = draft / place, Path(os.path.realpath(tree / place))
                if target.exists():
                    shutil.copymode(target, source)
                    undo.callback(Path(shutil.copy2(target, draft.with_name(f"{number}"))).replace, target)
                    source.replace(target)
                else:
                    undo.callback(source.rename(target).rename, source)
            undo.pop_all()


def _moves(draft: Path, tree: Path, folder: Path) -> Iterator[Path]:
    """Yield the paths to move: each outermost one that the tree lacks, and the system files that gained a field."""
    for source in sorted((draft / folder).iterdir()):
        place = folder / source.name
        if not os.path.lexists(tree / place):
            yield place
        elif source.is_dir():
            yield from _moves(draft, tree, place)
        elif source.read_bytes() != (tree / place).read_bytes():
            if folder != Path("systems"):
                raise InputError(f"{tree / place} exists, and is never overwritten; to replace it, remove its folder")
            yield place


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make another `pack` wait. The lock ends with this process, and leaves no file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
