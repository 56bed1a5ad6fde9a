"""Find the records in a log, whatever text surrounds them, in linear time and without keeping that text in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError, is_lfs_pointer, lfs_pointer_error, reading
from mlperf_train.mllog.records import Damage, Log, Record, is_number
from mlperf_train.mllog.streams import BrokenStreamError, text_chunks
from mlperf_train.mllog.usual_record import NOT_USUAL, decode_usual

MAX_RECORD_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_DAMAGE = 1000  # Past this many damaged records, the rest of a file is not read.

MARKER = b":::MLL"
_LINE_FEED = ord("\n")  # A number is counted faster than bytes are.
_COLOUR = r"(?:\x1b\[[\d;]*[mK])*"  # `grep --color` puts these between the marker and its record.
_LEAD = re.compile(rf"OG{_COLOUR}(?:[ \t]+{_COLOUR}|(?=\{{))")
_OLD_LEAD = re.compile(r" (\d+\.?\d*) (\w+) ?:\s+")  # Round 0.6 wrote `:::MLL seconds key: {...}`.
_BARE = re.compile(r"OG(?:\w|\r?$)")  # This may be a truncated record. A marker in quotes, as in a traced grep, is not.
_decode = json.JSONDecoder().raw_decode


class PointerError(InputError):
    """The file is a Git LFS pointer."""


def read_log(path: str | PathLike[str]) -> Log:
    """Read a log, plain or compressed. Damage is listed in the result; only an unreadable file is an `InputError`."""
    with reading(path), Path(path).open("rb") as file:
        return parse_log(Path(path), text_chunks(file))


def parse_log(path: Path, chunks: Iterable[bytes]) -> Log:
    log, line = Log(path), 1
    try:
        for line, text in _unusual_texts(_split_at_markers(_cleaned(path, chunks)), log.records):
            try:
                _add_record(log, line, text[:MAX_RECORD_BYTES].decode(errors="replace"))
            except ValueError as error:
                cause = "is longer than 1 MB" if len(text) > MAX_RECORD_BYTES else str(error)
                log.damage.append(Damage(line, f"this record {cause}"))
                if len(log.damage) == MAX_DAMAGE:
                    break
    except BrokenStreamError:
        line = max(line, log.records[-1].line) if log.records else line
        log.damage.append(Damage(line, "the compressed file is cut off or corrupt after this line"))
    return log


def _cleaned(path: Path, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Reject a Git LFS pointer, and strip NULs. Records have none, but crashes and UTF-16 without a BOM leave them."""
    for number, chunk in enumerate(chunks):
        if number == 0 and is_lfs_pointer(chunk):
            raise PointerError(str(lfs_pointer_error(path)))
        yield chunk.replace(b"\0", b"")


def _split_at_markers(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yield each chunk's text before its first marker, and after each. An unfinished record waits for its end."""
    unread = b""
    for chunk in chunks:
        parts = (unread + chunk).rsplit(MARKER)  # This is a third faster than split.
        last = parts[-1]
        if len(parts) > 1 and b"\n" not in last and len(last) <= MAX_RECORD_BYTES:
            unread = MARKER + parts.pop()
        else:
            unread = last[1 - len(MARKER) :].rpartition(b"\n")[2]  # It may be the start of a marker.
        yield parts
    if unread.startswith(MARKER):
        text = unread.removeprefix(MARKER)
        yield [b"", b"OG " if b"OG".startswith(text) else text]  # The file is cut off within or after the marker.


def _unusual_texts(chunks: Iterable[list[bytes]], records: list[Record]) -> Iterator[tuple[int, bytes]]:
    """Add each usual record to `records`. For every other marker, yield its line number and its text up to an LF.

    A progress bar's CR starts no line. Most of the reading time goes here, so the loop calls no Python function.
    """
    line = 1
    for noise, *pieces in chunks:
        line += noise.count(_LINE_FEED)
        for piece in pieces:
            text, line_feed, noise = piece.partition(b"\n")
            body = text.removeprefix(b"OG ")
            try:
                usual = decode_usual(body) if len(body) < len(text) <= MAX_RECORD_BYTES else None
            except NOT_USUAL:
                usual = None
            if usual is None:
                yield line, text
            else:
                records.append(Record(line, usual.time_ms, usual.key, usual.value, usual.metadata or {}))
            if line_feed:
                line += 1 + noise.count(_LINE_FEED) if noise else 1


def _add_record(log: Log, line: int, text: str) -> None:
    if lead := _LEAD.match(text):
        fields = _fields(text, lead.end())
    elif lead := _OLD_LEAD.match(text):
        fields = _fields(text, lead.end()) | {"time_ms": float(lead[1]) * 1000, "key": lead[2]}
    else:
        if _BARE.match(text):
            log.oddities.setdefault("marker", line)
        return
    time_ms, key, metadata = fields.get("time_ms"), fields.get("key"), fields.get("metadata")
    if time_ms is None and is_number(seconds := fields.get("time_s")):
        time_ms = seconds * 1000
        log.oddities.setdefault("time_s", line)
    if not isinstance(key, str):
        raise ValueError("has no key")
    if not is_number(time_ms):
        raise ValueError("has no number for time_ms")
    if not isinstance(metadata, dict):
        if "metadata" not in fields:
            log.oddities.setdefault("metadata", line)
        metadata = {}
    log.records.append(Record(line, time_ms, key, fields.get("value"), metadata))


def _fields(text: str, start: int) -> dict[str, Any]:
    try:
        fields, _ = _decode(text, start)
        too_deep = ("[" in text or text.count("{") > MAX_DEPTH) and _too_deep(fields)
    except RecursionError:
        too_deep = True
    except ValueError:
        raise ValueError("is cut off, torn by other output, or not JSON") from None
    if too_deep:
        raise ValueError(f"is nested deeper than {MAX_DEPTH} levels")
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    return fields


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        if not (level := [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]):
            return False
    return any(isinstance(item, dict | list) for item in level)
