"""Tables of images and texts in CSV, TSV and JSON Lines files. Such a table has one row group."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice, tee
from pathlib import Path
from typing import Any

from mlperf_train.benchmarks.pairs.table_base import Columns, Table, choose_columns, match_columns
from mlperf_train.errors import InputError, reading
from mlperf_train.host.text import encoding_of

JSON_LINES = (".jsonl", ".ndjson")
_DELIMITERS = ",\t;|"


class TextTable(Table):
    def rows(self, group: int) -> Iterator[tuple[Any, Any]]:
        return ((row.get(self.columns.image), row.get(self.columns.text)) for row in _records(self.path, self.columns))

    def first_cells(self) -> dict[str, Any]:
        """Scan all rows, since a JSON line may omit a column."""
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


def open_text(path: Path, wanted: Columns) -> Table:
    records = _records(path, wanted)
    if (first := next(records, None)) is None:
        return TextTable(path, wanted, (0,))
    return TextTable(path, choose_columns(path, list(first), wanted), (0, 1 + sum(1 for _ in records)))


def _records(path: Path, wanted: Columns) -> Iterator[dict[str, Any]]:
    with path.open("rb") as raw:
        encoding = encoding_of(raw.read(2))
    is_json = path.suffix.lower() in JSON_LINES
    with path.open(encoding=encoding, newline="") as lines:
        try:
            yield from _json_records(path, lines) if is_json else _csv_records(path, lines, wanted)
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
                raise InputError(f"{place} has {len(cells)} cell(s), but the header has {len(names)}{advice}")
            yield dict(zip(names, cells, strict=False))


def _csv_rows(path: Path, lines: Iterator[str], delimiter: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its line number. Without `strict`, one unclosed quote would swallow the rows below it."""
    parsed, originals = tee(lines)
    # `strict` rejects spaces after a closing quote, so remove them from cells that are quoted within one line.
    quoted = re.compile(rf'((?:^|[{delimiter}]) *"(?:[^"]|"")*"(?!"))(?: +(?=[{delimiter}\r\n]|$))?')
    trimmed = (quoted.sub(r"\1", line) if '" ' in line else line for line in parsed)
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    for number, line in (numbered := enumerate(originals, first)):
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        record = [(number, line), *islice(numbered, first + reader.line_num - number - 1)]
        if delimiter == "\t" and (cells is None or any("\t" in cell and "\n" in cell for cell in cells)):
            # Spreadsheets quote TSV like CSV, but a script that joins cells with tabs leaves quotes as plain text.
            yield from ((each, text.rstrip("\r\n").split("\t")) for each, text in record)
        elif cells is None:
            raise InputError(f'{path}, line {number}: a quote is not closed, or text follows it; write " as ""')
        else:
            yield number, cells


def _header(path: Path, lines: Iterator[str], wanted: Columns) -> tuple[int, str, list[str]]:
    """Return the number, delimiter and names of the first line that names both columns. A title may precede it."""
    widest: list[str] = []
    for number, line in zip(range(1, 21), lines, strict=False):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if all(match_columns(names, wanted)):
                return number, delimiter, names
            widest = names if len(widest) < 2 and len(names) > len(widest) else widest
    if widest:
        choose_columns(path, widest, wanted)
    raise InputError(f"{path} holds no rows")
