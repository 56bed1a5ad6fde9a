"""Extract each run's quality as a function of samples and of time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.facts import facts_of
from mlperf_train.rules.qualities import evaluations
from mlperf_train.rules.rule_files import targets
from mlperf_train.rules.samples import positions_of
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.runs import Run
from mlperf_train.score.scoring.summary import usable_runs

Standing = Literal["counted", "dropped", "failed"]

_MAX_METRICS = 2
_MAX_POINTS = 120


class Point(NamedTuple):
    samples: float | None
    minutes: float | None
    quality: float


@dataclass
class Metric:
    name: str
    target: float | None
    runs: list[tuple[Standing, list[Point]]] = field(default_factory=list)


def standings(result: ResultSet) -> list[Standing]:
    """Classify each run for the charts. In a set without a score, no run is dropped."""
    usable = {run.file for run in usable_runs(result)}
    return [
        "failed" if run.file not in usable else "counted" if run.counted or not result.valid else "dropped"
        for run in result.runs
    ]


def metrics_of(result: ResultSet, logs: list[Log]) -> list[Metric]:
    wanted = targets(result.rules, result.benchmark) if result.rules else {}
    if several := next((value for log in logs if isinstance(value := log.value("quality_targets"), dict)), None):
        wanted = wanted or {name: value for name, value in several.items() if is_number(value)}
    if logged := [value for log in logs if is_number(value := log.value("quality_target"))]:
        wanted = wanted or {"": logged[0]}
    facts = facts_of(result.benchmark) or next(iter(result.goals), None)
    metrics: dict[str, Metric] = {}
    for run, log, standing in zip(result.runs, logs, standings(result), strict=True):
        curves = defaultdict(list)
        for name, point in _points(result, run, log):
            curves[name if name in wanted else ""].append(point)
        for name, points in curves.items():
            label = name or (facts.metric[:100] if facts else "quality")
            points.sort(key=lambda point: (point.samples or 0, point.minutes or 0))
            thinned = points[:: -(len(points) // _MAX_POINTS + 1)][::-1]
            metrics.setdefault(name, Metric(label, wanted.get(name))).runs.append((standing, thinned))
    return list(metrics.values())[:_MAX_METRICS]


def _points(result: ResultSet, run: Run, log: Log) -> Iterator[tuple[str, Point]]:
    positions, start = positions_of(log, result.benchmark, result.rules), log.first("run_start")
    records = evaluations(log)
    # Checkpoints may be evaluated long after run_stop. Plot those at the estimated time when they were saved.
    last = start and records and (max(record.time_ms for record in records) - start.time_ms) / 60_000
    pace = run.minutes / run.samples_to_converge if run.minutes and run.samples_to_converge else None
    evaluated_later = bool(last and run.minutes and last > 1.1 * run.minutes)
    for record in records:
        samples = positions.samples(record.metadata.get(positions.field))
        minutes = (record.time_ms - start.time_ms) / 60_000 if start and record.time_ms >= start.time_ms else None
        if evaluated_later:
            minutes = samples and pace and samples * pace
        for name, quality in _qualities(record).items():
            if is_number(quality):
                yield name, Point(samples, minutes, quality)


def _qualities(record: Record) -> dict[str, object]:
    return record.value if isinstance(record.value, dict) else {str(record.metadata.get("metric", "")): record.value}
