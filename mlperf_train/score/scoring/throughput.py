"""Score a benchmark without a target by the mean throughput of its good runs."""

from dataclasses import replace
from statistics import fmean

from mlperf_train.rules.facts import Facts
from mlperf_train.rules.findings import NO_SCORE, as_left_out, error
from mlperf_train.rules.seeds import copied_runs
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.hardware import nodes_of
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.energy import add_device_energy, mean_joules
from mlperf_train.score.scoring.mixtures import mixed_runs
from mlperf_train.score.scoring.runs import Run, judge_run, with_standing
from mlperf_train.score.scoring.selection import can_be_scored, count_good_runs, good_runs


def score_throughput(group: Group, facts: Facts, strict: bool) -> ResultSet:
    """Score one set. Its runs may share a seed, since their speed does not depend on it."""
    runs = [judge_run(log, group.benchmark, None, strict, nodes_of(log, {})) for log in group.logs]
    good = {run.file for run in good_runs(runs)}
    logs = [log for log in group.logs if log.path in good]
    findings = [*mixed_runs(replace(group, logs=logs)), *copied_runs(logs), *group.skipped_findings]
    if not good:
        findings.append(error("run-count", None, None, "a score needs a run with a throughput", NO_SCORE))
    if can_be_scored(runs, findings):
        standings = count_good_runs(runs)
        runs = [with_standing(run, standings[run.file]) for run in runs]
    runs = [replace(run, findings=as_left_out(run.findings)) for run in runs]
    runs, sensor_findings = add_device_energy(group, runs)
    counted = [run for run in runs if run.counted]
    return ResultSet(
        group.path,
        group.benchmark,
        runs,
        findings=[finding for run in runs for finding in run.findings] + findings + sensor_findings,
        required_runs=1,
        minutes_unscaled=_mean(counted, "minutes"),
        device_energy_joules=mean_joules([run.device_energy_joules for run in counted], 1),
        quality=_mean(counted, "quality"),
        metric=facts.metric,
    )


def _mean(runs: list[Run], figure: str) -> float | None:
    return fmean(getattr(run, figure) for run in runs) if runs else None
