"""Add a breakdown to each run of a scored set, and the mean over its typical runs to the set."""

from dataclasses import fields, replace
from statistics import fmean
from typing import Any

from mlperf_train.mllog.attempts import mean_devices, without_lost_time
from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.findings import NO_SCORE
from mlperf_train.rules.qualities import evaluations, is_evaluated_offline
from mlperf_train.rules.samples import positions_of
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.hardware import accelerators_of
from mlperf_train.score.inputs.submission import system_fields
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.breakdown import Breakdown, break_down
from mlperf_train.score.scoring.runs import Run
from mlperf_train.score.scoring.selection import good_runs
from mlperf_train.score.scoring.traits import traits_of

_RATES = ("samples_per_second", "samples_per_second_per_device")
_FIGURES = [each.name for each in fields(Breakdown) if each.name != "unknown"]
# A run that breaks another rule, such as one on a hyperparameter, still shows how fast its system is.
_UNTRUSTED = (
    "target",
    "bad-quality",
    "clock-order",
    "appended-runs",
    "damaged-record",
    "throughput",
    "interrupted",
    "scoring",
)


def with_breakdown(result: ResultSet, group: Group) -> ResultSet:
    system = system_fields(group)
    hardware = {log.path: accelerators_of(log, system) for log in group.logs}
    pairs = zip(result.runs, group.logs, strict=True)
    runs = [_run_with_breakdown(run, log, result, hardware[log.path].number) for run, log in pairs]
    result = replace(result, runs=runs)
    files = {run.file for run in typical_runs(result)}
    logs = [log for log in group.logs if log.path in files] or group.logs
    batch = _common_value([log.value("global_batch_size") for log in logs])
    precision = _common_value([log.value("lowest_numerical_precision_in_linear") for log in logs])
    found = [hardware[log.path] for log in logs]
    return replace(
        result,
        accelerator=_common_value([each.model for each in found]),
        accelerators=_common_value([each.number for each in found]),
        global_batch_size=batch if is_number(batch) else None,
        precision=precision if isinstance(precision, str) else None,
        traits={name: trait for each in traits_of(replace(group, logs=logs)) for name, trait in each.items()},
        **_set_breakdown(result),
    )


def typical_runs(result: ResultSet) -> list[Run]:
    """Return the counted runs. Without a score, return the usable runs except the fastest and the slowest."""
    if result.valid or result.metric:
        return [run for run in result.runs if run.counted]
    if _mixed_runs_message(result):
        return []
    runs = sorted(usable_runs(result), key=lambda run: run.minutes or 0)
    return runs[1:-1] or runs


def usable_runs(result: ResultSet) -> list[Run]:
    """Return the good runs or, if there are none, the converged runs whose timing can be trusted."""

    def is_trusted(run: Run) -> bool:
        return not any(finding.rule in _UNTRUSTED and finding.severity == "error" for finding in run.findings)

    return good_runs(result.runs) or [run for run in result.runs if run.converged and run.minutes and is_trusted(run)]


def _run_with_breakdown(run: Run, log: Log, result: ResultSet, devices: int | None) -> Run:
    positions, converged_at = positions_of(log, result.benchmark, result.rules), run.to_converge
    if run.converged and not result.rules and not result.metric and evaluations(log):
        stop = log.first("run_stop") if is_evaluated_offline(log, result.benchmark) else None
        converged_at = (stop or evaluations(log)[-1]).metadata.get(positions.field)
    found = vars(break_down(without_lost_time(log), positions, converged_at, devices and mean_devices(log, devices)))
    if result.metric:  # Keep the rate that makes the score, which is computed differently.
        unknown = {name: why for name, why in found["unknown"].items() if name not in _RATES}
        unknown |= {name: "the run has no throughput" for name in _RATES if getattr(run, name) is None}
        unknown["samples_to_converge"] = "the benchmark has no target"
        found = found | {name: getattr(run, name) for name in _RATES} | {"unknown": unknown}
    return run.changed(**found)


def _set_breakdown(result: ResultSet) -> dict[str, Any]:
    """Average the runs' figures. A rate is total samples over total time, so that it agrees with the score."""
    runs, figures, unknown = typical_runs(result), {}, {}
    for name in _FIGURES:
        values = [getattr(run, name) for run in runs]
        if not runs or None in values:
            reasons = (run.unknown[name] for run in runs if name in run.unknown)
            log = "an unbroken, usable log" if result.interrupted_runs else "a usable log"
            unknown[name] = next(reasons, _mixed_runs_message(result) or f"no run met its target with {log}")
        elif name in _RATES:
            seconds = [(run.samples_to_converge or 0) / rate or 1 for run, rate in zip(runs, values, strict=True)]
            figures[name] = sum(rate * time for rate, time in zip(values, seconds, strict=True)) / sum(seconds)
        else:
            figures[name] = fmean(values)
    return figures | {"unknown": unknown}


def _mixed_runs_message(result: ResultSet) -> str | None:
    mixed = (each.message for each in result.findings if each.rule == "mixed-runs" and each.effect == NO_SCORE)
    return next(mixed, None)


def _common_value(values: list[Any]) -> Any:
    known = [value for value in values if value is not None]
    return known[0] if known and all(value == known[0] for value in known) else None
