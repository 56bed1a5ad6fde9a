"""Decide whether a file is the log of a run, and if it is not, say why."""

import re
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from mlperf_train.errors import InputError, reading
from mlperf_train.mllog.reader import MARKER, PointerError
from mlperf_train.mllog.records import Log
from mlperf_train.mllog.streams import COMPRESSED_SUFFIXES, text_chunks
from mlperf_train.score.inputs.files import ARCHIVE_SUFFIXES, Archive, Files

_JOB_OUTPUT_SUFFIXES = (".log", ".out")
_LOG_SUFFIXES = (".txt", *_JOB_OUTPUT_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (".zst", ".tzst", ".zstd", ".lz4", ".lzma", ".lz", ".lzo", ".br", ".z", ".7z", ".rar")
# Code, documents and the checkers' own reports may quote records.
_QUOTES_RECORDS = re.compile(
    r"\.(py|ipynb|sh|sub|sbatch|md|rst|adoc|html|xml|ya?ml|csv|patch|diff|bin)$|^readme|^compliance|checker"
)
_RUN_KEYS = ("submission_benchmark", "init_start", "run_start")
_CONTROL_BYTES = bytes(set(range(1, 32)) - set(b"\a\b\t\n\f\r\x1b"))
_TAR_MAGIC = slice(257, 262)


class NotARun(NamedTuple):
    reason: str
    blank: bool = False  # The file has no records at all, like most files that are not logs.


def read_run(files: Files, path: Path, named: bool) -> Log | NotARun:
    """Read a run. A result_*.txt is a run even if it is empty, and so is a `named` file that has records."""
    name = path.name.lower()
    if name.endswith(_UNSUPPORTED_SUFFIXES):
        return NotARun("only gzip, xz, bzip2, tar and zip can be read; unpack it first")
    if name.endswith(ARCHIVE_SUFFIXES):
        if isinstance(files, Archive):
            return NotARun("an archive inside an archive is not opened; unpack the outer one first")
        return NotARun("an archive inside a folder is not opened; give it as a PATH")
    certain = named or is_result(name)
    try:
        if not certain and not has_log_suffix(name):
            if (head := _head(files, path))[_TAR_MAGIC] == b"ustar":
                return NotARun("it is a tar archive; unpack it first")
            if not _is_text(head):
                return NotARun("it is not text", blank=True)
        log = files.read_log(path)
    except PointerError as cause:
        return NotARun(str(cause).replace(str(path), "it", 1), blank=not certain and not has_log_suffix(name))
    except InputError as cause:
        if certain:
            raise
        return NotARun(str(cause).removeprefix(f"cannot read {path}: "))
    # The first test indexes the records, which is fastest now that they are still in the processor's cache.
    if any(map(log.first, _RUN_KEYS)) or is_result(name) or (named and (log.records or log.damage)):
        return log
    if log.records:
        return NotARun(f"its records are only part of a run, with none of {', '.join(_RUN_KEYS)}")
    if log.damage:
        return NotARun(f"none of its records can be read (line {log.damage[0].line}: {log.damage[0].cause})")
    return NotARun("it has no :::MLLOG record; if its run died early, name it result_*.txt", blank=True)


def is_result(name: str) -> bool:
    plain = _uncompressed(name).lower()
    return plain.startswith("result_") and plain.endswith(".txt")


def has_log_suffix(name: str) -> bool:
    return _uncompressed(name).lower().endswith(_LOG_SUFFIXES)


def may_be_log(name: str) -> bool:
    """Judge by the name alone. This is for excluded folders, whose code, data and caches are not worth reading."""
    plain = _uncompressed(name).lower()
    return plain.startswith("result_") or plain.endswith((*_LOG_SUFFIXES, ".err", ".jsonl", ".mllog"))


def is_job_output(name: str) -> bool:
    return _uncompressed(name).lower().endswith(_JOB_OUTPUT_SUFFIXES)


def quotes_records(name: str) -> bool:
    return not is_result(name) and bool(_QUOTES_RECORDS.search(_uncompressed(name).lower()))


def stem_of(name: str) -> str:
    return Path(_uncompressed(name)).stem


def _uncompressed(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_SUFFIXES) else name


def _head(files: Files, path: Path) -> bytes:
    with reading(path), files.open(path) as file, closing(text_chunks(file)) as chunks:
        return next(chunks, b"")


def _is_text(head: bytes) -> bool:
    """Detect checkpoints and data sets from their first bytes. NULs alone prove nothing, since logs have them too."""
    text = head.replace(b"\0", b"")
    return text == head or MARKER in text or len(text.translate(None, _CONTROL_BYTES)) >= 0.99 * len(text)
