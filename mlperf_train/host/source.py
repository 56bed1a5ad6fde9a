"""Read the package's own source, for the digest that a run logs and the copy that a submission holds.

A clone also holds its user's configs, logs and notes, so files are chosen by an allow list. Later releases must find
the same digest for an earlier one's code, so no name may leave `_DATA` or `_EXTRAS`.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from mlperf_train.errors import reading

PACKAGE = Path(__file__).parents[1]
DIGEST_KEY = "source_digest"

_CODE = re.compile(r"\w+\.(py|c)", re.ASCII)
_DATA = ("backends/hpu/autocast/bf16.txt", "backends/hpu/autocast/fp32.txt")
# These are copied but not digested: no rank reads them, and sbatch may have run another copy of a script.
_EXTRAS = (
    *("slurm/run.sub", "slurm/prepare.sub", "slurm/qualify.sub", "slurm/sweep.sub", "slurm/run_and_time.sh"),
    *("configs/mlperf_train_reset.sh", "score/published/table.json", "score/report/page.html", "py.typed"),
    *("score/qualification/run.html", "score/qualification/trend.html"),
    *("commands/new/benchmark.py.txt", "commands/new/pyproject.toml.txt", "commands/new/readme.txt"),
)
_README = "README.md"
_LIST = re.compile(r"\w+_(md5|classes)\.txt", re.ASCII)  # A benchmark's published checksums or names of classes.

_SECRET_NAME = rb"(?i:token|secret|password|api_key|access_key)"
_TOKEN = re.compile(
    rb"\b(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|\beyJ[\w-]{10,}\.[\w.-]{10,}|(?<=://)[\w.%-]+:[\w.%-]+(?=@)"
)
_IN_CODE = re.compile(rb"(%s[\"'\]]*\s*[=:]\s*[\"'])(?=[\w./+=-]*\d)[\w./+=-]{16,}" % _SECRET_NAME)
_IN_SCRIPT = re.compile(rb"(%s\w*=)(?:'[^'\n]+'|\"[^\"$\n]+\"|[^\s'\"$]+)" % _SECRET_NAME)

_Entries = Callable[[Path], Collection[str]]


def _entries(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)  # noqa: PTH208
    return []


def read_source(
    package: Path, entries: _Entries = _entries, read: Callable[[Path], bytes] = Path.read_bytes
) -> dict[str, bytes]:
    """Return the content of each file by its path in the package. `entries` and `read` may look into an archive."""
    with reading(f"the code in {package}"):
        paths = [package / name for name in _DATA + _EXTRAS]
        paths = [*_modules(package, entries), *(path for path in paths if path.name in entries(path.parent))]
        return {path.relative_to(package).as_posix(): read(path) for path in sorted(paths)}


def _modules(folder: Path, entries: _Entries) -> Iterator[Path]:
    if "__init__.py" in (names := entries(folder)):
        for name in names:
            if name.isidentifier():
                yield from _modules(folder / name, entries)
            elif _CODE.fullmatch(name) or _LIST.fullmatch(name) or name == _README:
                yield folder / name


def without_secrets(name: str, content: bytes) -> bytes:
    """Replace the tokens and passwords that a user may have typed into a file."""
    assignment = _IN_SCRIPT if name.endswith((".sh", ".sub")) else _IN_CODE
    return assignment.sub(rb"\1withheld", _TOKEN.sub(b"withheld", content))


def source_digest(source: Mapping[str, bytes]) -> str:
    """A copy has the same digest, even with its secrets withheld or with the line ends of another system."""
    digest = hashlib.sha256()
    for name in sorted(source):
        if name not in _EXTRAS and not name.endswith(_README):
            content = without_secrets(name, source[name].replace(b"\r\n", b"\n"))
            digest.update(b"%s %d\n%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


@cache
def running_digest() -> str:
    """Read the files only once, since an edit during a series of runs does not change the modules in memory."""
    return source_digest(read_source(PACKAGE))
