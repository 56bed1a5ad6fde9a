"""Write the folder of a qualification, and read it back."""

import json
import math
from dataclasses import is_dataclass
from pathlib import Path

import msgspec

from mlperf_train.errors import InputError, reading
from mlperf_train.host.writing import write_file
from mlperf_train.score.inputs.files import Files
from mlperf_train.score.qualification.junit import as_junit
from mlperf_train.score.qualification.result import FILE_NAME, Qualification

JUNIT_NAME = "junit.xml"
PAGE_NAME = "report.html"
_MAX_BYTES = 200 * 10**6


class NotAQualification(InputError):
    """The file is valid JSON of another kind."""


def write_qualification(result: Qualification, folder: Path) -> None:
    """Write or replace each file atomically. The JSON comes first, since the others can be made from it."""
    write_file(folder / FILE_NAME, f"{as_json(result)}\n".encode())
    write_file(folder / JUNIT_NAME, f"{as_junit(result)}\n".encode())
    from mlperf_train.score.report.page import render  # Reading needs no Matplotlib.

    write_file(folder / PAGE_NAME, render(qualifications=[("", result)]))


def as_json(result: Qualification) -> str:
    return json.dumps(_plain(result), indent=2, default=str)


def _plain(value: object) -> object:
    """JSON has no NaN or infinity, which a faulty device may produce, so they become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    fields = vars(value) if is_dataclass(value) else value
    return {name: _plain(part) for name, part in fields.items()} if isinstance(fields, dict) else value


def read_qualification(folder: Path, files: Files | None = None) -> Qualification:
    """`folder` may also be the JSON file itself, under any name. `files` may be an archive that holds it."""
    with reading(folder):
        path = folder / FILE_NAME if folder.is_dir() else folder
        if path != folder and not path.exists():
            raise InputError(f"{folder} has no {FILE_NAME}; expected a folder that `mlperf-train qualify` wrote")
    with reading(path), (files or Files()).open(path) as file:
        if len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
            raise ValueError("it is larger than 200 MB")
        try:
            stored = json.loads(content)
        except ValueError as error:
            raise ValueError(f"it is cut off, or is not JSON ({error})") from None
        version = stored.get("format") if isinstance(stored, dict) else None
        if type(version) is int and version > Qualification.format:
            raise ValueError(f"it has format {version}, from a later release; upgrade mlperf-train")
        if not (isinstance(stored, dict) and "stages" in stored):
            raise NotAQualification(f"{path} is not a result of `mlperf-train qualify`")
        return msgspec.convert(stored, Qualification, strict=False)  # Lax, so that "nan" is a number again.
