"""Check the markers of a run without a target, and compute its throughput from them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TypeGuard

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.facts import UNCOUNTED_STEPS, Facts
from mlperf_train.rules.findings import LEFT_OUT, Finding, Violation, error, shown, warning

_FOLLOWERS = {
    "run_start": ("block_start",),
    "block_start": ("block_stop",),
    "block_stop": ("block_start", "eval_start"),
    "eval_start": ("eval_accuracy",),
    "eval_accuracy": ("eval_stop",),
    "eval_stop": ("block_start", "run_stop"),
    "run_stop": (),
}
_CLOCK_DRIFT, _ROUNDING_MS = 0.01, 2  # The markers' clock and a block's own timer may differ by this much.


def count_throughput(log: Log, facts: Facts) -> tuple[float | None, list[Finding]]:
    """Return a finished run's samples per second, or findings that say why it has no throughput.

    The time runs from the first counted step to the last, without the evaluations in between.
    """
    markers = [record for record in log.records if record.key in _FOLLOWERS]
    violations = [*_sizes(log), *_claims(log, facts), *_order(markers)] or list(_positions(log, markers))
    if violations:
        return None, [error(rule, log.path, line, message) for rule, line, message in violations]
    steps, batch, last = log.value("planned_steps"), log.value("global_batch_size"), log.all("block_stop")[-1]
    if steps <= UNCOUNTED_STEPS:
        why = f"the run has {steps} step(s), and its first {UNCOUNTED_STEPS} are not counted; expected more"
        return None, [warning("throughput", log.path, last.line, f"there is no throughput: {why}", LEFT_OUT)]
    first = next((start for start in log.all("block_start") if _samples(start) == UNCOUNTED_STEPS * batch), None)
    if first is None:
        message = f"there is no block_start after step {UNCOUNTED_STEPS}; expected one, where the count begins"
        return None, [error("missing-key", log.path, None, message)]
    pauses = (pair for pair in _pairs(log, "eval") if _samples(first) < _samples(pair[0]) < _samples(last))
    milliseconds = last.time_ms - first.time_ms - sum(stop.time_ms - start.time_ms for start, stop in pauses)
    if milliseconds < 1:
        return None, [error("clock-order", log.path, last.line, "the counted steps take no time; expected some")]
    return (steps - UNCOUNTED_STEPS) * batch / milliseconds * 1000, []


def overstated_blocks(log: Log) -> Iterator[Violation]:
    """Find a block whose markers are closer than its own timer allows. That timer runs between the markers."""
    for (start, stop), report in zip(_pairs(log, "block"), log.all("tracked_stats"), strict=False):
        rate = report.value.get("throughput") if isinstance(report.value, dict) else None
        if is_number(rate) and rate > 0:
            own_ms, marked_ms = (_samples(stop) - _samples(start)) / rate * 1000, stop.time_ms - start.time_ms
            if marked_ms < own_ms * (1 - _CLOCK_DRIFT) - _ROUNDING_MS:
                found = f"this block's markers are {marked_ms / 1000:.3f} s apart"
                wanted = f"the {own_ms / 1000:.3f} s that its tracked_stats give"
                yield "throughput", stop.line, f"{found}; expected {wanted}"
                return


def _sizes(log: Log) -> Iterator[Violation]:
    for key in ("global_batch_size", "planned_steps", "devices"):
        if not (record := log.first(key)):
            yield "missing-key", None, f"there is no {key} record; expected one"
        elif not _is_count(device_count(log) if key == "devices" else record.value):
            yield "bad-value", record.line, f"{key} is {shown(record.value)}; expected a count of at least 1"


def _claims(log: Log, facts: Facts) -> Iterator[Violation]:
    """Check that the log claims no target, no closed division and no impossible quality."""
    if record := log.first("quality_target"):
        yield "bad-value", record.line, f"quality_target is {shown(record.value)}; expected none for {facts.family}"
    if (record := log.first("submission_division")) and record.value == "closed":
        message = "submission_division is 'closed'; expected open, as this is not an MLPerf benchmark"
        yield "bad-value", record.line, message
    for record in log.all("eval_accuracy"):
        if not is_number(record.value) or (facts.higher_is_better and not 0 <= record.value <= 1):
            wanted = f"{facts.metric} {'from 0 to 1' if facts.higher_is_better else 'as a number'}"
            yield "bad-quality", record.line, f"eval_accuracy is {shown(record.value)}; expected {wanted}"
            return


def _order(markers: list[Record]) -> Iterator[Violation]:
    if markers[0].key != "run_start":
        yield "clock-order", markers[0].line, f"{markers[0].key} is the first marker; expected run_start"
        return
    for before, record in pairwise(markers):
        if record.key not in _FOLLOWERS[before.key]:
            wanted = " or ".join(_FOLLOWERS[before.key]) or "no marker"
            yield "clock-order", record.line, f"{record.key} follows {before.key}; expected {wanted}"
            return
        if record.time_ms < before.time_ms:
            early = f"{(before.time_ms - record.time_ms) / 1000:.3f} s before {before.key}"
            yield "clock-order", record.line, f"the time of {record.key} is {early}; expected after it"
            return


def _positions(log: Log, markers: list[Record]) -> Iterator[Violation]:
    """Check that only blocks advance the position, by whole batches, and that the last one ends the schedule."""
    batch, position = log.value("global_batch_size"), 0.0
    for record in markers[1:]:
        moved = _samples(record) - position
        if (moved <= 0 or moved % batch) if record.key == "block_stop" else moved:
            wanted = f"whole batches of {batch} after " * (record.key == "block_stop") + f"{position:.0f}"
            found = f"samples_count is {shown(record.metadata.get('samples_count'))} at {record.key}"
            yield "throughput", record.line, f"{found}; expected {wanted}"
            return
        position += moved
    if position != (planned := log.value("planned_steps") * batch):
        found = f"run_stop says success after {position:.0f} samples"
        yield "throughput", markers[-1].line, f"{found}; expected the {planned} of planned_steps"


def _pairs(log: Log, name: str) -> Iterator[tuple[Record, Record]]:
    return zip(log.all(f"{name}_start"), log.all(f"{name}_stop"), strict=False)


def _samples(record: Record) -> float:
    """Return the record's samples_count, or -1 if it has none."""
    return count if is_number(count := record.metadata.get("samples_count")) else -1


def device_count(log: Log) -> int:
    devices = log.value("devices")
    return count if isinstance(devices, dict) and _is_count(count := devices.get("count")) else 0


def _is_count(value: object) -> TypeGuard[int]:
    return is_number(value) and value >= 1 and value % 1 == 0
