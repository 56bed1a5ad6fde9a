"""Find the tables of a data set, and assign their rows to training and evaluation."""

import os
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.pairs.data import SUFFIXES, Pairs, open_checked, open_table
from mlperf_train.benchmarks.pairs.table_base import Columns, Table
from mlperf_train.data.images.hold_out import hold_out
from mlperf_train.data.listing import complete_series, existing_datadir, listed
from mlperf_train.data.split import Split
from mlperf_train.data.split_column import splits_by_column
from mlperf_train.data.split_names import SplitName, evaluated_split, is_split_list, split_called, split_in, splits_in
from mlperf_train.errors import InputError, note, reading

_MAX_DEPTH = 2  # Levels of folders to search, as in default/train/.
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".gz", ".json")
_LISTS = (".txt", ".lst", ".mat")

Marks = dict[Table, np.ndarray]  # The `SplitName` of each row.


def split_pairs(datadir: Path | None, columns: Columns, held_out: float, advice: str) -> tuple[Split, Split]:
    """Return the training and evaluation sets. If nothing marks the latter, hold out the fraction `held_out`."""
    datadir = existing_datadir(datadir, advice)
    marks = _marked_tables(datadir, columns, advice)
    evaluated = evaluated_split(SplitName(split) for splits in marks.values() for split in np.unique(splits))
    train, evaluation = _rows(marks, SplitName.TRAIN), _rows(marks, evaluated)
    if not train:
        raise InputError(f"no row is marked for training, in {listed([table.path for table in marks])}")
    for split in sorted({*SplitName} - {SplitName.TRAIN, evaluated}):
        if unused := _rows(marks, split):
            paths = listed([shard.path for shard in unused])
            note(f"left out the {len(Split(unused)):,} row(s) of an unused split ({split.name.lower()}), in {paths}")
    if not evaluation:
        _reject_unread_lists(datadir, marks)
        return hold_out(train, partial(_at_random, held_out, train[0].path.parent))
    return Split(train), Split(evaluation)


def _reject_unread_lists(datadir: Path, marks: Marks) -> None:
    """Reject a file that lists splits, since a random hold-out would train on the images that it holds out."""
    tables = {table.path for table in marks}
    for path in _files(datadir, (*SUFFIXES, *_OTHER_TABLES, *_LISTS)):
        if is_split_list(path.name) and path not in tables:
            raise InputError(
                f"{path} seems to list splits, but such lists are not supported: "
                "add a split column with train and val to the table, or move the file away"
            )


def _rows(marks: Marks, split: SplitName | None) -> list[Pairs]:
    chosen = {table: np.flatnonzero(splits == split) for table, splits in marks.items() if split is not None}
    whole = (Pairs(table.path, len(table), table, range(len(table))) for table in chosen)
    return [shard.select(rows) for shard, rows in zip(whole, chosen.values(), strict=True) if len(rows)]


def _marked_tables(datadir: Path, columns: Columns, advice: str) -> Marks:
    inner = [datadir / name for name in ("matching", "data") if (datadir / name).is_dir()]
    folder = next((each for each in inner if any(path.suffix.lower() in SUFFIXES for path in _files(each))), datadir)
    files = _files(datadir if folder.name != "matching" else folder)  # The contest's other tasks are beside it.
    named = {path: _split_by_name(path, datadir) for path in files if path.suffix.lower() in SUFFIXES}
    has_training = SplitName.TRAIN in named.values()
    unmarked = [path for path, split in named.items() if split is None and (has_training or path.parent != folder)]
    used = {path: split for path, split in named.items() if path not in unmarked}
    if not used and unmarked:  # All tables are in subfolders.
        used, unmarked = dict.fromkeys(unmarked), []
    if not used:
        raise InputError(f"{folder} holds no table to train on. {advice}")
    evaluated = evaluated_split(used.values())
    for splits in ((None, SplitName.TRAIN), (evaluated,)):
        _check_series([path for path, split in used.items() if split in splits])
    left_out = [path for path in files if path not in named]
    marks: Marks = {}
    for path, split in used.items():
        if split in (None, SplitName.TRAIN, evaluated):
            table = open_checked(path, columns)
            trains_elsewhere = any(each in (None, SplitName.TRAIN) for each in used.values())
            marks[table] = np.array(_splits_of(table, split, evaluated, trains_elsewhere))
        elif extra := _table_of_pairs(path, columns):
            marks[extra] = np.full(len(extra), split)
        else:
            left_out.append(path)
    for path in unmarked:
        _reject_if_it_adds_pairs(path, columns, list(marks))
    if left_out := sorted(left_out + unmarked):
        note(f"left out {len(left_out):,} other file(s) that may be tables: {listed(left_out)}")
    return marks


def _files(folder: Path, suffixes: tuple[str, ...] = (*SUFFIXES, *_OTHER_TABLES), depth: int = 0) -> list[Path]:
    """Return the files that may be tables, including those in unsupported formats."""
    with reading(folder), os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "~$", "__MACOSX", "lost+found"))]
    inner = sorted(Path(entry) for entry in shown if depth < _MAX_DEPTH and entry.is_dir())
    tables = (Path(entry) for entry in shown if entry.name.lower().endswith(suffixes))
    own = sorted(path for path in tables if not path.is_dir())
    return own + [path for each in inner for path in _files(each, suffixes, depth + 1)]


def _split_by_name(path: Path, datadir: Path) -> SplitName | None:
    """Return the split that the file's or its folders' names state. Evaluation wins, and `train_val` is ignored."""
    names = (*path.parent.relative_to(datadir).parts, path.stem)
    return max((split for name in names if (split := split_in(name)) is not None and not _is_mixed(name)), default=None)


def _is_mixed(name: str) -> bool:
    return SplitName.TRAIN in splits_in(name) and len(splits_in(name)) > 1


def _check_series(paths: list[Path]) -> None:
    if other := next((path for path in paths if path.suffix.lower() != paths[0].suffix.lower()), None):
        raise InputError(f"{other.parent} holds both {paths[0].name} and {other.name}: keep the tables of one format")
    complete_series(paths)


def _splits_of(
    table: Table, named: SplitName | None, evaluated: SplitName | None, trains_elsewhere: bool
) -> list[SplitName]:
    """Return each row's split. `evaluated` is the preferred evaluation split among the tables' names.

    A held-out name overrides a split column, since the table may have been cut from a published training set.
    """
    if named and trains_elsewhere:
        return [named] * len(table)
    with reading(table.path):
        splits = splits_by_column(table.path, table.first_cells(), table.cells)
    if splits is None and evaluated is None:
        splits = _splits_by_image(table.image_paths())
    if splits is None and _is_mixed(table.path.stem) and evaluated in (None, *splits_in(table.path.stem)):
        raise InputError(f"{table.path} is named both for training and for evaluation, and has no split column")
    return splits or [named or SplitName.TRAIN] * len(table)


def _splits_by_image(names: list[str]) -> list[SplitName] | None:
    """Assign splits by the images' folders, or by their file names if more say `train` than name no split."""
    rooted = [os.path.normpath(f"/{name.lstrip('/')}") for name in names]
    common = len(os.path.commonpath(rooted))  # A folder that holds all images marks nothing.
    names = [name[common:] for name in rooted]
    folders = [name.rpartition("/")[0] for name in names]
    called = {folder: filter(None, map(split_called, folder.split("/"))) for folder in {*folders}}
    marks = {folder: max(splits, default=SplitName.TRAIN) for folder, splits in called.items()}
    if SplitName.TRAIN in marks.values() and evaluated_split(marks.values()):
        return [marks[folder] for folder in folders]
    by_name = [split_in(name) for name in names]
    counts = Counter(by_name)
    if evaluated_split(counts) and counts[SplitName.TRAIN] > counts[None]:
        return [split or SplitName.TRAIN for split in by_name]
    return None


def _table_of_pairs(path: Path, columns: Columns) -> Table | None:
    with suppress(InputError):
        return open_table(path, columns)
    return None


def _reject_if_it_adds_pairs(path: Path, columns: Columns, used: list[Table]) -> None:
    """Reject an unmarked table with new images. One with only known images may be the source of the splits."""
    if table := _table_of_pairs(path, columns):
        known = {name.rpartition("/")[2] for each in used for name in each.image_paths()} - {""}
        if not known >= {name.rpartition("/")[2] for name in table.image_paths()}:
            raise InputError(
                f"{path} holds pairs that {used[0].path} does not, and its name does not say what they are for: "
                "put train or val into its name, or move it away"
            )


def _at_random(fraction: float, folder: Path, images: list[np.ndarray]) -> np.ndarray:
    """Choose the ids of the images to hold out. The choice is the same in every run."""
    total = len(np.unique(np.concatenate(images)))
    if (count := max(2, round(fraction * total))) > total - 2:
        raise InputError(f"{folder} has {total} image(s), too few to hold out {count} and train")
    return np.flatnonzero(np.random.default_rng(0).permutation(total) < count)
