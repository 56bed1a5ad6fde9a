"""Find the logs of runs under some paths, one folder at a time."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from mlperf_train.errors import InputError, reading
from mlperf_train.mllog.records import Log
from mlperf_train.mllog.streams import COMPRESSED_SUFFIXES, text_chunks
from mlperf_train.rules.findings import Finding, warning
from mlperf_train.rules.rulesets import required_runs, rulesets_of
from mlperf_train.score.files import ARCHIVE_SUFFIXES, Archive, Files, absolute

_LOG_SUFFIXES = (".txt", ".log", ".out")
# Code and documents that quote records, and the checkers' own reports, which do too.
_NOT_A_LOG = re.compile(
    r"\.(py|ipynb|sh|sub|sbatch|md|rst|adoc|html|xml|ya?ml|csv|patch|diff)$|^readme|^compliance|checker"
)
_NOT_A_SET = {"power", "pruned_results", "__pycache__", "node_modules", "site-packages"}
_ALIASES = {"mask": "maskrcnn"}
_RUN_KEYS = ("submission_benchmark", "init_start", "run_start")


@dataclass
class Folder:
    files: Files
    path: Path
    named: set[str] = field(default_factory=set)  # On the command line.
    found: set[str] = field(default_factory=set)


@dataclass
class Group:
    """The runs of one benchmark in one folder."""

    files: Files
    path: Path
    benchmark: str
    logs: list[Log]
    skipped: list[Finding]


def find_folders(paths: Iterable[Path]) -> list[Folder]:
    folders: dict[Path, Folder] = {}

    def folder_at(files: Files, path: Path) -> Folder:
        return folders.setdefault(path.resolve(), Folder(files, path))

    for path in paths:
        with reading(path):
            if not path.exists():
                raise InputError(f"{path} does not exist")
            if path.is_dir():
                next(path.iterdir(), None)  # So that a closed folder is not called empty.
            elif not path.name.lower().endswith(ARCHIVE_SUFFIXES):
                folder_at(Files(), path.parent).named.add(path.name)
                continue
        files = Files() if path.is_dir() else Archive(path)
        for parent, names in _walk(files, path):
            folder_at(files, parent).found.update(names)
    return list(folders.values())


def submission_root(files: Files, folder: Path) -> Path | None:
    """The organisation's folder, if `folder` lies under its `results`."""
    roots = (parent.parent for parent in absolute(folder).parents[:4] if parent.name == "results")
    return next((root for root in roots if "systems" in files.listing(root).folders), None)


def stem_of(name: str) -> str:
    return Path(_uncompressed(name)).stem


def read_groups(folder: Folder) -> Iterator[Group]:
    read = {name: _read(folder, name) for name in sorted(folder.named | folder.found, key=_natural)}
    logs = [log for log in read.values() if log]
    by_folder = _ALIASES.get(name := absolute(folder.path).name, name)
    if not (any(log.records or log.damage for log in logs) or rulesets_of(by_folder)):
        return
    names = list(dict.fromkeys(filter(None, map(_benchmark, logs))))
    # A run that died before it named its benchmark still counts against the folder's set.
    default = names[0] if len(names) == 1 else by_folder if rulesets_of(by_folder) else "unknown"
    groups: dict[str, list[Log]] = defaultdict(list)
    for log in logs:
        groups[_benchmark(log) or default].append(log)
    for benchmark, group in groups.items():
        skipped = list(_bystanders(folder, group, required_runs(benchmark)))
        left_out = {finding.file for finding in skipped}
        runs = [log for log in group if str(log.path) not in left_out]
        if len(runs) < required_runs(benchmark):
            message = "skipped: it is not the log of a run; if its run died early, name it result_*.txt"
            blank = (name for name, log in read.items() if not log and name.lower().endswith((".log", ".out")))
            skipped += [warning("skipped-file", folder.path / name, None, message) for name in blank]
        yield Group(folder.files, folder.path, benchmark, runs, skipped)


def _walk(files: Files, top: Path) -> Iterator[tuple[Path, list[str]]]:
    pending = [top]
    while pending:
        path = pending.pop()
        folders, names, failure = files.listing(path)
        if failure:
            warnings.warn(f"skipped: cannot read {path}: {failure}", stacklevel=1)
        if {"results", "systems"} <= set(folders):  # A submission: its code holds logs that are no results.
            pending.append(path / "results")
            continue
        yield path, [name for name in names if not name.startswith(".")]
        below = [name for name in folders if name not in _NOT_A_SET and not name.startswith(".")]
        if any(map(_is_result, names)) and submission_root(files, path):
            below = [name for name in below if rulesets_of(name)]  # Other folders there hold discarded runs.
        pending += [path / name for name in sorted(below, key=_natural, reverse=True)]


def _read(folder: Folder, name: str) -> Log | None:
    """The file's log, if it is that of a run. A result_*.txt always is, though it be empty."""
    path, plain = folder.path / name, _uncompressed(name).lower()
    if _is_result(name):
        return folder.files.read_log(path)
    if name in folder.named:
        log = folder.files.read_log(path)
        return log if log.records or log.damage else None
    try:
        if not _NOT_A_LOG.search(plain) and (plain.endswith(_LOG_SUFFIXES) or _is_text(folder.files, path)):
            log = folder.files.read_log(path)
            return log if any(map(log.first, _RUN_KEYS)) else None
    except InputError as cause:
        if plain.endswith(_LOG_SUFFIXES):
            warnings.warn(f"skipped: {cause}", stacklevel=1)
    return None


def _is_text(files: Files, path: Path) -> bool:
    """Checkpoints and data sets are told from their start, and not read through."""
    with reading(path), files.open(path) as file, closing(text_chunks(file)) as chunks:
        return b"\0" not in next(chunks, b"")


def _bystanders(folder: Folder, logs: list[Log], required: int) -> Iterator[Finding]:
    """Logs with other names that repeat a run, as a job's whole output does, or lie beside a complete set."""

    def standing(log: Log) -> int:
        if log.path.name in folder.named or _is_result(log.path.name):
            return 0
        return 2 if len(log.all("run_stop")) > 1 or log.path.name.startswith("slurm-") else 1

    def times(log: Log) -> set[tuple[str, float]]:
        return {(key, record.time_ms) for key in ("run_start", "run_stop") for record in log.all(key)}

    owners = {moment: log for log in sorted(logs, key=standing, reverse=True) for moment in times(log)}
    complete = sum(_is_result(log.path.name) for log in logs) >= required
    for log in filter(standing, logs):
        earlier = (owners[moment] for moment in sorted(times(log)) if standing(owners[moment]) < standing(log))
        if owner := next((owner for owner in earlier if times(owner) <= times(log)), None):
            yield warning("skipped-file", log.path, None, f"skipped: it repeats the run in {owner.path.name}")
        elif complete:
            yield warning("skipped-file", log.path, None, "skipped: the result_*.txt files beside it are a whole set")


def _benchmark(log: Log) -> str | None:
    name = log.value("submission_benchmark")
    return _ALIASES.get(name, name) if isinstance(name, str) and name else None


def _uncompressed(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(COMPRESSED_SUFFIXES) else name


def _is_result(name: str) -> bool:
    plain = _uncompressed(name).lower()
    return plain.startswith("result_") and plain.endswith(".txt")


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"(\d+)", name))]
