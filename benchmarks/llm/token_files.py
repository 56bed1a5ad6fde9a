"""Sort the files under a language model's DATADIR into training, evaluation and unused files."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from mlperf_train.data.listing import listed
from mlperf_train.data.split_names import SplitName, evaluated_split, splits_in
from mlperf_train.errors import InputError, note

T = TypeVar("T")


def marks_of(paths: Sequence[Path], loosely: bool = True) -> dict[Path, set[SplitName]]:
    """Return the splits that each file's name and folders mention. More than one is a contradiction.

    Folders that all files share are ignored. A file with several paths through links is kept once for each marking.
    With `loosely`, a part of a word counts too. That suits token files, but not a text such as `medieval.txt`.
    """
    root = Path(os.path.commonpath([path.parent for path in paths])) if paths else Path()
    named = {path: _marks([path.stem, *reversed(path.parent.relative_to(root).parts)], loosely) for path in paths}
    first = {(os.path.realpath(path), *sorted(splits)): path for path, splits in reversed(named.items())}
    marks = {path: named[path] for path in sorted(first.values())}
    if loosely and not any(split.is_held_out for splits in marks.values() for split in splits):
        marks |= {path: {SplitName.VALIDATION} for path in marks if not marks[path] and "val" in path.stem.lower()}
    if {SplitName.TRAIN} not in marks.values():
        marks |= {path: {SplitName.TRAIN} for path in marks if not marks[path]}
    return marks


def only_split(path: Path, marks: set[SplitName]) -> SplitName:
    if len(marks) > 1:
        raise InputError(
            f"{path} is named both for training and for evaluation. Name it for one of them, or move it out of DATADIR."
        )
    return min(marks, default=SplitName.UNUSED)


def divide(marked: Sequence[tuple[T, SplitName]]) -> tuple[list[T], list[T]]:
    """Return the items for training and for evaluation, and report the others as unused."""
    evaluated = evaluated_split(split for _, split in marked)
    train, evaluation = ([each for each, split in marked if split == wanted] for wanted in (SplitName.TRAIN, evaluated))
    unmarked = [each for each, split in marked if split == SplitName.UNUSED]
    spare = [each for each, split in marked if split.is_held_out and split != evaluated]
    report_unused({"not marked `train` or `validation`": unmarked, "another split is evaluated": spare})
    return train, evaluation


def report_unused(reasons: Mapping[str, Collection[object]]) -> None:
    for reason, files in reasons.items():
        if files:
            note(f"not used ({reason}): {listed(list(files))}")


def _marks(names: list[str], loosely: bool) -> set[SplitName]:
    """Return the marks of the first name that has any. Held-out ones win, as a hub may name all files `train-*`."""
    marks = [splits for name in names if (splits := _splits(name, loosely))]
    held_out = next((splits for splits in marks if SplitName.TRAIN not in splits and min(splits).is_held_out), None)
    return held_out or next(iter(marks), set())


def _splits(name: str, loosely: bool) -> set[SplitName]:
    """Return the splits that one name mentions. `pretrain` means training, but `pretrain_eval` does not."""
    splits = splits_in(name) - {SplitName.UNUSED}
    if not splits and ("train" if loosely else "pretrain") in name.lower():
        after = name.lower().rpartition("train")[2].removeprefix("ing")
        splits = {SplitName.TRAIN} | splits_in(after) - {SplitName.UNUSED}
    return splits if SplitName.TRAIN in splits else set(sorted(splits or splits_in(name))[:1])
