"""Pick out the results of `qualify` and `bench` from the files that were found. What remains is read as logs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.score.inputs.bench import BenchResult, read_bench
from mlperf_train.score.inputs.discovery import Folder
from mlperf_train.score.inputs.files import absolute
from mlperf_train.score.inputs.skipped import skip
from mlperf_train.score.qualification.files import read_qualification
from mlperf_train.score.qualification.result import FILE_NAME, Qualification
from mlperf_train.score.qualification.text import outcome

_HEAD_BYTES = 200
_QUALIFICATION = re.compile(rb'\{\s*"passed":\s*\w+,\s*"stages"')


def take_qualifications(folders: Sequence[Folder]) -> dict[Path, Qualification]:
    """Read each result and remove its file from the folder. A damaged one is an error, since it may be the latest."""
    found = {}
    for folder in folders:
        for name in sorted(folder.named | folder.found):
            path = folder.path / name
            if name == FILE_NAME or (name.lower().endswith(".json") and _QUALIFICATION.search(_head(folder, name))):
                found[folder.path if name == FILE_NAME else path] = read_qualification(path, folder.files)
                folder.named.discard(name)
                folder.found.discard(name)
    return found


def take_benches(folders: Sequence[Folder]) -> list[BenchResult]:
    """Do the same for `bench`. A file must be named on the command line or end in .json, so no log is read twice."""
    found = []
    for folder in folders:
        for name in sorted(folder.named | {name for name in folder.found if name.lower().endswith(".json")}):
            try:
                if (bench := read_bench(folder.path / name)) is None:
                    continue
                found.append(bench)
            except InputError as error:
                if name in folder.named:
                    raise
                skip(folder.path / name, str(error).removeprefix(f"cannot read {folder.path / name}: "))
            folder.named.discard(name)
            folder.found.discard(name)
    return found


def short_name(path: Path, paths: Sequence[Path]) -> str:
    """Hide the folders above the given PATH, since a report is meant to be shared."""
    place = absolute(path)
    top = min(filter(place.is_relative_to, [place, *map(absolute, paths)]), key=lambda top: len(top.parts))
    return str(place.relative_to(top.parent))


def explanation(folders: Sequence[Folder]) -> str | None:
    """Say what the files are, for a user who asked for a score and gave no logs."""
    for path, result in take_qualifications(folders).items():
        what = f"a result of `mlperf-train qualify` (verdict: {outcome(result)})"
        return f"{path} is {what}, and has no log to score; `mlperf-score report` shows it"
    for bench in take_benches(folders):
        what = "a result of `mlperf-train bench`"
        return f"{bench.path} is {what}, and has no log to score; `mlperf-score accept`, `compare` and `report` take it"
    return None


def _head(folder: Folder, name: str) -> bytes:
    with suppress(OSError), folder.files.open(folder.path / name) as file:
        return file.read(_HEAD_BYTES).replace(b"\0", b"")  # PowerShell's `>` writes UTF-16.
    return b""
