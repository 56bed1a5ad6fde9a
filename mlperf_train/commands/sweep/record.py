"""The file sweep.json, which lets a later command continue a sweep and tells a Slurm task what to train."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from mlperf_train.errors import InputError, reading
from mlperf_train.host.writing import write_file

FORMAT = 1
RECORD_NAME = "sweep.json"


@dataclass
class Point:
    folder: str  # Its name in the sweep's folder.
    values: dict[str, str]
    settings: dict[str, str]  # All that must stay the same between its runs.
    forbidden: list[str] | None  # Why the closed division forbids it. None if no division applies.
    runs: int = 0
    config: str = ""  # The name of its config, in its folder.
    save_dir: str = ""
    checkpoint_dir: str = ""


@dataclass
class Record:
    benchmark: str  # What a command line must say to find it.
    seed: int  # Run k of every point has this seed plus k, so a log's seed tells which run it is.
    points: list[Point] = field(default_factory=list)
    submitted: bool = False  # Whether Slurm tasks may refer to the points by their positions.


def read_record(folder: Path) -> Record | None:
    if not (path := folder / RECORD_NAME).exists():
        return None
    with reading(path):
        content = json.loads(path.read_bytes())
        if (found := content.get("format")) != FORMAT:
            raise InputError(f"{path} has the format {found}, and this release of mlperf-train reads only {FORMAT}")
        record = msgspec.convert(content, Record)
        if any("/" in point.folder or "=" not in point.folder for point in record.points):
            raise ValueError("a point's folder is not one that `sweep` names")
        return record


def write_record(folder: Path, record: Record) -> None:
    write_file(folder / RECORD_NAME, f"{json.dumps({'format': FORMAT} | asdict(record), indent=1)}\n".encode())
