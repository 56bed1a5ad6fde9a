"""Find the tables of a data set, and tell their rows for training from those for evaluation."""

import os
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.bridgetower.data import Pairs, open_checked
from mlperf_train.benchmarks.bridgetower.retrieval import require_wrong_answers
from mlperf_train.benchmarks.bridgetower.table_base import Columns, Table
from mlperf_train.benchmarks.bridgetower.tables import SUFFIXES, open_table
from mlperf_train.benchmarks.bridgetower.text_table import TextTable
from mlperf_train.data.images.hold_out import hold_out
from mlperf_train.data.listing import existing_datadir, listed, whole_series
from mlperf_train.data.parts import Part, evaluated_part, is_a_list_of_parts, part_called, part_in, parts_in
from mlperf_train.data.split import Split
from mlperf_train.data.split_column import parts_by_column
from mlperf_train.errors import InputError, note, reading

ADVICE = (
    "The published runs use the Hugging Face dataset jmhessel/newyorker_caption_contest. DATADIR must hold its "
    "matching/ folder, or other tables of images and texts (.parquet, .csv, .tsv or .jsonl)."
)

_DEEPEST = 2  # Folders below the data set's own, as in default/train/.
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".gz", ".json")
_LISTS = (".txt", ".lst", ".mat")

Marks = dict[Table, np.ndarray]  # The `Part` of each row.


def find_pairs(datadir: Path | None, columns: Columns, held_out: float) -> tuple[Split, Split]:
    """The training set and the evaluation set. If nothing marks the second, it is the share `held_out`."""
    datadir = existing_datadir(datadir, ADVICE)
    marks = _marked_tables(datadir, columns)
    evaluated = evaluated_part(Part(part) for parts in marks.values() for part in np.unique(parts))
    train, evaluation = _rows(marks, Part.TRAIN), _rows(marks, evaluated)
    if not train:
        raise InputError(f"no row is marked for training, in {listed([table.path for table in marks])}")
    for part in sorted({*Part} - {Part.TRAIN, evaluated}):
        if unused := _rows(marks, part):
            paths = listed([shard.path for shard in unused])
            note(f"left out the {len(Split(unused)):,} row(s) of a third part ({part.name.lower()}), in {paths}")
    if not evaluation:
        _refuse_unread_lists(datadir, marks)
        return hold_out(train, partial(_at_random, held_out, train[0].path.parent))
    if len(Split(evaluation)) < 2:
        raise InputError(f"{evaluation[0].origin(0)} is the only pair to evaluate on, and retrieval needs at least two")
    if all(isinstance(shard.table, TextTable) for shard in evaluation):  # Others must wait for verification.
        require_wrong_answers({pair for shard in evaluation for pair in _as_written(shard)})
    return Split(train), Split(evaluation)


def _refuse_unread_lists(datadir: Path, marks: Marks) -> None:
    """A set that we drew would leave the images that such a list holds out in training."""
    tables = {table.path for table in marks}
    for path in _files(datadir, (*SUFFIXES, *_OTHER_TABLES, *_LISTS)):
        if is_a_list_of_parts(path.name) and path not in tables:
            raise InputError(
                f"{path} seems to divide the pairs, and is not read: "
                "give the table a split column with train and val, or move the file away"
            )


def _as_written(shard: Pairs) -> list[tuple[str, Path]]:
    texts, images = shard.table.cells(shard.table.columns.text), shard.table.image_paths()
    return [(texts[row].strip(), shard.path.parent / images[row]) for row in shard.rows]


def _rows(marks: Marks, part: Part | None) -> list[Pairs]:
    chosen = {table: np.flatnonzero(parts == part) for table, parts in marks.items() if part is not None}
    whole = (Pairs(table.path, len(table), table, range(len(table))) for table in chosen)
    return [shard.select(rows) for shard, rows in zip(whole, chosen.values(), strict=True) if len(rows)]


def _marked_tables(datadir: Path, columns: Columns) -> Marks:
    inner = [datadir / name for name in ("matching", "data") if (datadir / name).is_dir()]
    folder = next((each for each in inner if any(path.suffix.lower() in SUFFIXES for path in _files(each))), datadir)
    files = _files(datadir if folder.name != "matching" else folder)  # The contest's other tasks lie beside it.
    named = {path: _part_by_name(path, datadir) for path in files if path.suffix.lower() in SUFFIXES}
    has_training = Part.TRAIN in named.values()
    spare = [path for path, part in named.items() if part is None and (has_training or path.parent != folder)]
    used = {path: part for path, part in named.items() if path not in spare}
    if not used and spare:  # They all lie in folders.
        used, spare = dict.fromkeys(spare), []
    if not used:
        raise InputError(f"{folder} holds no table to train on. {ADVICE}")
    evaluated = evaluated_part(used.values())
    for parts in ((None, Part.TRAIN), (evaluated,)):
        _check_series([path for path, part in used.items() if part in parts])
    left_out = [path for path in files if path not in named]
    marks: Marks = {}
    for path, part in used.items():
        if part in (None, Part.TRAIN, evaluated):
            table = open_checked(path, columns)
            trains_elsewhere = any(each in (None, Part.TRAIN) for each in used.values())
            marks[table] = np.array(_parts_of(table, part, evaluated, trains_elsewhere))
        elif third := _table_of_pairs(path, columns):
            marks[third] = np.full(len(third), part)
        else:
            left_out.append(path)
    for path in spare:
        _refuse_if_it_adds_pairs(path, columns, list(marks))
    if left_out := sorted(left_out + spare):
        note(f"left out {len(left_out):,} other file(s) that may be tables: {listed(left_out)}")
    return marks


def _files(folder: Path, suffixes: tuple[str, ...] = (*SUFFIXES, *_OTHER_TABLES), depth: int = 0) -> list[Path]:
    """The tables, also those of formats that are not read."""
    with reading(folder), os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "~$", "__MACOSX", "lost+found"))]
    inner = sorted(Path(entry) for entry in shown if depth < _DEEPEST and entry.is_dir())
    tables = (Path(entry) for entry in shown if entry.name.lower().endswith(suffixes))
    own = sorted(path for path in tables if not path.is_dir())
    return own + [path for each in inner for path in _files(each, suffixes, depth + 1)]


def _part_by_name(path: Path, datadir: Path) -> Part | None:
    """By its own name and its folders'. Evaluation prevails, and a name such as `train_val` says nothing."""
    names = (*path.parent.relative_to(datadir).parts, path.stem)
    return max((part for name in names if (part := part_in(name)) is not None and not _is_mixed(name)), default=None)


def _is_mixed(name: str) -> bool:
    return Part.TRAIN in parts_in(name) and len(parts_in(name)) > 1


def _check_series(paths: list[Path]) -> None:
    if twin := next((path for path in paths if path.suffix.lower() != paths[0].suffix.lower()), None):
        raise InputError(f"{twin.parent} holds both {paths[0].name} and {twin.name}: keep the tables of one format")
    whole_series(paths)


def _parts_of(table: Table, named: Part | None, evaluated: Part | None, trains_elsewhere: bool) -> list[Part]:
    """`evaluated` is the best part that any table is named for. Such a table may be cut from one with a column."""
    if named and trains_elsewhere:
        return [named] * len(table)
    with reading(table.path):
        parts = parts_by_column(table.path, table.first_cells(), table.cells)
    if parts is None and evaluated is None:
        parts = _parts_by_image(table.image_paths())
    if parts is None and _is_mixed(table.path.stem) and evaluated in (None, *parts_in(table.path.stem)):
        raise InputError(f"{table.path} is named both for training and for evaluation, and has no split column")
    return parts or [named or Part.TRAIN] * len(table)


def _parts_by_image(names: list[str]) -> list[Part] | None:
    """By the images' folders, or by their own names if those mark nearly all."""
    rooted = [os.path.normpath(f"/{name.lstrip('/')}") for name in names]
    common = len(os.path.commonpath(rooted))  # A folder that holds them all marks nothing.
    names = [name[common:] for name in rooted]
    folders = [name.rpartition("/")[0] for name in names]
    of_folder = {each: max(filter(None, map(part_called, each.split("/"))), default=Part.TRAIN) for each in {*folders}}
    if Part.TRAIN in of_folder.values() and evaluated_part(of_folder.values()):
        return [of_folder[folder] for folder in folders]
    by_name = [part_in(name) for name in names]
    counts = Counter(by_name)
    if evaluated_part(counts) and counts[Part.TRAIN] > counts[None]:
        return [part or Part.TRAIN for part in by_name]
    return None


def _table_of_pairs(path: Path, columns: Columns) -> Table | None:
    with suppress(InputError):
        return open_table(path, columns)
    return None


def _refuse_if_it_adds_pairs(path: Path, columns: Columns, used: list[Table]) -> None:
    """It may be the table that the parts were cut from, or something else altogether."""
    if table := _table_of_pairs(path, columns):
        known = {name.rpartition("/")[2] for each in used for name in each.image_paths()} - {""}
        if not known >= {name.rpartition("/")[2] for name in table.image_paths()}:
            raise InputError(
                f"{path} holds pairs that {used[0].path} does not, and its name does not say what they are for: "
                "put train or val into its name, or move it away"
            )


def _at_random(share: float, folder: Path, images: list[np.ndarray]) -> np.ndarray:
    """The same ones in every run."""
    total = len(np.unique(np.concatenate(images)))
    if (count := max(2, round(share * total))) > total - 2:
        raise InputError(f"{folder} has {total} image(s), too few to hold out {count} and train")
    return np.flatnonzero(np.random.default_rng(0).permutation(total) < count)
