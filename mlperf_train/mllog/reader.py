"""Find the records in a log, whatever text surrounds them."""

import io
import json
import math
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from mlperf_train.errors import reading

_MARKER = ":::MLLOG"
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Record:
    line: int
    time_ms: float
    key: str
    value: Any
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Log:
    path: Path
    records: list[Record]
    damaged_lines: list[int]

    def all(self, key: str) -> list[Record]:
        return [record for record in self.records if record.key == key]

    def first(self, key: str) -> Record | None:
        return next((record for record in self.records if record.key == key), None)

    def value(self, key: str) -> Any:
        record = self.first(key)
        return record.value if record else None


def is_number(value: object) -> TypeGuard[float]:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**64


def read_log(path: Path) -> Log:
    records, damaged_lines = [], []
    with reading(path), path.open("rb") as file:
        encoding = "utf-16" if file.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8"  # PowerShell's `>`.
        # Lines end at LF alone, since a progress bar's CR does not start a line in an editor.
        for number, line in enumerate(io.TextIOWrapper(file, encoding, errors="replace", newline="\n"), start=1):
            for text in line.split(_MARKER)[1:]:
                if record := _parse(text, number):
                    records.append(record)
                else:
                    damaged_lines.append(number)
    return Log(path, records, damaged_lines)


def _parse(text: str, line: int) -> Record | None:
    try:
        fields, _ = _DECODER.raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return None
    if not (isinstance(fields, dict) and isinstance(fields.get("key"), str) and is_number(fields.get("time_ms"))):
        return None
    metadata = fields.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    return Record(line, fields["time_ms"], fields["key"], fields.get("value"), metadata)
