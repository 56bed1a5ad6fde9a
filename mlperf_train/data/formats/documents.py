"""Stream the documents of a text file or a JSON lines file, either of which may be compressed with gzip."""

import gzip
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.text import encoding_of

TEXT_FIELDS = ("text", "content", "document", "body", "article", "raw_content", "code")

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_COMPANIONS = re.compile(
    r"(readme|licen[cs]e)(\..*)?|(notice|copying|use_policy|checksums?|(\w*_)?md5(sums?)?|merges|vocab|result_\d+)"
    r"(\.txt|\.md|\.rst)?|(tokenizer|special_tokens_map|added_tokens|vocab|(\w*_)?config|chat_template|dataset_infos?"
    r"|dataset_dict|state|metadata|job_[\d-]+|.*\.index)\.json|tokenizer\.model.*|.*\.(md5|uri|safetensors)",
    re.IGNORECASE,
)
_GZIP_RATIO = 3
_LONGEST_DOCUMENT = 1 << 16  # In characters. Plain text without blank lines is cut into documents of about this size.
_LONGEST_JSON = 1 << 27  # In characters. This limits a line, and a file that is a single JSON array.


class Record(NamedTuple):
    origin: str  # The file and the line, for messages.
    fields: dict[str, Any]

    def name_of(self, names: Sequence[str]) -> str | None:
        """Return the record's own spelling of the first of `names` that it has, in any letter case."""
        spellings = {name.strip().lower(): name for name in self.fields}
        return next((spellings[name] for name in names if name in spellings), None)

    def text(self, name: str) -> str:
        """Return a field that must be text. A null is empty."""
        if name not in self.fields:
            raise InputError(f"{self.origin} has no field {name!r}")
        if not isinstance(value := self.fields[name], str | None):
            raise InputError(f"{self.origin} needs text in its field {name!r}, and has {value!r:.40}")
        return _checked(value or "", self.origin)


def is_text(path: Path) -> bool:
    return _suffix(path) in _TEXT_SUFFIXES


def is_json(path: Path) -> bool:
    return _suffix(path) in _JSON_SUFFIXES


def is_companion(path: Path) -> bool:
    """Return whether the file comes with a data set, a tokenizer or a run, and is not text to learn from."""
    return bool(_COMPANIONS.fullmatch(path.name))


def text_bytes(path: Path) -> int:
    """Estimate the size of the file's text."""
    with reading(path):
        return path.stat().st_size * (1 if path.suffix.lower() in _TEXT_SUFFIXES + _JSON_SUFFIXES else _GZIP_RATIO)


def read_documents(path: Path) -> Iterator[str]:
    """Yield the text of each JSON record unchanged, even if it is empty, or else each paragraph of plain text."""
    if not is_json(path):
        yield from read_paragraphs(path)
        return
    field = None
    for record in read_records(path):
        field = field or text_field(record)
        yield record.text(field)


def text_field(record: Record) -> str:
    """Return the field that holds the document: one with a usual name, or else the only one."""
    if name := record.name_of(TEXT_FIELDS):
        return name
    if len(record.fields) == 1:
        return next(iter(record.fields))
    raise InputError(f"{record.origin} has no field `text`, only {', '.join(record.fields) or 'an empty object'}")


def read_records(path: Path) -> Iterator[Record]:
    """Yield the JSON object on each line that is not blank, or the objects of a file that is one array."""
    with _opened(path) as file:
        started = False
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_JSON + 1), ""), 1):
            if line.isspace():
                continue
            if not started and line.lstrip().startswith("["):
                items = _parsed(line + file.read(_LONGEST_JSON + 1 - len(line)), path, number)
                yield from (_record(item, f"{path}, item {at}") for at, item in enumerate(items, 1))
                return
            started = True
            yield _record(_parsed(line.rstrip("\n"), path, number), f"{path}, line {number}")


def read_paragraphs(path: Path, longest: int = _LONGEST_DOCUMENT) -> Iterator[str]:
    """A blank line ends a paragraph, as does the line that takes it to `longest` characters. Line feeds are kept."""
    lines: list[str] = []
    size, number, at_start = 0, 0, True
    with _opened(path) as file:
        for piece in iter(partial(file.readline, _LONGEST_DOCUMENT), ""):
            number += at_start
            blank, at_start = at_start and piece.isspace(), piece.endswith("\n")
            if "\0" in piece:
                raise InputError(f"{path}, line {number} has a zero byte, so it is not UTF-8 text")
            if not blank:
                lines.append(_checked(piece, f"{path}, line {number}"))
                size += len(piece)
            if lines and (blank or size >= longest):
                yield "".join(lines)
                lines, size = [], 0
    if lines:
        yield "".join(lines).removesuffix("\n") + "\n"


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """Undecodable bytes become surrogates, so that `_checked` can name their line."""
    refuse_lfs_pointer(path)
    with reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        encoding = encoding_of(file.read(2))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            yield text


def _parsed(text: str, path: Path, line: int) -> Any:
    if len(text) > _LONGEST_JSON:
        raise InputError(f"{path}, line {line} starts over {_LONGEST_JSON:,} characters of JSON: use shorter lines")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}"
        raise InputError(f"{place} is not a whole JSON object: {error.msg}, column {error.colno}") from None


def _record(content: Any, origin: str) -> Record:
    if not isinstance(content, dict):
        raise InputError(f"{origin} must be a JSON object, and is {content!r:.40}")
    return Record(origin, content)


def _checked(text: str, origin: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{origin} is not UTF-8 text, after {text[: error.start][-20:]!r}") from None
    return text


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
