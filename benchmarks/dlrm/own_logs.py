"""Convert a user's click logs to rows like the official ones, in one pass and in constant memory.

Categories are hashed, so no vocabulary is kept. A table's size follows from an estimate of its distinct values.
"""

import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlperf_train.benchmarks.dlrm.layout import CRITEO, EVALUATION_FILE, MAX_INDEX, TRAIN_FILE, RowLayout
from mlperf_train.benchmarks.dlrm.log_files import LogFile, natural_order, open_log
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.data.listing import complete_series, files_under, listed
from mlperf_train.data.split_names import SplitName, evaluated_split, split_in
from mlperf_train.errors import InputError, note
from mlperf_train.host.checksums import md5_of

_RECIPE, _PART = "2", "converted_clicks"
_LOG_NAME = r"(?i)(?!readme|licen[cs]e|notice|_)[^.]*(.*\.(txt|tsv|csv|dat|parquet|parq|pq))?(\.(gz|bz2|zst))?"
_HELD_OUT = 10  # Without an evaluation file, the last of this many parts of the rows is held out.
_LABELS = [rf"^({digit}(\.0*)?(e[-+]?0+)?|{words})$" for digit, words in ((0, "false|no"), (1, "true|yes"))]
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", r"\n")  # The last is Hive's \N.
_FNV_BASIS, _FNV_PRIME = 2166136261, 16777619
_SKETCH, _SPARE_ROWS_FOR_A_VALUE, _MOST_SPARE_ROWS = 4096, 100, 2**15
_LONGEST_CATEGORY = 4096


def conversion_of(datadir: Path, evaldir: Path | None) -> Conversion | None:
    if (datadir / _PART / TRAIN_FILE).exists() or not (paths := _logs_under(datadir)):
        return None
    splits = {path: _split_of(path.relative_to(datadir)) for path in paths}
    evaluated = evaluated_split(splits.values())
    held_out = [path for path in paths if evaluated and splits[path] == evaluated]
    is_chosen = evaldir not in (None, datadir)
    if evaldir and is_chosen and not (held_out := _logs_under(evaldir) if evaldir.is_dir() else [evaldir]):
        raise InputError(f"EVALDIR={evaldir} holds no click logs")
    # Beside files that are named for training, the others may be the data from which all splits were cut.
    trained_name = SplitName.TRAIN if SplitName.TRAIN in splits.values() else None
    trained = [path for path in paths if splits[path] == trained_name and path not in held_out]
    if not trained:
        raise InputError(f"DATADIR={datadir} has no click log to train on, only {listed([p.name for p in paths])}")
    folder = conversion_folder("clicks", datadir, trained + held_out, f"{_RECIPE} {len(trained)} {is_chosen}")
    size = sum(path.stat().st_size * (1 if path.suffix in ("", ".txt", ".tsv", ".csv") else 3) for path in paths)
    part = Part(_PART, partial(_convert, datadir, trained, held_out, is_chosen), size)
    return Conversion(f"convert {len(trained + held_out):,} click log(s) to rows", folder, [part])


def converted_rows(folder: Path) -> Path:
    """Return the folder with the rows, if `folder` is that of a conversion."""
    return folder / _PART if (folder / _PART / TRAIN_FILE).exists() else folder


def _logs_under(folder: Path) -> list[Path]:
    paths = (path for path in files_under(folder) if re.fullmatch(_LOG_NAME, path.name))
    return complete_series(sorted(paths, key=lambda path: natural_order(str(path))))


def _split_of(path: Path) -> SplitName | None:
    return next((split for part in reversed(path.parts) if (split := split_in(part)) is not None), None)


def _convert(datadir: Path, trained: list[Path], held_out: list[Path], is_chosen: bool, folder: Path) -> None:
    train, evaluation = [open_log(path) for path in trained], [open_log(path) for path in held_out]
    labelled = [log for log in evaluation if log.columns("label")]  # A competition's test set has no labels.
    if labelled or not is_chosen:  # Held-out rows must not take the place of EVALDIR.
        evaluation = labelled
    _require_alike(train + evaluation)
    if unused := sorted({*files_under(datadir)} - {log.path for log in train + evaluation}):
        note(f"{len(unused):,} file(s) are not used: {listed([path.relative_to(datadir) for path in unused])}")
    dense, categories = train[0].columns("dense"), train[0].columns("category")
    sketches = [np.empty(0, np.int32) for _ in categories]
    folder.mkdir()
    for name, logs in ((TRAIN_FILE, train), (EVALUATION_FILE, evaluation)):
        with (folder / name).open("wb") as file:
            for rows in (rows for log in logs for rows in _rows(log)):
                file.write(rows.tobytes())
                hashes = rows[:, 1 + len(dense) :].T
                sketches = [np.union1d(*pair)[:_SKETCH] for pair in zip(sketches, hashes, strict=True)]
    sizes = tuple(_table_rows(_distinct(sketch)) for sketch in sketches)
    layout = RowLayout(len(dense), sizes, (1,) * len(sizes), hashed=True, columns=(*dense, *categories))
    if not evaluation:
        _hold_out(folder, 4 * layout.values)
    for name, logs in ((TRAIN_FILE, train), (EVALUATION_FILE, evaluation or train)):
        if not (folder / name).stat().st_size:
            raise InputError(f"{logs[0].path} has too few rows to train and to evaluate on")
    layout.write(folder)


def _require_alike(logs: list[LogFile]) -> None:
    for log in logs:
        if not log.columns("label"):
            raise InputError(f"{log.path} has no label, which is the first of 40 fields or the column `label`")
        if any(list(log.columns(role)) != list(logs[0].columns(role)) for role in ("dense", "category")):
            raise InputError(f"{logs[0].path} and {log.path} have different columns")
    sizes = [log.path.stat().st_size for log in logs]
    first_with: dict[str, Path] = {}
    for log in (log for log, size in zip(logs, sizes, strict=True) if sizes.count(size) > 1):
        if (first := first_with.setdefault(md5_of(log.path), log.path)) != log.path:
            raise InputError(f"{first} and {log.path} are identical, so their samples would be used twice")


def _hold_out(folder: Path, row_bytes: int) -> None:
    """A log is in the order of time, so the last rows measure what a model is for: the future."""
    with (folder / TRAIN_FILE).open("r+b") as source, (folder / EVALUATION_FILE).open("wb") as target:
        count = source.seek(0, 2) // row_bytes
        end = source.seek((count - count // _HELD_OUT) * row_bytes)
        shutil.copyfileobj(source, target)
        source.truncate(end)
    note(f"no file is named for evaluation and has labels, so the last {count // _HELD_OUT:,} rows are held out")


def _table_rows(values: int) -> int:
    """With two rows for each value, four values in ten would share theirs. Small tables can afford more."""
    return min(max(CRITEO.rows), 2 * values + min(_SPARE_ROWS_FOR_A_VALUE * values, _MOST_SPARE_ROWS))


def _distinct(smallest_hashes: np.ndarray) -> int:
    """Estimate the number of distinct values from how closely the smallest of their hashes lie."""
    found = len(smallest_hashes)
    return found if found < _SKETCH else round(found * MAX_INDEX / int(smallest_hashes[-1]))


def _rows(log: LogFile) -> Iterator[np.ndarray]:
    places = [list(log.columns(role).values()) for role in ("label", "dense", "category")]
    readers = [reader for reader, each in zip((_labels, _dense, _hashes), places, strict=True) for _ in each]
    order, done = [place for each in places for place in each], 0
    for block in log.blocks():
        cells = [_as_text(block.column(place), log, place) for place in order]
        if log.separator and not done:
            for place in places[1]:
                _reject_thousands_points(cells[order.index(place)], log, place)
        filled = np.any([pc.binary_length(column).to_numpy() > 0 for column in cells], axis=0)
        rows = np.empty((len(block), len(order)), "<i4")
        for number, (reader, column) in enumerate(zip(readers, cells, strict=True)):
            rows[:, number], valid, wanted = reader(column)
            if len(bad := np.flatnonzero(filled & ~valid)):
                where = f"{log.path}, row {done + bad[0] + 1} has {column[bad[0]].as_py()!r:.40}"
                raise InputError(f"{where} in column {log.names[order[number]]}, which must be {wanted}")
        done += len(block)
        yield rows[filled]


def _as_text(column: pa.Array, log: LogFile, place: int) -> pa.Array:
    """Every type becomes trimmed lower-case text, so that a log gives the same rows in each format."""
    if pa.types.is_floating(column.type):  # pandas stores whole numbers as floats if some are missing.
        column = pc.if_else(pc.is_nan(column), None, column)
        if pc.all(pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))).as_py():
            column = column.cast(pa.int64())
    try:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string()))).fill_null("")
    except pa.ArrowException:
        raise InputError(f"{log.path}: column {log.names[place]} holds {column.type}, not numbers or text") from None
    return text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFD")


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _is_missing(cells: pa.Array) -> np.ndarray:
    """This is only for counts. As a category, NA may be North America."""
    return pc.is_in(cells, pa.array(_MISSING)).to_numpy(zero_copy_only=False)


def _reject_thousands_points(cells: pa.Array, log: LogFile, place: int) -> None:
    """Whole numbers below 1000 beside ones such as 12.773, and no others, are how some locales write counts."""
    grouped, small = _matches(cells, r"^-?[1-9]\d{0,2}\.\d{3}$"), _matches(cells, r"^-?\d{1,3}$")
    if grouped.any() and small.any() and (grouped | small | _is_missing(cells)).all():
        row = int(grouped.argmax())
        raise InputError(
            f"{log.path}, row {row + 1} has {cells[row]} in column {log.names[place]}, where the point may separate "
            "thousands. Write counts without it, or the column's whole numbers as 7.0."
        )


_Read = tuple[np.ndarray, np.ndarray, str]  # The int32 values, which of them are valid, and what a valid one is.


def _labels(cells: pa.Array) -> _Read:
    no, yes = (_matches(cells, pattern) for pattern in _LABELS)
    return yes, no | yes, "0 or 1"


def _dense(cells: pa.Array) -> _Read:
    """Apply the reference's ln(x + 3). It has no value below -2, where its mirror image continues it."""
    is_number = pc.match_substring_regex(cells, _NUMBER)
    shifted = pc.if_else(is_number, cells, "0").cast(pa.float64()).to_numpy() + 2
    valid = (is_number.to_numpy(zero_copy_only=False) | _is_missing(cells)) & np.isfinite(shifted)
    values = np.copysign(np.log1p(np.abs(shifted)), shifted).astype(np.float32)
    return values.view(np.int32), valid, "a number such as 1234.5, or empty"


def _hashes(cells: pa.Array) -> _Read:
    """Return the low 31 bits of each text's 32-bit FNV-1a hash."""
    if pc.any(pc.ends_with(cells, ".0")).as_py():  # pandas writes 7 as 7.0, but only in a file with an empty cell.
        cells = pc.replace_substring_regex(cells, r"^(-?\d+)\.0$", r"\1")
    _, offsets, content = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[cells.offset :][: len(cells) + 1]
    text, hashes = np.frombuffer(content or b"", np.uint8), np.full(len(cells), _FNV_BASIS, np.uint32)
    lengths = np.diff(bounds)
    valid = lengths <= _LONGEST_CATEGORY
    for position in range(lengths[valid].max(initial=0)):
        longer = np.flatnonzero(lengths > position)
        hashes[longer] = (hashes[longer] ^ text[bounds[longer] + position]) * np.uint32(_FNV_PRIME)
    return (hashes & MAX_INDEX).view(np.int32), valid, f"at most {_LONGEST_CATEGORY:,} bytes long"
