"""Open a user's click log, as text or parquet, and tell its label from its counts and its categories."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from mlperf_train.benchmarks.dlrm.layout import CRITEO
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.text import encoding_of

_CRITEO_NAMES = ["label", *(f"I{n + 1}" for n in range(CRITEO.dense)), *(f"C{n + 1}" for n in range(len(CRITEO.rows)))]
_ROLES = {
    "label": r"labels?|click(s|ed)?|is_?click(ed)?|target|y",
    "dense": r"(i|(int|integer|dense|num|numeric|numerical)(_?features?)?)_?\d+",
    "category": r"(c|(cat|categorical|category|sparse)(_?features?)?)_?\d+",
    "ignored": r"|id|index|__index_level_\d+__|unnamed:_\d+",
}
_POSITIONAL_NAME = r"(_c|f|col|column)?_?\d+"  # What Spark, pandas, pyarrow and DuckDB call unnamed columns.
_SEPARATORS = "\t,;|"
_HEAD_BYTES, _HEAD_LINES, _BLOCK_BYTES, _BLOCK_ROWS = 1 << 16, 20, 4 << 20, 16_384
_TITLE_CELLS = 3  # A line above the table has at most this many.
_FORM = "A log has Criteo's 40 fields, or a header with `label`, counts I1, I2, ... and categories C1, C2, ..."


@dataclass(frozen=True)
class LogFile:
    path: Path
    names: list[str]  # In the file's order.
    separator: str = ""  # Parquet has none.
    encoding: str = ""
    skipped_lines: int = 0

    def columns(self, role: str) -> dict[str, int]:
        """Map the names of the columns with this role, in the order of their numbers, to their places in the file."""
        found = {_plain(name): place for place, name in enumerate(self.names) if _role(name) == role}
        return {name: found[name] for name in sorted(found, key=natural_order)}

    def blocks(self) -> Iterator[pa.RecordBatch]:
        with reading(self.path):
            if not self.separator:
                with pq.ParquetFile(self.path, buffer_size=_BLOCK_BYTES, pre_buffer=False) as file:
                    yield from file.iter_batches(_BLOCK_ROWS)
                return
            names = list(map(str, range(len(self.names))))
            encoding = self.encoding.removesuffix("-sig")  # pyarrow skips the mark itself.
            options = {"block_size": _BLOCK_BYTES, "skip_rows": self.skipped_lines, "encoding": encoding}
            yield from pyarrow.csv.open_csv(
                self.path,
                pyarrow.csv.ReadOptions(use_threads=False, column_names=names, **options),  # Then errors name the row.
                pyarrow.csv.ParseOptions(delimiter=self.separator, invalid_row_handler=self._skip_if_blank),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )

    def _skip_if_blank(self, row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.strip(f"{self.separator} \x1a") else "skip"


def natural_order(name: str) -> list[int | str]:
    """Sort day_2 before day_10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def open_log(path: Path) -> LogFile:
    """Read only the file's beginning."""
    refuse_lfs_pointer(path)
    with reading(path):
        with pa.input_stream(path) as file:
            head = file.read(_HEAD_BYTES)
        log = LogFile(path, _named(pq.read_schema(path).names)) if head.startswith(b"PAR1") else _text_log(path, head)
    roles = [_role(name) for name in log.names]
    if None in roles:
        raise InputError(f"{path}: it is unclear what the column {log.names[roles.index(None)]!r:.40} is. {_FORM}")
    used = [_plain(name) for name, role in zip(log.names, roles, strict=True) if role != "ignored"]
    if len(set(used)) < len(used) or roles.count("label") > 1 or not {"dense", "category"} <= {*roles}:
        raise InputError(f"{path} needs one label, a count and a category, and no column twice. {_FORM}")
    return log


def _text_log(path: Path, head: bytes) -> LogFile:
    encoding = encoding_of(head)
    lines = io.StringIO(head.decode(encoding, "replace"), newline=None)
    for number, line in enumerate(islice(lines, _HEAD_LINES)):
        separator = max(_SEPARATORS, key=line.count)
        cells = next(csv.reader([line], delimiter=separator), [])
        filled = sum(bool(cell.strip()) for cell in cells)
        # A hash such as c1234567 looks like a category's name, and a title such as "Clicks" like the label's.
        if filled > 1 and {*map(_role, names := _named(cells))} & {"label", "dense"}:
            return LogFile(path, names, separator, encoding, number + 1)
        if filled <= _TITLE_CELLS and not line.lstrip('" ')[:1].isdigit():
            continue
        if cells[len(_CRITEO_NAMES) :] == [""]:  # Each line ends with a separator.
            return LogFile(path, [*_CRITEO_NAMES, ""], separator, encoding, number)
        if len(cells) not in (len(_CRITEO_NAMES), len(_CRITEO_NAMES) - 1):  # Kaggle's test.txt has no labels.
            raise InputError(f"{path}, line {number + 1} has {len(cells)} field(s). {_FORM}")
        return LogFile(path, _CRITEO_NAMES[-len(cells) :], separator, encoding, number)
    raise InputError(f"{path} has no rows. {_FORM}")


def _named(names: list[str]) -> list[str]:
    """Give Criteo's names to its 40 columns, if they only have numbers."""
    numbers = [int(re.sub(r"\D", "", name)) for name in names if re.fullmatch(_POSITIONAL_NAME, _plain(name))]
    return _CRITEO_NAMES if len(names) == len(_CRITEO_NAMES) and numbers == list(range(len(names))) else names


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _role(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, _plain(name))), None)
