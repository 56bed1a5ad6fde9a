"""Copy a run's files into a submission, without what its environment may have left in them."""

import re
import shlex
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from mlperf_train.errors import reading
from mlperf_train.mllog.streams import text_chunks
from mlperf_train.outputs import config_header
from mlperf_train.score.files import Files
from mlperf_train.score.pack.redaction import redacted

_LONGEST_LINE = 1 << 22


def copy_log(files: Files, source: Path, target: Path) -> int:
    """Uncompressed, and in UTF-8. It loses its secrets, which are counted."""
    removed = 0
    with reading(source):
        file = files.open(source)
    with file, target.open("xb") as copy:
        for line in _lines(source, text_chunks(file)):
            clean, count = redacted(line)
            removed += count
            copy.write(clean)
    return removed


def _lines(source: Path, chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    with reading(source):
        for chunk in chunks:
            *lines, rest = (rest + chunk).split(b"\n")
            yield from (line + b"\n" for line in lines)
            if len(rest) > _LONGEST_LINE:
                yield rest
                rest = b""
    yield rest


def copy_power_logs(files: Files, source: Path, target: Path) -> None:
    """The package checker wants nodes, and switches, numbered from 0."""
    for kind in ("node", "sw"):
        names = sorted((len(name), name) for name in files.listing(source).files if name.lower().startswith(kind))
        for number, (_, name) in enumerate(names):
            target.mkdir(parents=True, exist_ok=True)
            copy_log(files, source / name, target / f"{kind}_{number}.txt")


def copy_config(files: Files, source: Path, target: Path, log_name: str, family: str) -> None:
    """Only a config that we resolved, and of that only the settings."""
    text = files.read_text(source)
    if not (version := re.match(r"# Resolved by mlperf-train (\S+)\. ", text)):
        return
    names = {"BENCHMARK", *import_module(f"mlperf_train.benchmarks.{family}.settings").SETTINGS.names()}
    with reading(source):
        exports = [word.partition("=") for word in shlex.split(text, comments=True)]
    lines = [f"export {name}={shlex.quote(value)}\n" for name, sign, value in exports if sign and name in names]
    target.write_text(config_header(version[1], family, log_name, target.name) + "".join(lines), encoding="utf-8")
