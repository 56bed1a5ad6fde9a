"""Which runs make a score, and what keeps a set from having one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean

from mlperf_train.mllog.records import Log, Record
from mlperf_train.rules.convergence import olympic_mean
from mlperf_train.rules.facts import tier_of
from mlperf_train.rules.findings import NO_SCORE, UNCHANGED, Finding, error, shown
from mlperf_train.rules.rulesets import dropped_at_each_end, required_runs
from mlperf_train.score.runs import Run, scored_minutes

_SAME_IN_EVERY_RUN = ("global_batch_size", "quality_target", "data_fingerprint", "submission_division")
_FILES_NAMED = 10


def choose_runs(runs: list[Run], benchmark: str, weak_scaling: bool) -> tuple[list[Run], list[Run], list[Finding]]:
    """The runs that are judged together, those of them whose times count, and why none does."""
    required = required_runs(benchmark)
    if len(runs) < required:
        message = f"a score needs {required} runs, and there {'is 1' if len(runs) == 1 else f'are {len(runs)}'}"
        return [], [], [error("run-count", None, None, message, NO_SCORE)]
    if weak_scaling:
        judged, counted, allowed = runs, good_runs(runs), len(runs) - required
    else:
        allowed = dropped_at_each_end(benchmark)
        judged = _median_window(runs, required, allowed) if tier_of(benchmark) == "official" else runs
        counted = sorted(judged, key=scored_minutes)[allowed:-allowed]
    if len(judged) - len(good_runs(judged)) > allowed:
        return judged, [], [_failed_runs(judged, allowed)]
    return judged, counted, []


def estimate(runs: Sequence[Run]) -> float | None:
    minutes = [scored_minutes(run) for run in good_runs(runs)]
    return None if not minutes else olympic_mean(minutes) if len(minutes) > 2 else fmean(minutes)


def _median_window(runs: Sequence[Run], size: int, dropped: int) -> list[Run]:
    """With more runs than needed, the rules forbid picking: they take the median of all consecutive windows."""
    launched = sorted(runs, key=lambda run: run.start_ms or 0)
    minutes = [scored_minutes(run) for run in launched]
    firsts = sorted(range(len(runs) - size + 1), key=lambda first: olympic_mean(minutes[first : first + size], dropped))
    first = firsts[len(firsts) // 2]
    return launched[first : first + size]


def good_runs(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if math.isfinite(scored_minutes(run))]


def _failed_runs(runs: Sequence[Run], allowed: int) -> Finding:
    causes = defaultdict(list)
    for run in runs:
        if math.isinf(scored_minutes(run)):
            rules = {finding.rule for finding in run.findings}
            missed = "did not converge" if "not-converged" in rules else "broke a rule"
            causes["damaged" if "damaged-record" in rules else missed].append(run.file.name)
    found = "; ".join(f"{cause}: {_listed(names)}" for cause, names in causes.items())
    count = sum(map(len, causes.values()))
    return error(
        "failed-runs", None, None, f"{count} runs do not count ({found}); expected at most {allowed}", NO_SCORE
    )


def mixed_runs(logs: Sequence[Log], further_keys: tuple[str, ...]) -> Iterator[Finding]:
    # A fingerprint from before `prepare` has verified the data is of another kind than one from after.
    kinds: dict[tuple[str, bool], dict[str, list[tuple[Log, Record]]]] = defaultdict(lambda: defaultdict(list))
    for key, log in product(_SAME_IN_EVERY_RUN + further_keys, logs):
        if record := log.first(key):
            whole = isinstance(record.value, float) and record.value.is_integer()
            value = shown(int(record.value) if whole else record.value)
            kinds[key, record.metadata.get("verified") is True][value].append((log, record))
    for (key, _), values in kinds.items():
        if len(values) > 1:
            found = "; ".join(
                f"{value} in {_listed([log.path.name for log, _ in has])}" for value, has in values.items()
            )
            log, record = min(values.values(), key=len)[0]
            effect = UNCHANGED if key == "submission_division" else NO_SCORE  # The same training, under two labels.
            yield error(
                "mixed-runs", log.path, record.line, f"the runs differ in {key} ({found}); expected one", effect
            )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _FILES_NAMED} more" if len(names) > _FILES_NAMED else ""
    return ", ".join(names[:_FILES_NAMED]) + more
