"""Check a log for damage, appended runs and impossible times, whatever its benchmark, tier and ruleset."""

from collections.abc import Iterator
from itertools import pairwise

from mlperf_train.mllog.reader import MAX_DAMAGE
from mlperf_train.mllog.records import Interruption, Log, Record, is_number
from mlperf_train.rules.findings import NO_SCORE, SLOWEST, Finding, error, shown, warning

_DAMAGE_LISTED = 10
_RANK_SKEW_MS = 5 * 60_000
_STARTS = {"init_start", "init_stop", "run_start"}
_TRAINING = {"block_stop", "epoch_stop", "eval_start", "eval_accuracy", "eval_error", "run_stop"}


def check_integrity(log: Log) -> Iterator[Finding]:
    yield from _damage(log)
    if second := _second_run(log):
        message = f"two runs are appended in one file, as after a requeue: the second begins with this {second.key}"
        yield error("appended-runs", log.path, second.line, f"{message}; expected one run in each file")
    start, stop = log.first("run_start"), log.first("run_stop")
    if start and stop and stop.time_ms <= start.time_ms:
        early = f"{(start.time_ms - stop.time_ms) / 1000:.3f} s before run_start"
        yield error("clock-order", log.path, stop.line, f"the time of run_stop is {early}; expected after it")
    if stop and (block := _training_after_early_stop(log, stop)):
        message = f"run_stop comes before any evaluation, and training goes on at line {block.line}"
        yield error("clock-order", log.path, stop.line, f"{message}; expected it once the target is met")
    for key in () if second else ("run_start", "run_stop"):
        records = log.all(key)
        if other := next((record for record in records if record.time_ms != records[0].time_ms), None):
            apart = f"{abs(other.time_ms - records[0].time_ms) / 1000:.3f} s from that on line {records[0].line}"
            timing = "the run is timed from the earliest start to the latest stop"
            yield warning("clock-order", log.path, other.line, f"this {key} is {apart}; expected one; {timing}")
    evaluations = log.all("eval_accuracy") + log.all("eval_error")
    if odd := next((record for record in evaluations if not _is_quality(record.value)), None):
        yield warning("bad-quality", log.path, odd.line, f"{odd.key} is {shown(odd.value)}; expected a finite number")


def check_interruptions(log: Log, official: bool) -> Iterator[Finding]:
    """The proper resumptions share one finding, and each improper one has its own."""
    wanted = "an unbroken run for an official result" if official else "a run that continues its checkpoint"
    effect = NO_SCORE if official else SLOWEST
    if proper := [each for each in log.interruptions if not each.problem]:
        lost = sum(each.lost_minutes for each in proper)
        found = f"{_resumption(proper[-1], len(proper))}, with {lost:.3f} min lost"
        if official:
            yield error("interrupted", log.path, proper[-1].line, f"{found}; expected {wanted}", effect)
        else:
            yield warning("interrupted", log.path, proper[-1].line, found)
    for each in log.interruptions:
        if each.problem:
            found = f"{_resumption(each, 1)}, but {each.problem}"
            yield error("interrupted", log.path, each.line, f"{found}; expected {wanted}", effect)


def _resumption(last: Interruption, count: int) -> str:
    step = "" if last.step is None else f" from step {last.step:.0f}"
    if count > 1:
        return f"the run was interrupted {count} times and last resumes here{step}"
    cause = {"signal": " by a signal", "error": " by an error", None: ""}[last.cause]
    return f"the run was interrupted{cause} and resumes here{step}"


def _damage(log: Log) -> Iterator[Finding]:
    for line, cause in log.damage[:_DAMAGE_LISTED]:
        yield error("damaged-record", log.path, line, f"the log is damaged: {cause}")
    if rest := log.damage[_DAMAGE_LISTED:]:
        unread = f"; nothing after line {rest[-1].line} was read" if len(log.damage) >= MAX_DAMAGE else ""
        yield error("damaged-record", log.path, rest[0].line, f"{len(rest)} more records are damaged{unread}")
    if line := log.oddities.get("time_s", 0):
        yield warning("seconds", log.path, line, "records have time_s; expected time_ms; they are read as seconds")
    if line := log.oddities.get("marker", 0):
        yield warning("damaged-record", log.path, line, "this marker has no record, which may be lost; expected one")
    if line := log.oddities.get("metadata", 0):
        yield warning("missing-metadata", log.path, line, "this record has no metadata field; expected an object")


def _second_run(log: Log) -> Record | None:
    """Return the record that starts a second run. Ranks may repeat a start marker, but not once training has begun."""
    initialised = started = training = False
    starts = log.among(_STARTS)
    # Training matters only if some of it comes before a start marker, and usually none does.
    overlaps = starts and any((first := log.first(key)) and first.line <= starts[-1].line for key in _TRAINING)
    for record in log.among(_STARTS | _TRAINING) if overlaps else starts:
        if record.key in _TRAINING:
            training = started
        elif record.key == "init_stop":
            initialised = True
        elif training or (record.key == "init_start" and initialised and len(log.all("init_stop")) > 1):
            return record
        elif record.key == "run_start":
            started = True
    # Detect a launch that died during initialisation. Ranks also repeat these records, but without so long a pause.
    pairs = pairwise(log.all("submission_benchmark") if len(log.all("init_start")) > 1 else [])
    return next((later for earlier, later in pairs if later.time_ms - earlier.time_ms > _RANK_SKEW_MS), None)


def _training_after_early_stop(log: Log, stop: Record) -> Record | None:
    """Return a block that starts after a run_stop which no evaluation precedes. Such a run_stop came too early."""
    if any(log.precedes(key, "run_stop") for key in ("eval_start", "eval_accuracy", "eval_error")):
        return None
    blocks = (record for key in ("block_start", "epoch_start") for record in log.all(key))
    return next((record for record in blocks if record.line > stop.line and record.time_ms > stop.time_ms), None)


def _is_quality(value: object) -> bool:
    """Some benchmarks log several metrics at once, and some old logs hold numbers as text."""
    if is_number(value):
        return True
    if isinstance(value, dict | list):
        return all(map(_is_quality, value.values() if isinstance(value, dict) else value))
    try:
        return isinstance(value, str) and is_number(float(value))
    except ValueError:
        return False
