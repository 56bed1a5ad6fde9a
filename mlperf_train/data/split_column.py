"""A table's column that says which part each row belongs to, under any name."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlperf_train.data.parts import Part, evaluated_part, part_called, part_in, parts_in, words
from mlperf_train.errors import InputError

_SURE_WORDS = {"split", "splits", "partition"}  # A column with one in its name is never overlooked.
_SET_WORDS = {"set", "subset"}  # Nor is one of just that name, if it may mean the parts.
_USUAL_WORDS = {*_SET_WORDS, "dataset", "part", "fold", "phase", "stage", "mode", "usage", "use", "group", "type"}
_USUAL_WORDS |= {"role", "purpose"}
_FLAG_WORDS = {"is", "in", "for", "use", "used", "flag", "row", "sample"}
_TRUE, _FALSE = {"1", "1.0", "true", "t", "yes", "y", "x"}, {"0", "0.0", "false", "f", "no", "n", ""}


def parts_by_column(
    path: Path, first_row: Mapping[str, Any], cells: Callable[[str], Iterable[Any]]
) -> list[Part] | None:
    """Each row's part, if the table says so, by names such as `train` or by flags such as `is_test`.

    `first_row` has the first cell of each column that may say it, and `cells` gives a whole column.
    """
    named: dict[str, list[Part]] = {}
    flags: dict[Part, list[bool]] = {}
    for name, first in first_row.items():
        subject = " ".join(word for word in words(name) if word not in _FLAG_WORDS)
        flagged = part_called(subject)
        if flagged is None and part_called(str(first)) is None and not {*words(name)} & (_SURE_WORDS | _USUAL_WORDS):
            continue
        column = ["" if cell is None else str(cell).strip() for cell in cells(name)]
        if flagged is not None and len(parts_in(subject)) == 1 and {*map(str.lower, column)} <= _TRUE | _FALSE:
            flags |= {flagged: flag} if (flag := _flags(path, name, column)) else {}
        elif parts := _named_parts(path, name, column):
            named[name] = parts
    if plain := [name for name in named if name.strip().lower() == "split"]:
        return named[plain[0]]
    answers = named | ({"the flags": _flagged_parts(flags)} if flags else {})
    if len(set(map(tuple, answers.values()))) > 1:
        raise InputError(f"{path}: {' and '.join(answers)} divide the rows differently: name the right column split")
    return next(iter(answers.values()), None)


def _named_parts(path: Path, name: str, cells: list[str]) -> list[Part] | None:
    counts, name_words = Counter(cells), {*words(name)}
    known = {cell: part for cell in counts if (part := part_called(cell)) is not None}
    evaluates = any(part.evaluates for part in known.values())
    if name_words & _SURE_WORDS or len(parts_in(name)) > 1:
        is_split = any(counts)
    elif name_words & _USUAL_WORDS:
        is_split = bool(known) and len(known) >= len(counts) / 2 and (evaluates or name_words <= _SET_WORDS)
        is_split |= name_words <= _SET_WORDS and len(counts) > 1 and {*counts} <= {"0", "1", "2", "3"}
    else:  # A column of labels may hold a train, and one of checks may say valid.
        is_split = evaluates and Part.TRAIN in known.values() and sum(counts[cell] for cell in known) > len(cells) / 2
    if Part.TRAIN in known.values() and None not in (mentioned := {*map(part_in, counts)}):  # Such as `val_unseen`.
        is_split |= evaluated_part(mentioned) is not None
    if not is_split:
        return None
    for row, cell in enumerate(cells, 1):
        if cell not in known:
            raise InputError(
                f"{path}, row {row} has {cell!r:.40} in column {name}, which marks the parts of the split: "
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
            "name it is_val for the first, or remove it"
        )
    return flags


def _flagged_parts(flags: Mapping[Part, Sequence[bool]]) -> list[Part]:
    """A row that is flagged for two parts is not trained on."""
    otherwise = Part.TEST if Part.TRAIN in flags else Part.TRAIN
    rows = zip(*flags.values(), strict=True)
    return [max((part for part, flag in zip(flags, row, strict=True) if flag), default=otherwise) for row in rows]
