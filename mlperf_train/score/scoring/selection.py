"""Choose the runs that make a score, or explain why a set has none."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from mlperf_train.rules.convergence import olympic_mean
from mlperf_train.rules.findings import NO_SCORE, Finding, error, listed
from mlperf_train.rules.goals import tier_of_runs
from mlperf_train.rules.rulesets import dropped_at_each_end
from mlperf_train.score.scoring.runs import Run, Standing, scored_minutes


@dataclass(frozen=True)
class Window:
    """A series of consecutive runs, as many as a score needs."""

    first: Path
    last: Path
    minutes: float | None  # Its raw score, if it has one.
    taken: bool = False


@dataclass(frozen=True)
class Choice:
    judged: list[Run] = field(default_factory=list)  # The runs that form one result.
    standings: dict[Path, Standing] = field(default_factory=dict)  # By each run's file. Empty if there is no score.
    windows: list[Window] = field(default_factory=list)
    shortfall: list[Finding] = field(default_factory=list)  # Why there is no score.


def can_be_scored(runs: Sequence[Run], set_findings: list[Finding]) -> bool:
    findings = set_findings + [finding for run in runs for finding in run.findings]
    return not any(finding.effect == NO_SCORE for finding in findings)


def choose_runs(runs: list[Run], benchmark: str, required: int, weak_scaling: bool) -> Choice:
    if len(runs) < required:
        message = f"a score needs {required} runs, and there {'is 1' if len(runs) == 1 else f'are {len(runs)}'}"
        return Choice(shortfall=[error("run-count", None, None, message, NO_SCORE)])
    dropped = dropped_at_each_end(benchmark) if len(runs) > 2 else 0  # A user's benchmark may ask for fewer runs.
    allowed = len(runs) - required if weak_scaling else dropped
    windowed = tier_of_runs(benchmark) == "official" and not weak_scaling
    judged, windows = _median_window(runs, required, allowed) if windowed else (runs, [])
    if len(judged) - len(good_runs(judged)) > allowed:
        return Choice(judged, {}, windows, [_failed_runs(judged, allowed)])
    return Choice(judged, count_good_runs(runs) if weak_scaling else _olympic_standings(runs, judged, allowed), windows)


def count_good_runs(runs: Sequence[Run]) -> dict[Path, Standing]:
    """Return the standings for a score in which every good run counts: by weak scaling, or by throughput."""
    return {run.file: "counted" if math.isfinite(scored_minutes(run)) else "left out" for run in runs}


def _olympic_standings(runs: Sequence[Run], judged: Sequence[Run], dropped: int) -> dict[Path, Standing]:
    ranked = [run.file for run in sorted(judged, key=scored_minutes)]
    standings: dict[Path, Standing] = {run.file: "outside the median window" for run in runs}
    standings |= dict.fromkeys(ranked, "counted")
    standings |= dict.fromkeys(ranked[:dropped], "dropped as the fastest")
    standings |= dict.fromkeys(ranked[len(ranked) - dropped :], "dropped as the slowest")
    return standings


def estimate(runs: Sequence[Run]) -> float | None:
    minutes = [scored_minutes(run) for run in good_runs(runs)]
    return None if not minutes else olympic_mean(minutes) if len(minutes) > 2 else fmean(minutes)


def _median_window(runs: Sequence[Run], size: int, dropped: int) -> tuple[list[Run], list[Window]]:
    """Return the median window's runs, and all windows. The rules forbid picking among more runs than needed."""
    launched = sorted(runs, key=lambda run: run.start_ms or 0)
    minutes = [scored_minutes(run) for run in launched]
    scores = [olympic_mean(minutes[first : first + size], dropped) for first in range(len(runs) - size + 1)]
    median = sorted(range(len(scores)), key=scores.__getitem__)[len(scores) // 2]
    windows = [
        Window(launched[first].file, launched[first + size - 1].file, score if math.isfinite(score) else None)
        for first, score in enumerate(scores)
    ]
    windows[median] = replace(windows[median], taken=True)
    return launched[median : median + size], windows if len(windows) > 1 else []


def good_runs(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if math.isfinite(scored_minutes(run))]


def _failed_runs(runs: Sequence[Run], allowed: int) -> Finding:
    causes = defaultdict(list)
    for run in runs:
        if math.isinf(scored_minutes(run)):
            rules = {finding.rule for finding in run.findings}
            missed = "did not converge" if "not-converged" in rules else "broke a rule"
            causes["damaged" if "damaged-record" in rules else missed].append(run.file.name)
    found = "; ".join(f"{cause}: {listed(names)}" for cause, names in causes.items())
    message = f"{sum(map(len, causes.values()))} runs do not count ({found}); expected at most {allowed}"
    return error("failed-runs", None, None, message, NO_SCORE)
