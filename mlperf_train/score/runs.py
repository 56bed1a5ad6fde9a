"""Find the runs under a path, and judge each one alone."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.mllog.reader import Log, read_log
from mlperf_train.rules.common import check_log
from mlperf_train.rules.findings import Finding


@dataclass(frozen=True)
class Run:
    log: Log
    breaches: list[Finding]

    @property
    def benchmark(self) -> str | None:
        name = self.log.value("submission_benchmark")
        return name if isinstance(name, str) and name else None

    @property
    def minutes(self) -> float | None:
        start, stop = self.log.first("run_start"), self.log.first("run_stop")
        return (stop.time_ms - start.time_ms) / 60_000 if start and stop and stop.time_ms > start.time_ms else None

    @property
    def launched_ms(self) -> float:
        start = self.log.first("run_start") or self.log.first("init_start")
        return start.time_ms if start else 0

    @property
    def status(self) -> str:
        stop = self.log.first("run_stop")
        return str(stop.metadata.get("status", "no status")) if stop else "unfinished"

    @property
    def converged(self) -> bool:
        return self.status == "success"

    @property
    def compliant(self) -> bool:
        return not self.breaches

    @property
    def scored_minutes(self) -> float:
        """A run that missed its target or broke a rule counts as the slowest."""
        return self.minutes if self.minutes and self.converged and self.compliant else float("inf")


def find_runs(paths: Iterable[Path]) -> list[Run]:
    files = {file.resolve(): file for path in paths for file in _log_files(path)}  # A file named twice is one run.
    logs = [read_log(file) for file in files.values()]
    return [Run(log, check_log(log)) for log in logs]


def _log_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = sorted(_walk(path), key=lambda file: (file.parent, len(file.name), file.name))
    if not files:
        raise InputError(f"{path} holds no result_*.txt log")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names if fnmatchcase(name.lower(), "result_*.txt"))
