"""Compute a run's energy from the power logs of its nodes and switches, and separately from its devices' sensors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from mlperf_train.errors import InputError
from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.findings import NO_ENERGY, UNCHANGED, Finding, shown, warning
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.log_files import stem_of
from mlperf_train.score.scoring.runs import Run

# Readings must cover this fraction of the run and of the measurement. Meters do not start and stop exactly with a run.
_MIN_COVERAGE = 0.75


class _PowerLogError(Exception):
    def __init__(self, path: Path, line: int | None, message: str) -> None:
        self.place, self.message = (path, line), message


def add_device_energy(group: Group, runs: Sequence[Run]) -> tuple[list[Run], list[Finding]]:
    """Add the energy that `mlperf-train run --energy` logged to each run."""
    measured, findings = [], []
    for run, log in zip(runs, group.logs, strict=True):
        record = log.first("device_energy")
        if record and is_number(record.value) and record.value >= 0:
            run = replace(run, device_energy_joules=record.value)
        elif record:
            cause = f" ({shown(record.metadata['reason'])})" if "reason" in record.metadata else ""
            message = f"device_energy is {shown(record.value)}{cause}; expected joules"
            findings.append(warning("power", log.path, record.line, message))
        measured.append(run)
    return measured, findings


def mean_joules(per_run: Sequence[float | None], factor: float) -> float | None:
    """Return the scaled mean, or None unless every run has a figure."""
    known = [joules for joules in per_run if joules is not None]
    return fmean(known) * factor if known and len(known) == len(per_run) else None


def add_energy(group: Group, runs: Sequence[Run]) -> tuple[list[Run], list[Finding]]:
    if "power" not in group.files.listing(group.path).folders:
        return list(runs), []
    meters = [_power_logs(group, run) for run in runs]
    measured, findings = [], list(_uneven_meters(runs, meters))
    for run, paths in zip(runs, meters, strict=True):
        try:
            joules = _watts(group, run, paths, findings) * run.minutes * 60 if run.minutes else None
        except _PowerLogError as problem:
            joules = None
            findings.append(warning("power", *problem.place, problem.message, NO_ENERGY if run.counted else UNCHANGED))
        measured.append(replace(run, energy_joules=joules))
    return measured, findings


def _power_logs(group: Group, run: Run) -> list[Path]:
    folder = group.path / "power" / stem_of(run.file.name)
    return [folder / name for name in sorted(group.files.listing(folder).files) if name.startswith(("node_", "sw_"))]


def _uneven_meters(runs: Sequence[Run], meters: list[list[Path]]) -> Iterator[Finding]:
    [(usual, _)] = Counter(map(len, meters)).most_common(1)
    for run, paths in zip(runs, meters, strict=True):
        if paths and len(paths) != usual:
            message = f"it has {len(paths)} power logs; expected {usual}, as other runs have"
            yield warning("power", run.file, None, message)


def _watts(group: Group, run: Run, paths: list[Path], findings: list[Finding]) -> float:
    if not any(path.name.startswith("node_") for path in paths):
        raise _PowerLogError(run.file, None, f"it has no power log; expected power/{stem_of(run.file.name)}/node_0.txt")
    total = 0.0
    for path in paths:
        try:
            log = group.files.read_log(path)
        except InputError as cause:
            raise _PowerLogError(path, None, str(cause)) from cause
        if log.damage:
            raise _PowerLogError(path, log.damage[0].line, f"the power log is damaged: {log.damage[0].cause}")
        watts = _node_watts(log, run) if path.name.startswith("node_") else _switch_watts(log, findings)
        total += watts * [1, *_numbers(log, "conversion_eff")][-1]  # The last logged efficiency applies.
    return total


def _switch_watts(log: Log, findings: list[Finding]) -> float:
    if not (estimates := _numbers(log, "interconnect_power_est")):
        message = "there is no interconnect_power_est record; expected one; the switch counts as 0 W, as for MLCommons"
        findings.append(warning("power", log.path, None, message))
    return estimates[0] if estimates else 0


def _node_watts(log: Log, run: Run) -> float:
    """Return the mean power. Each reading applies to the time since the previous one."""
    start, stop = log.first("power_measurement_start"), log.first("power_measurement_stop")
    if start is None:
        raise _PowerLogError(log.path, None, "there is no power_measurement_start record; expected one")
    if stop and stop.time_ms <= start.time_ms:
        raise _PowerLogError(log.path, stop.line, "the measurement stops when it starts; expected a later time")
    _numbers(log, "power_reading")  # Raise for a reading that is not a number.
    previous, area = start.time_ms, 0.0
    for record in sorted(log.records, key=lambda record: record.time_ms):
        if record is stop:
            break
        if record.key == "power_reading" and record.time_ms >= previous:
            area += record.value * (record.time_ms - previous)
            previous = record.time_ms
    span = (stop.time_ms if stop else previous) - start.time_ms
    covered, wanted = previous - start.time_ms, _MIN_COVERAGE * max(span, (run.minutes or 0) * 60_000)
    if covered <= wanted:
        message = f"the readings cover {covered / 1000:.0f} s; expected more than {wanted / 1000:.0f} s"
        raise _PowerLogError(log.path, start.line, message)
    return area / span


def _numbers(log: Log, key: str) -> list[float]:
    for record in log.all(key):
        if not is_number(record.value):
            raise _PowerLogError(log.path, record.line, f"{key} is {shown(record.value)}; expected a number")
    return [record.value for record in log.all(key)]
