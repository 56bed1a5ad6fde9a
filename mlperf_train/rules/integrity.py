"""What makes any log believable, whatever its benchmark, tier and ruleset."""

from collections.abc import Iterator

from mlperf_train.mllog.reader import MAX_DAMAGE
from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.findings import Finding, error, shown, warning

_DAMAGE_LISTED = 10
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
    evaluations = log.all("eval_accuracy") + log.all("eval_error")
    if odd := next((record for record in evaluations if not _is_quality(record.value)), None):
        yield warning("bad-quality", log.path, odd.line, f"{odd.key} is {shown(odd.value)}; expected a finite number")


def _damage(log: Log) -> Iterator[Finding]:
    for line, cause in log.damage[:_DAMAGE_LISTED]:
        yield error("damaged-record", log.path, line, f"the log is damaged: {cause}")
    if rest := log.damage[_DAMAGE_LISTED:]:
        unread = f"; nothing after line {rest[-1].line} was read" if len(log.damage) >= MAX_DAMAGE else ""
        yield error("damaged-record", log.path, rest[0].line, f"{len(rest)} more records are damaged{unread}")
    if line := log.oddities.get("time_s", 0):
        yield warning("seconds", log.path, line, "records have time_s; expected time_ms; they are read as seconds")
    if line := log.oddities.get("metadata", 0):
        yield warning("missing-metadata", log.path, line, "this record has no metadata field; expected an object")


def _second_run(log: Log) -> Record | None:
    """Ranks may repeat a marker, but none starts anew once training is under way."""
    seen: set[str] = set()
    training = False
    for record in log.records:
        if record.key in ("init_start", "run_start") and training:
            return record
        if record.key == "init_start" and "init_stop" in seen and len(log.all("init_stop")) > 1:
            return record
        training = training or (record.key in _TRAINING and "run_start" in seen)
        seen.add(record.key)
    return None


def _is_quality(value: object) -> bool:
    return all(map(is_number, value.values())) if isinstance(value, dict) else is_number(value)
