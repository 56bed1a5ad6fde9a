"""Find the logs of runs under some paths, one folder at a time. A log that joins no set is reported with the reason."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from mlperf_train.config.resolved import Resolved, parse_resolved
from mlperf_train.errors import InputError, reading
from mlperf_train.mllog.attempts import joined
from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import Finding, warning
from mlperf_train.rules.goals import runs_needed
from mlperf_train.rules.rulesets import BENCHMARK_ALIASES, rulesets_of
from mlperf_train.score.inputs import log_files
from mlperf_train.score.inputs.files import ARCHIVE_SUFFIXES, Archive, Files, absolute
from mlperf_train.score.inputs.log_files import NotARun, is_result, quotes_records, read_run
from mlperf_train.score.inputs.skipped import skip

_TRIAL_OUTPUT = re.compile(r"job_[\d-]+_trial_\d+\.out")  # run.sub writes the ranks' output here, beside the log.
_TOOL_FOLDERS = {".git", "__pycache__", "node_modules", "site-packages"}
_POWER_LOGS = ("node_", "sw_")


@dataclass
class Folder:
    files: Files
    path: Path
    named: set[str] = field(default_factory=set)  # Files given on the command line.
    found: set[str] = field(default_factory=set)
    excluded: dict[str, str] = field(default_factory=dict)  # Files that count only if named, with the reason.


@dataclass
class Group:
    """The runs of one benchmark in one folder."""

    files: Files
    path: Path
    benchmark: str
    logs: list[Log]
    skipped: dict[Path, str]  # Each file that was left out of this set, with the reason.
    configs: dict[Path, Resolved]  # The resolved configs of our own runs, by log path.
    published: bool = False  # Known to be a result that MLCommons has accepted.

    @cached_property
    def submitter_folder(self) -> Path | None:
        return submission_root(self.files, self.path)

    @property
    def skipped_findings(self) -> list[Finding]:
        return [warning("skipped-file", path, None, f"skipped: {why}") for path, why in self.skipped.items()]


def find_folders(paths: Iterable[Path]) -> list[Folder]:
    folders: dict[Path, Folder] = {}
    links: list[Path] = []

    def folder_at(files: Files, path: Path) -> Folder:
        return folders.setdefault(path.resolve(), Folder(files, path))

    for path in paths:
        with reading(path):
            if not path.exists():
                raise InputError(f"{path} does not exist")
            if path.is_dir():
                next(path.iterdir(), None)  # Raise for an unreadable folder, which would otherwise look empty.
            elif not path.name.lower().endswith(ARCHIVE_SUFFIXES):
                folder_at(Files(), path.parent).named.add(path.name)
                continue
        files = Files() if path.is_dir() else Archive(path)
        for parent, names, why in _walk(files, path, links):
            _add_files(folder_at(files, parent), names, why)
    for link in links:
        if Path(os.path.realpath(link)) not in folders:
            skip(link, "a link to a folder is not followed; give it as a PATH")
    return list(folders.values())


def submission_root(files: Files, folder: Path) -> Path | None:
    """Return the submitter's folder, if `folder` lies under its `results`."""
    roots = (parent.parent for parent in absolute(folder).parents[:4] if parent.name == "results")
    return next((root for root in roots if "systems" in files.listing(root).folders), None)


def read_groups(folder: Folder) -> Iterator[Group]:
    names = sorted(folder.named | folder.found, key=_natural_sort_key)
    read = {name: read_run(folder.files, folder.path / name, name in folder.named) for name in names}
    logs = [log for log in read.values() if isinstance(log, Log)]
    by_folder = BENCHMARK_ALIASES.get(name := absolute(folder.path).name, name)
    if not (any(log.records or log.damage for log in logs) or rulesets_of(by_folder)):
        read |= {log.path.name: NotARun("it has no :::MLLOG record") for log in logs}
        logs = []
    unusable = dict(_unusable_files(folder, read, logs))
    benchmarks = list(dict.fromkeys(filter(None, map(_benchmark, logs))))
    # A run that died before it named its benchmark still counts against the folder's set.
    default = benchmarks[0] if len(benchmarks) == 1 else by_folder if rulesets_of(by_folder) else "unknown"
    groups: dict[str, list[Log]] = defaultdict(list)
    for log in logs:
        groups[_benchmark(log) or default].append(log)
    for benchmark, group in groups.items():
        required = runs_needed(group, benchmark)
        skipped = dict(_redundant_logs(folder, group, required))
        runs = [joined(log) for log in group if log.path not in skipped]
        if len(runs) < required:  # These files may be the missing runs.
            skipped |= unusable
            unusable = {}
        yield Group(folder.files, folder.path, benchmark, runs, skipped, dict(_resolved_configs(folder, runs)))
    for path, why in (*unusable.items(), *_excluded_runs(folder, logs)):
        skip(path, why)


def _walk(files: Files, top: Path, links: list[Path]) -> Iterator[tuple[Path, list[str], str | None]]:
    """Yield each folder, its files, and any reason to exclude them. Links to folders are added to `links`."""
    pending: list[tuple[Path, str | None]] = [(top, None)]
    while pending:
        path, why = pending.pop()
        listing = files.listing(path)
        if listing.failure:
            skip(path, listing.failure)
        submission = not why and {"results", "systems"} <= set(listing.folders)
        if submission:  # A submission's code may contain logs that are not results.
            why = "it lies outside the submission's results/"
        elif not why:
            links += (path / name for name in listing.links if not name.startswith("."))
            for name, problem in listing.unreadable.items():
                if not (name.startswith(".") or quotes_records(name)):
                    skip(path / name, problem)
        yield path, listing.files, why
        is_set = not why and any(map(is_result, listing.files)) and submission_root(files, path) is not None
        for name in sorted(set(listing.folders) - _TOOL_FOLDERS, key=_natural_sort_key, reverse=True):
            reason = None if submission and name == "results" else why or _exclusion_reason(name, is_set)
            pending.append((path / name, reason))


def _exclusion_reason(folder: str, below_set: bool) -> str | None:
    if folder.startswith("."):
        return "it lies in a hidden folder"
    if folder == "power":
        return "it lies in power/, which is for power logs"
    if folder == "pruned_results" or (below_set and not rulesets_of(folder)):
        return "it lies in a folder of discarded runs"
    return None


def _add_files(folder: Folder, names: list[str], why: str | None) -> None:
    for name in names:
        if why or name.startswith("."):
            power_log = name.lower().startswith(_POWER_LOGS) and "power" in folder.path.parts
            if log_files.may_be_log(name) and not (power_log or quotes_records(name)):
                folder.excluded[name] = why or "it is a hidden file"
        elif quotes_records(name):
            folder.excluded[name] = "its name is that of a script, a document or a checker's report"
        else:
            folder.found.add(name)


def _unusable_files(folder: Folder, read: dict[str, Log | NotARun], logs: list[Log]) -> Iterator[tuple[Path, str]]:
    """Yield the files that are not runs. A file without records is reported only if it is named like a log."""
    patterns = {_without_numbers(log.path.name) for log in logs}
    for name, found in read.items():
        if isinstance(found, Log) or quotes_records(name) or (found.blank and _TRIAL_OUTPUT.fullmatch(name)):
            continue
        like_a_log = log_files.is_job_output(name) or _without_numbers(name) in patterns
        if not found.blank or like_a_log or (log_files.has_log_suffix(name) and re.search(r"\d", name)):
            yield folder.path / name, found.reason


def _excluded_runs(folder: Folder, logs: list[Log]) -> Iterator[tuple[Path, str]]:
    """Yield the excluded files that look like runs. A report that only quotes the folder's own runs is left out."""
    known = set().union(*map(_times, logs))
    for name in sorted(folder.excluded.keys() - folder.named - folder.found, key=_natural_sort_key):
        try:
            log = read_run(folder.files, folder.path / name, named=False)
        except InputError:
            log = Log(folder.path / name)
        if isinstance(log, Log) and (is_result(name) or _times(log) - known):
            yield log.path, f"{folder.excluded[name]}; give it as a PATH"
        elif isinstance(log, NotARun) and not (log.blank or quotes_records(name)):
            yield folder.path / name, log.reason


def _redundant_logs(folder: Folder, logs: list[Log], required: int) -> Iterator[tuple[Path, str]]:
    """Yield logs not named result_*.txt that repeat a run, as a job's output does, or lie beside a complete set."""

    def precedence(log: Log) -> int:
        if log.path.name in folder.named or is_result(log.path.name):
            return 0
        return 2 if len(log.all("run_stop")) > 1 or log.path.name.startswith("slurm-") else 1

    owners = {marker: log for log in sorted(logs, key=precedence, reverse=True) for marker in _times(log)}
    complete = sum(is_result(log.path.name) for log in logs) >= required
    for log in filter(precedence, logs):
        earlier = (owners[marker] for marker in sorted(_times(log)) if precedence(owners[marker]) < precedence(log))
        if owner := next((owner for owner in earlier if _times(owner) <= _times(log)), None):
            message = f"it repeats the run in {owner.path.name}"
            starts = (record for record in log.all("run_start") if owners[record.key, record.time_ms] is log)
            if lines := ", ".join(str(record.line) for record in starts):
                message += f"; no other file has the run(s) that start on its line(s) {lines}"
            yield log.path, message
        elif complete:
            yield log.path, "the result_*.txt files beside it are a complete set"


def _resolved_configs(folder: Folder, logs: list[Log]) -> Iterator[tuple[Path, Resolved]]:
    """Yield the config that `mlperf-train run` stored beside each log. It must have the log's number and seed."""
    names = set(folder.files.listing(folder.path).files)
    for log in logs:
        if (name := f"config_{log_files.stem_of(log.path.name).lower().removeprefix('result_')}.sh") in names:
            with suppress(InputError, ValueError):
                config = parse_resolved(folder.files.read_text(folder.path / name))
                if config.settings.get("SEED") == str(log.value("seed")):
                    yield log.path, config


def _times(log: Log) -> set[tuple[str, float]]:
    return {(key, record.time_ms) for key in ("run_start", "run_stop") for record in log.all(key)}


def _benchmark(log: Log) -> str | None:
    name = log.value("submission_benchmark")
    return BENCHMARK_ALIASES.get(name, name) if isinstance(name, str) and name else None


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _natural_sort_key(name: str) -> list[tuple[int, str]]:
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"(\d+)", name))]
