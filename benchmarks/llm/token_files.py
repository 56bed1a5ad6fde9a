"""Which files under a language model's DATADIR are for training, which for evaluation, and which are left."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from mlperf_train.data.listing import listed, visible
from mlperf_train.data.parts import Part, evaluated_part, parts_in
from mlperf_train.errors import InputError, note

T = TypeVar("T")


def files_under(folder: Path, entered: tuple[Path, ...] = ()) -> Iterator[Path]:
    """At any depth. Links are followed, unless they lead back up."""
    entered = (*entered, folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif not any(above.is_relative_to(path.resolve()) for above in entered):
            yield from files_under(path, entered)


def marks_of(paths: Sequence[Path]) -> dict[Path, set[Part]]:
    """The parts that each file's name and folders mention. More than one is a contradiction.

    The folders that all files share say nothing. A file that links give several paths is kept once for each mark.
    """
    root = Path(os.path.commonpath([path.parent for path in paths])) if paths else Path()
    named = {path: _marks([path.stem, *reversed(path.parent.relative_to(root).parts)]) for path in paths}
    first = {(os.path.realpath(path), *sorted(parts)): path for path, parts in reversed(named.items())}
    marks = {path: named[path] for path in sorted(first.values())}
    if not any(part.evaluates for parts in marks.values() for part in parts):
        marks |= {path: {Part.VALIDATION} for path in marks if not marks[path] and "val" in path.stem.lower()}
    if {Part.TRAIN} not in marks.values():
        marks |= {path: {Part.TRAIN} for path in marks if not marks[path]}
    return marks


def only_part(path: Path, marks: set[Part]) -> Part:
    if len(marks) > 1:
        raise InputError(
            f"{path} is named both for training and for evaluation. Name it for one of them, or move it out of DATADIR."
        )
    return min(marks, default=Part.UNUSED)


def divide(marked: Sequence[tuple[T, Part]]) -> tuple[list[T], list[T]]:
    """What is trained on, and what is evaluated. The rest is named."""
    evaluated = evaluated_part(part for _, part in marked)
    train, evaluation = ([each for each, part in marked if part == wanted] for wanted in (Part.TRAIN, evaluated))
    unmarked = [each for each, part in marked if part == Part.UNUSED]
    spare = [each for each, part in marked if part.evaluates and part != evaluated]
    name_unused({"as marked neither `train` nor `validation`": unmarked, "as another part is evaluated": spare})
    return train, evaluation


def name_unused(reasons: Mapping[str, Collection[object]]) -> None:
    for reason, files in reasons.items():
        if files:
            note(f"not used, {reason}: {listed(list(files))}")


def _marks(names: list[str]) -> set[Part]:
    """`names` begin with the innermost. Being held out wins, since each part of a hub's data set may be `train-*`."""
    marks = [parts for parts in map(_parts, names) if parts]
    held_out = next((parts for parts in marks if Part.TRAIN not in parts and min(parts).evaluates), None)
    return held_out or next(iter(marks), set())


def _parts(name: str) -> set[Part]:
    """`pretrain` is for training, and `pretrain_eval` is not."""
    parts = parts_in(name) - {Part.UNUSED}
    if not parts and "train" in name.lower():
        after = name.lower().rpartition("train")[2].removeprefix("ing")
        parts = {Part.TRAIN} | parts_in(after) - {Part.UNUSED}
    return parts if Part.TRAIN in parts else set(sorted(parts or parts_in(name))[:1])
