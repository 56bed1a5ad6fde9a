"""Rank the points of a sweep with the scorer. The fields of `Ranking` are those of `sweep --json`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from mlperf_train.commands.sweep.record import Point
from mlperf_train.commands.sweep.training import finished_logs
from mlperf_train.mllog.attempts import without_lost_time
from mlperf_train.rules.convergence import t_quantile
from mlperf_train.rules.findings import NO_SCORE
from mlperf_train.score.compare.speedup import CONFIDENCE, compare
from mlperf_train.score.entries import Entry, entry_of
from mlperf_train.score.results import ResultSet
from mlperf_train.score.sets import groups_under, result_set

_OF_NUMBERS = ("run-count", "failed-runs")  # The ranking itself shows how many runs there are.


@dataclass
class Standing:
    values: dict[str, str]
    folder: str
    runs: int
    forbidden: list[str] | None  # Why the closed division forbids the point. None if no division applies.
    finished: int = 0
    succeeded: int = 0
    resumed: int = 0  # The runs that continued from a checkpoint. The time that they lost is left out.
    rank: int | None = None  # None if the point has no time.
    minutes: float | None = None
    samples_per_second: float | None = None
    interval: tuple[float, float] | None = None  # For the figure by which the points are ranked.
    valid: bool = False  # Whether the figure is a score. Otherwise it is an estimate from the runs that succeeded.
    tied_with: list[int] = field(default_factory=list)  # The ranks from which it cannot be told apart.
    remark: str | None = None

    @property
    def unreliable(self) -> bool:
        """An estimate leaves out the failed runs, and so flatters the point."""
        return not self.valid and self.succeeded < self.finished


@dataclass
class Ranking:
    benchmark: str
    folder: str
    ranked_by: str  # It is "minutes" or "samples_per_second".
    points: list[Standing]
    best_config: str | None = None
    best_closed_config: str | None = None  # Only if the closed division forbids the best point, and allows another.

    @property
    def ranked(self) -> list[Standing]:
        return [point for point in self.points if point.rank]


def rank(folder: Path, benchmark: str, points: Sequence[Point], has_target: bool) -> Ranking:
    ranked_by = "minutes" if has_target else "samples_per_second"
    judged = [_judge(folder / point.folder, point, ranked_by) for point in points]
    timed = [(standing, entry) for standing, entry in judged if entry]
    timed.sort(key=lambda each: (each[0].unreliable, getattr(each[0], ranked_by) * (1 if has_target else -1)))
    for number, (standing, _) in enumerate(timed, start=1):
        standing.rank = number
    for (first, (a, entry_a)), (second, (b, entry_b)) in combinations(enumerate(timed, start=1), 2):
        ratio = compare(entry_a, entry_b).interval
        if ratio is None or ratio[0] <= 1 <= ratio[1]:
            a.tied_with.append(second)
            b.tied_with.append(first)
    standings = [standing for standing, _ in timed] + [standing for standing, entry in judged if not entry]
    return Ranking(benchmark, str(folder), ranked_by, standings)


def _judge(logdir: Path, point: Point, ranked_by: str) -> tuple[Standing, Entry | None]:
    logs = finished_logs(logdir)
    standing = Standing(point.values, str(logdir), max(point.runs, len(logs)), point.forbidden, len(logs))
    if not logs:
        return standing, None
    groups = list(groups_under(list(logs)))
    standing.resumed = sum(bool(log.interruptions) for group in groups for log in group.logs)
    # How long a killed run waited for its next command says nothing about its settings.
    unbroken = (replace(group, logs=list(map(without_lost_time, group.logs))) for group in groups)
    result, *others = (result_set(group, version=None, strict=False) for group in unbroken)
    standing.succeeded = sum(run.converged for each in (result, *others) for run in each.runs)
    if standing.forbidden == []:
        standing.forbidden = _breaches_in_the_logs(result)
    entry = entry_of(result)
    if others:
        standing.remark = f"its logs are of both {result.benchmark} and {others[0].benchmark}"
    elif not (entry.minutes and (figure := getattr(entry, ranked_by))):
        reasons = (each.message for each in result.findings if each.effect == NO_SCORE and each.rule != "run-count")
        standing.remark = next(reasons, "its runs cannot be timed") if standing.succeeded else "no run succeeded"
    else:
        standing.minutes, standing.samples_per_second = entry.minutes, entry.samples_per_second
        standing.valid, standing.interval = entry.valid, _interval(figure, entry)
        standing.remark = "too many runs failed, so it ranks after the others" if standing.unreliable else None
        return standing, entry
    return standing, None


def _breaches_in_the_logs(result: ResultSet) -> list[str]:
    """The point was checked before it ran, perhaps on a machine without its data."""
    if result.tier != "official" or result.division != "closed":
        return [f"its runs are logged as {result.benchmark}, in the {result.division} division"]
    errors = (each for each in result.findings if each.severity == "error" and each.rule not in _OF_NUMBERS)
    return list(dict.fromkeys(finding.message for finding in errors))


def _interval(figure: float, entry: Entry) -> tuple[float, float] | None:
    """Return Student's interval, computed on logarithms as that of `compare` is."""
    if entry.deviation is None:
        return None
    margin = math.exp(t_quantile(entry.runs - 1, (1 + CONFIDENCE) / 2) * entry.deviation / math.sqrt(entry.runs))
    return figure / margin, figure * margin
