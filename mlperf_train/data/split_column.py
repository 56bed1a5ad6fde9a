"""Find the column, under any name, that assigns a table's rows to splits."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlperf_train.data.split_names import SplitName, evaluated_split, split_called, split_in, splits_in, words
from mlperf_train.errors import InputError

_SPLIT_WORDS = {"split", "splits", "partition"}  # A column with one of these in its name always assigns splits.
_SET_WORDS = {"set", "subset"}  # A column with just this name does too, if its values may be splits.
_USUAL_WORDS = {*_SET_WORDS, "dataset", "part", "fold", "phase", "stage", "mode", "usage", "use", "group", "type"}
_USUAL_WORDS |= {"role", "purpose"}
_FLAG_WORDS = {"is", "in", "for", "use", "used", "flag", "row", "sample"}
_TRUE, _FALSE = {"1", "1.0", "true", "t", "yes", "y", "x"}, {"0", "0.0", "false", "f", "no", "n", ""}


def splits_by_column(
    path: Path, first_row: Mapping[str, Any], cells: Callable[[str], Iterable[Any]]
) -> list[SplitName] | None:
    """Return each row's split if the table states it, by values such as `train` or by flags such as `is_test`.

    `first_row` holds the first cell of each candidate column, and `cells` returns a whole column.
    """
    named: dict[str, list[SplitName]] = {}
    flags: dict[SplitName, list[bool]] = {}
    for name, first in first_row.items():
        subject = " ".join(word for word in words(name) if word not in _FLAG_WORDS)
        flagged = split_called(subject)
        if flagged is None and split_called(str(first)) is None and not {*words(name)} & (_SPLIT_WORDS | _USUAL_WORDS):
            continue
        column = ["" if cell is None else str(cell).strip() for cell in cells(name)]
        if flagged is not None and len(splits_in(subject)) == 1 and {*map(str.lower, column)} <= _TRUE | _FALSE:
            flags |= {flagged: flag} if (flag := _flags(path, name, column)) else {}
        elif splits := _named_splits(path, name, column):
            named[name] = splits
    if exact := [name for name in named if name.strip().lower() == "split"]:
        return named[exact[0]]
    answers = named | ({"the flags": _flagged_splits(flags)} if flags else {})
    if len(set(map(tuple, answers.values()))) > 1:
        raise InputError(f"{path}: {' and '.join(answers)} disagree on the splits: name the right column `split`")
    return next(iter(answers.values()), None)


def _named_splits(path: Path, name: str, cells: list[str]) -> list[SplitName] | None:
    counts, name_words = Counter(cells), {*words(name)}
    known = {cell: split for cell in counts if (split := split_called(cell)) is not None}
    trains, evaluates = SplitName.TRAIN in known.values(), any(split.is_held_out for split in known.values())
    if name_words & _SPLIT_WORDS or len(splits_in(name)) > 1:
        is_split = any(counts)
    elif name_words & _USUAL_WORDS:
        is_split = bool(known) and len(known) >= len(counts) / 2 and (evaluates or name_words <= _SET_WORDS)
        is_split |= name_words <= _SET_WORDS and len(counts) > 1 and {*counts} <= {"0", "1", "2", "3"}
    else:  # The words alone prove little: `train` may be a class label, and `valid` a status.
        is_split = evaluates and trains and sum(counts[cell] for cell in known) > len(cells) / 2
    if trains and None not in (mentioned := {*map(split_in, counts)}):  # Values such as `val_unseen` mention a split.
        is_split |= evaluated_split(mentioned) is not None
    if not is_split:
        return None
    for row, cell in enumerate(cells, 1):
        if cell not in known:
            raise InputError(
                f"{path}, row {row} has {cell!r:.40} in column {name}, which assigns the splits: "
                "write train, val or test there, or rename the column if it means something else"
            )
    return [known[cell] for cell in cells]


def _flags(path: Path, name: str, cells: list[str]) -> list[bool] | None:
    flags = [cell.lower() in _TRUE for cell in cells]
    if len(set(flags)) < 2:
        return None
    if "valid" in words(name) and sum(flags) > len(flags) / 2:
        raise InputError(
            f"{path}: column {name} may mark the validation rows, or the usable ones: "
            "rename it to is_val if it marks the validation rows, or else remove it"
        )
    return flags


def _flagged_splits(flags: Mapping[SplitName, Sequence[bool]]) -> list[SplitName]:
    """Return each row's split. A row that is flagged for two splits is not trained on."""
    otherwise = SplitName.TEST if SplitName.TRAIN in flags else SplitName.TRAIN
    rows = zip(*flags.values(), strict=True)
    return [max((split for split, flag in zip(flags, row, strict=True) if flag), default=otherwise) for row in rows]
