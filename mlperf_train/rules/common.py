"""The rules that every log must keep, whatever its benchmark, tier and ruleset."""

from collections.abc import Iterator
from itertools import pairwise

from mlperf_train.mllog.reader import Log, is_number
from mlperf_train.rules.facts import facts_of, tier_of
from mlperf_train.rules.findings import Finding

_Breach = tuple[str, int | None, str]  # rule, line, message

_CLOCK = ("init_start", "init_stop", "run_start", "run_stop")
_ONLY_ONCE = ("init_stop", "run_start", "run_stop")
_ONE_VALUE = ("submission_benchmark", "submission_division", "train_samples", "eval_samples")
_REQUIRED = (
    *((key,) for key in (*_ONE_VALUE, *_CLOCK, "cache_clear", "eval_accuracy")),
    ("block_start", "epoch_start"),
    ("block_stop", "epoch_stop"),
)
_POSITIONS = {"epoch_num", "samples_count"}
_INIT_MINUTES = {"closed": 30, "open": 240}


def check_log(log: Log) -> list[Finding]:
    breaches = [breach for rule in (_records, _keys, _division, _clock, _quality) for breach in rule(log)]
    return [Finding("error", rule, str(log.path), line, message) for rule, line, message in breaches]


def _records(log: Log) -> Iterator[_Breach]:
    for line in log.damaged_lines:
        yield "damaged-record", line, "this record is cut off or is not MLLOG JSON"


def _keys(log: Log) -> Iterator[_Breach]:
    for alternatives in _REQUIRED:
        if not any(log.first(key) for key in alternatives):
            yield "missing-key", None, f"there is no {' or '.join(alternatives)} record"
    for key in _ONLY_ONCE:
        for record in log.all(key)[1:]:
            yield "repeated-key", record.line, f"a second {key}: a log holds one run"
    for key in (*_ONE_VALUE, "global_batch_size"):
        for record in log.all(key):
            if record.value in (None, ""):
                yield "bad-value", record.line, f"{key} is empty"
            elif record.value != log.value(key):
                yield "repeated-key", record.line, f"{key} is {record.value!r} here and {log.value(key)!r} before"


def _division(log: Log) -> Iterator[_Breach]:
    division = log.first("submission_division")
    if division and str(division.value) not in _INIT_MINUTES:
        yield "bad-value", division.line, f"submission_division is {division.value!r}, not closed or open"
    if division and division.value == "closed":
        steps = log.value("gradient_accumulation_steps")
        if not (is_number(steps) and steps > 0):
            yield "missing-key", None, "the closed division needs gradient_accumulation_steps above 0"


def _clock(log: Log) -> Iterator[_Breach]:
    markers = [record for key in _CLOCK if (record := log.first(key))]
    for earlier, later in pairwise(markers):
        if later.line < earlier.line:
            yield "clock-order", later.line, f"{later.key} comes before {earlier.key}"
    init_starts, init_stop, start, stop = log.all("init_start"), *map(log.first, _CLOCK[1:])
    if start and stop and stop.time_ms <= start.time_ms:
        yield "clock-order", stop.line, "the time of run_stop is not after the time of run_start"
    if stop and "status" not in stop.metadata:
        yield "missing-metadata", stop.line, "run_stop has no status"
    if start and (block := log.first("block_start")) and block.line < start.line:
        yield "clock-order", block.line, "training starts before run_start"
    limit = _INIT_MINUTES.get(str(log.value("submission_division")))
    if init_starts and init_stop and limit:
        minutes = (init_stop.time_ms - min(record.time_ms for record in init_starts)) / 60_000
        if minutes >= limit:
            yield "init-time", init_stop.line, f"initialisation took {minutes:.1f} minutes; the limit is {limit}"


def _quality(log: Log) -> Iterator[_Breach]:
    evaluations = log.all("eval_accuracy")
    for record in evaluations:
        if not _POSITIONS & record.metadata.keys():
            yield "missing-metadata", record.line, "eval_accuracy has neither epoch_num nor samples_count"
    name, stop = str(log.value("submission_benchmark")), log.first("run_stop")
    facts = facts_of(name)
    if not (facts and stop and stop.metadata.get("status") == "success"):
        return
    official = tier_of(name) == "official"
    target = facts.official_target if official else log.value("quality_target")
    if official and log.value("submission_division") == "open":
        return  # The open division may stop by any rule.
    if not is_number(target):
        yield "missing-key", None, f"a {tier_of(name)} run needs a quality_target record"
    elif not any(is_number(record.value) and facts.reached(record.value, target) for record in evaluations):
        yield "target", stop.line, f"run_stop says success, but no evaluation reaches {facts.metric} {target}"
