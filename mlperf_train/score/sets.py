"""Group runs into result sets and give each its olympic score."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean

from mlperf_logging.benchmark_meta import get_result_file_counts

from mlperf_train.errors import InputError, reading
from mlperf_train.mllog.reader import is_number
from mlperf_train.rules.facts import Tier, facts_of, tier_of
from mlperf_train.rules.findings import Finding
from mlperf_train.score.runs import Run, find_runs

_FEWEST_UNOFFICIAL_RUNS = 3
_DROPPED_AT_EACH_END = defaultdict(lambda: 1, unet3d=4)
_SAME_IN_EVERY_RUN = ("global_batch_size", "quality_target", "data_fingerprint")


@dataclass(frozen=True)
class ResultSet:
    path: Path
    benchmark: str
    runs: list[Run]
    findings: list[Finding]
    minutes_unscaled: float | None
    scaling_factor: float
    estimate_minutes: float | None

    @property
    def tier(self) -> Tier:
        return tier_of(self.benchmark)

    @property
    def ruleset(self) -> str | None:
        """As our own logs record it; other logs do not say."""
        return next((name for run in self.runs if isinstance(name := run.log.value("ruleset"), str)), None)

    @property
    def minutes(self) -> float | None:
        return None if self.minutes_unscaled is None else self.minutes_unscaled * self.scaling_factor

    @property
    def valid(self) -> bool:
        return self.minutes is not None


def score_paths(paths: Sequence[Path]) -> list[ResultSet]:
    """One set for each benchmark in each folder."""
    folders: dict[Path, list[Run]] = defaultdict(list)
    for run in find_runs(paths):
        folders[run.log.path.parent].append(run)
    sets = []
    for folder, runs in folders.items():
        names = list(dict.fromkeys(run.benchmark for run in runs if run.benchmark))
        # A run that died before it named its benchmark still counts against the folder's set.
        default = names[0] if len(names) == 1 else "unknown"
        groups: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            groups[run.benchmark or default].append(run)
        if any(run.log.records for run in runs):
            sets += [_score_set(folder, name, group) for name, group in groups.items()]
    if not sets:
        raise InputError(f"there is no :::MLLOG record in {', '.join(map(str, paths))}")
    return sets


def olympic_mean(minutes: Sequence[float], dropped: int = 1) -> float:
    return fmean(sorted(minutes)[dropped:-dropped])


def _score_set(folder: Path, benchmark: str, runs: list[Run]) -> ResultSet:
    errors = list(_mixed_or_copied(runs))
    required = _required_runs(benchmark, len(runs))
    minutes = estimate = None
    if required is None:
        errors.append(_set_error("benchmark", f"{benchmark!r} is not a benchmark with a known number of runs"))
    elif len(runs) < required:
        finished = [run.scored_minutes for run in runs if math.isfinite(run.scored_minutes)]
        if finished and not errors:
            estimate = olympic_mean(finished) if len(finished) > 2 else fmean(finished)
        errors.append(_set_error("run-count", f"a score needs {required} runs, and there are {len(runs)}"))
    else:
        minutes = _median_window(runs, required, _DROPPED_AT_EACH_END[benchmark])
        if math.isinf(minutes):
            failed = ", ".join(run.log.path.name for run in runs if math.isinf(run.scored_minutes))
            errors.append(_set_error("failed-runs", f"too many runs missed the target or broke a rule: {failed}"))
    findings = [finding for run in runs for finding in _run_findings(run)] + errors
    return ResultSet(folder, benchmark, runs, findings, None if errors else minutes, _scaling_factor(folder), estimate)


def _required_runs(benchmark: str, found: int) -> int | None:
    if facts_of(benchmark) and tier_of(benchmark) != "official":
        return max(found, _FEWEST_UNOFFICIAL_RUNS)
    return get_result_file_counts("training").get(benchmark)


def _median_window(runs: list[Run], size: int, dropped: int) -> float:
    """With more runs than needed, the rules forbid picking: they take the median of all consecutive windows."""
    minutes = [run.scored_minutes for run in sorted(runs, key=lambda run: run.launched_ms)]
    scores = sorted(olympic_mean(minutes[first : first + size], dropped) for first in range(len(runs) - size + 1))
    return scores[len(scores) // 2]


def _run_findings(run: Run) -> Iterator[Finding]:
    yield from run.breaches
    if not run.converged:
        stop = run.log.first("run_stop")
        reason = f" ({stop.metadata['reason']})" if stop and "reason" in stop.metadata else ""
        message = f"the run is {run.status}{reason} and counts as the slowest"
        yield Finding("warning", "not-converged", str(run.log.path), stop.line if stop else None, message)


def _mixed_or_copied(runs: list[Run]) -> Iterator[Finding]:
    # A fingerprint from before `prepare` has verified the data is of another kind than one from after.
    kinds: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for key, run in product(_SAME_IN_EVERY_RUN, runs):
        if record := run.log.first(key):
            kinds[key, record.metadata.get("verified") is True][repr(record.value)] = run.log.path.name
    for (key, _), examples in kinds.items():
        if len(examples) > 1:
            found = ", ".join(f"{value} in {name}" for value, name in examples.items())
            yield _set_error("mixed-runs", f"the runs differ in {key}: {found}")
    seen: dict[tuple[str, str], Run] = {}
    for run in runs:
        seeds, start = [record.value for record in run.log.all("seed")], run.log.first("run_start")
        marks = {"seed": seeds, "run_start time": start.time_ms if start and not seeds else None}
        for what, mark in marks.items():
            if mark and (twin := seen.setdefault((what, repr(mark)), run)) is not run:
                yield _set_error("repeated-run", f"{twin.log.path.name} and {run.log.path.name} have the same {what}")


def _scaling_factor(folder: Path) -> float:
    path = folder / "scaling.json"
    if not path.exists():
        return 1.0
    with reading(path):
        content = json.loads(path.read_bytes())
    factor = content.get("scaling_factor") if isinstance(content, dict) else None
    if not (is_number(factor) and factor > 0):
        raise InputError(f"{path} needs a scaling_factor above 0")
    return factor


def _set_error(rule: str, message: str) -> Finding:
    return Finding("error", rule, None, None, message)
