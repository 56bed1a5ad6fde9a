"""Tables of images and texts: parquet, CSV, TSV and JSON lines. Each gives its rows in order, a group at a time."""

import csv
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

_JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".parquet", ".csv", ".tsv", *_JSON_LINES)
_IMAGE_COLUMNS = ("image", "file_name", "image_path", "filename", "filepath", "path")
_TEXT_COLUMNS = ("image_description", "text", "caption", "description")
_DELIMITERS = ",\t;|"
_ROWS_AT_ONCE = 32
_READ_BUFFER = 1 << 20


class Columns(NamedTuple):
    image: str
    text: str


@dataclass(frozen=True)
class Table(ABC):
    path: Path
    columns: Columns
    starts: tuple[int, ...]  # The first row of each group, then the count of rows.
    holds_paths: bool = True  # Whether the image column is one of plain paths.

    def __len__(self) -> int:
        return self.starts[-1]

    @abstractmethod
    def rows(self, group: int) -> Iterator[tuple[Any, Any]]:
        """The two cells of each row, unchecked."""

    @abstractmethod
    def first_cells(self) -> dict[str, Any]:
        """Of each other column that holds plain values. A field of a column is named as in `meta.split`."""

    @abstractmethod
    def cells(self, column: str) -> list[Any]: ...

    def image_labels(self) -> list[str]:
        """Each row's image's path, or nothing where the table does not state one. No image is read."""
        with reading(self.path):
            return list(map(image_name, self.cells(self.columns.image))) if self.holds_paths else [""] * len(self)


class ParquetTable(Table):
    def rows(self, group: int) -> Iterator[tuple[Any, Any]]:
        # With a buffer, a page is in memory at a time, and not the whole group.
        with pq.ParquetFile(self.path, buffer_size=_READ_BUFFER, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], list(self.columns), use_threads=False):
                yield from zip(*(batch[name].to_pylist() for name in self.columns), strict=True)

    def first_cells(self) -> dict[str, Any]:
        with pq.ParquetFile(self.path, buffer_size=_READ_BUFFER, pre_buffer=False) as file:
            others = (field for field in file.schema_arrow if field.name not in self.columns)
            names = [inner.name for field in others for inner in field.flatten() if _is_plain(inner.type)]
            if not names:
                return {}
            first = next(file.iter_batches(1, columns=names, use_threads=False))
            return pa.table(first).flatten().to_pylist()[0]

    def cells(self, column: str) -> list[Any]:
        with pq.ParquetFile(self.path) as file:
            return file.read([column], use_threads=False).flatten()[0].to_pylist()

    def image_labels(self) -> list[str]:
        with reading(self.path), pq.ParquetFile(self.path) as file:
            kind = file.schema_arrow.field(self.columns.image).type
            if pa.types.is_struct(kind) and "path" in (field.name for field in kind):
                return list(map(image_name, self.cells(f"{self.columns.image}.path")))
        return super().image_labels()


class TextTable(Table):
    def rows(self, group: int) -> Iterator[tuple[Any, Any]]:
        return ((row.get(self.columns.image), row.get(self.columns.text)) for row in _records(self.path, self.columns))

    def first_cells(self) -> dict[str, Any]:
        """A line of JSON may leave a column out."""
        cells: dict[str, Any] = {}
        for row in _records(self.path, self.columns):
            cells = self._flat(row) | cells
        plain = {name: cell for name, cell in cells.items() if not isinstance(cell, list | dict)}
        return {name: cell for name, cell in plain.items() if name not in self.columns}

    def cells(self, column: str) -> list[Any]:
        return [self._flat(row).get(column) for row in _records(self.path, self.columns)]

    def _flat(self, row: dict[str, Any]) -> dict[str, Any]:
        nested = (name for name, cell in row.items() if isinstance(cell, dict) and name not in self.columns)
        return row | {f"{name}.{field}": cell for name in nested for field, cell in row[name].items()}


def image_name(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return name.strip().replace("\\", "/") if isinstance(name, str) else ""


def open_table(path: Path, wanted: Columns) -> Table:
    """An empty name in `wanted` stands for the usual ones. Rows are counted, and none is kept."""
    refuse_lfs_pointer(path)
    with reading(path):
        table = _open_parquet(path, wanted) if path.suffix.lower() == ".parquet" else _open_text(path, wanted)
    if not len(table):
        raise InputError(f"{path} holds no rows")
    return table


def _open_parquet(path: Path, wanted: Columns) -> Table:
    with pq.ParquetFile(path) as file:
        schema, footer = file.schema_arrow, file.metadata
    columns = _choose(path, schema.names, wanted)
    image, text = (schema.field(name).type for name in columns)
    is_struct = pa.types.is_struct(image) and {"bytes", "path"} & {field.name for field in image}
    if not (is_struct or _is_text(image) or "binary" in str(image).partition("<")[0]):
        raise InputError(f"{path}: column {columns.image} holds {image}, and must hold images' bytes or paths")
    if not _is_text(text):
        raise InputError(f"{path}: column {columns.text} holds {text}, and must hold one text in each row")
    sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    return ParquetTable(path, columns, (0, *accumulate(sizes)), _is_text(image))


def _is_text(kind: pa.DataType) -> bool:
    return str(kind.value_type if pa.types.is_dictionary(kind) else kind) in ("string", "large_string", "string_view")


def _is_plain(kind: pa.DataType) -> bool:
    return _is_text(kind) or pa.types.is_primitive(kind)


def _open_text(path: Path, wanted: Columns) -> Table:
    records = _records(path, wanted)
    if (first := next(records, None)) is None:
        return TextTable(path, wanted, (0,))
    return TextTable(path, _choose(path, list(first), wanted), (0, 1 + sum(1 for _ in records)))


def _choose(path: Path, names: Sequence[str], wanted: Columns) -> Columns:
    found = _match(names, wanted)
    for name, asked, usual, kind in zip(found, wanted, (_IMAGE_COLUMNS, _TEXT_COLUMNS), Columns._fields, strict=True):
        if not name:
            missing = f"{path} has no column {asked or ' or '.join(usual)}"
            raise InputError(f"{missing}: set {kind.upper()}_COLUMN to one of {', '.join(names)[:300]}")
    if found.image == found.text:
        raise InputError(f"{path}: IMAGE_COLUMN and TEXT_COLUMN are both {found.image}")
    return found


def _match(names: Sequence[str], wanted: Columns) -> Columns:
    """The table's own spellings, or empty where it has no such column."""
    spellings = {_plain(name): name for name in reversed(names)}

    def find(asked: str, usual: Sequence[str]) -> str:
        if asked and asked in names:
            return asked
        return next((spellings[name] for name in ([_plain(asked)] if asked else usual) if name in spellings), "")

    return Columns(find(wanted.image, _IMAGE_COLUMNS), find(wanted.text, _TEXT_COLUMNS))


def _plain(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _records(path: Path, wanted: Columns) -> Iterator[dict[str, Any]]:
    with path.open("rb") as raw:
        encoding = "utf-16" if raw.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with path.open(encoding=encoding, newline="") as lines:
        try:
            yield from (
                _json_records(path, lines) if path.suffix.lower() in _JSON_LINES else _csv_records(path, lines, wanted)
            )
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8: save it in that encoding") from None


def _json_records(path: Path, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            with reading(f"{path}, line {number}"):
                record = json.loads(line)
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number} must hold a JSON object")
            yield record


def _csv_records(path: Path, lines: Iterator[str], wanted: Columns) -> Iterator[dict[str, Any]]:
    above, delimiter, names = _header(path, lines, wanted)
    for number, cells in _csv_rows(path, lines, delimiter, above + 1):
        if any(cell.strip() for cell in cells) and cells != names:
            place = f"{path}, line {number}"
            if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
                advice = f": put quotes around a text that holds {delimiter!r}" * (len(cells) > len(names))
                raise InputError(f"{place} has {len(cells)} cell(s), and the header {len(names)}{advice}")
            yield dict(zip(names, cells, strict=False))


def _csv_rows(path: Path, lines: Iterator[str], delimiter: str, number: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line. Left to itself, `csv` lets one open quote swallow the rows below."""
    parsed, originals = tee(lines)
    rows, first = csv.reader(parsed, delimiter=delimiter, skipinitialspace=True), number
    try:
        for cells in rows:
            record = list(islice(originals, first + rows.line_num - number))
            if delimiter != "\t":
                _check_quotes(record, delimiter)
                yield number, cells
            else:
                yield from enumerate(_tab_separated(record, cells), number)
            number += len(record)
    except csv.Error:
        raise InputError(f'{path}, line {number}: a quote is not closed, or text follows it; write " as ""') from None


def _check_quotes(record: list[str], delimiter: str) -> None:
    if any('"' in line for line in record):
        tidy = (re.sub(r'" +', '"', line) for line in record)
        list(csv.reader(tidy, delimiter=delimiter, skipinitialspace=True, strict=True))


def _tab_separated(record: list[str], cells: list[str]) -> list[list[str]]:
    """A spreadsheet quotes as in CSV. In a file that was joined by tabs, a quote is only text."""
    with suppress(csv.Error):
        _check_quotes(record, "\t")
        if not any("\t" in cell and "\n" in cell for cell in cells):
            return [cells]
    return [line.rstrip("\r\n").split("\t") for line in record]


def _header(path: Path, lines: Iterator[str], wanted: Columns) -> tuple[int, str, list[str]]:
    """The first line that names both columns: its number, its delimiter and its names. A title may come before it."""
    widest: list[str] = []
    for number, line in zip(range(1, 21), lines, strict=False):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if all(_match(names, wanted)):
                return number, delimiter, names
            widest = names if len(widest) < 2 and len(names) > len(widest) else widest
    if widest:
        _choose(path, widest, wanted)
    raise InputError(f"{path} holds no rows")
