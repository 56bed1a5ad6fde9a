"""Check unofficial runs: MLPerf's rules on timing and keys apply, with the run's own target if it has one."""

from collections.abc import Iterator
from itertools import pairwise

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.facts import Facts
from mlperf_train.rules.findings import Finding, Violation, error, shown
from mlperf_train.rules.goals import Goal, check_scoring, stated_facts
from mlperf_train.rules.qualities import qualities_of
from mlperf_train.rules.rulesets import is_ours

_CLOCK = ("init_start", "init_stop", "run_start", "run_stop")
_ONLY_ONCE = ("init_stop", "run_start", "run_stop")
_SIZES = ("train_samples", "eval_samples")
_ONE_VALUE = ("submission_benchmark", "submission_division", *_SIZES)
_REQUIRED = (
    *((key,) for key in (*_ONE_VALUE, *_CLOCK, "cache_clear", "eval_accuracy")),
    ("block_start", "epoch_start"),
    ("block_stop", "epoch_stop"),
)
_TRAINING = ("block_start", "epoch_start", "eval_accuracy")
_POSITIONS = {"epoch_num", "samples_count"}
_INIT_MINUTES = {"closed": 30, "open": 240}


def check_unofficial(log: Log, facts: Facts) -> list[Finding]:
    if (stop := log.first("run_stop")) and _is_aborted(log) and not log.among({"run_start", *_TRAINING}):
        message = "the run was aborted before its clock started, so it has no time; expected a run_start record"
        return [error("missing-key", log.path, stop.line, message)]
    violations = [*_keys(log, _optional_keys(log, facts)), *_division(log), *_clock(log), *_quality(log, facts)]
    return [error(rule, log.path, line, message) for rule, line, message in violations]


def check_users(log: Log, benchmark: str) -> list[Finding]:
    """Check a run of a user's benchmark against the goal that its log states."""
    facts = stated_facts(log, benchmark)
    return [*check_scoring(log), *(check_unofficial(log, facts) if facts else ())]


def _optional_keys(log: Log, facts: Facts) -> tuple[str, ...]:
    """A user's own loop need not know the size of its data, and may fail before its first evaluation."""
    if facts.is_built_in and (is_ours(log) or not log.first("scoring")):
        return ()
    return (*_SIZES, "eval_accuracy", "block_stop") if _is_aborted(log) else _SIZES


def _is_aborted(log: Log) -> bool:
    return bool((stop := log.first("run_stop")) and stop.metadata.get("status") == "aborted")


def _keys(log: Log, optional: tuple[str, ...]) -> Iterator[Violation]:
    for alternatives in _REQUIRED:
        if alternatives[0] not in optional and not any(log.first(key) for key in alternatives):
            yield "missing-key", None, f"there is no {' or '.join(alternatives)} record; expected one"
    for key in _ONLY_ONCE:
        for record in log.all(key)[1:2]:
            yield "repeated-key", record.line, f"this is a second {key}; expected one"
    for key in (*_ONE_VALUE, "global_batch_size"):
        first = log.value(key)
        if empty := next((record for record in log.all(key) if record.value in (None, "")), None):
            yield "bad-value", empty.line, f"{key} is empty; expected a value"
        elif other := next((record for record in log.all(key)[1:] if record.value != first), None):
            found = f"{key} is {shown(other.value)} here and {shown(first)} before"
            yield "repeated-key", other.line, f"{found}; expected one value"


def _division(log: Log) -> Iterator[Violation]:
    division = log.first("submission_division")
    if division and str(division.value) not in _INIT_MINUTES:
        yield "bad-value", division.line, f"submission_division is {shown(division.value)}; expected closed or open"
    if division and division.value == "closed":
        steps = log.value("gradient_accumulation_steps")
        if not (is_number(steps) and steps > 0):
            yield "missing-key", None, f"gradient_accumulation_steps is {shown(steps)}; expected above 0 when closed"


def _clock(log: Log) -> Iterator[Violation]:
    for earlier, later in [*pairwise(key for key in _CLOCK if log.first(key)), ("run_start", "block_start")]:
        if log.precedes(later, earlier):
            yield "clock-order", log.all(later)[0].line, f"{later} comes before {earlier}; expected after it"
    init_starts, init_stop, stop = log.all("init_start"), log.first("init_stop"), log.first("run_stop")
    if stop and "status" not in stop.metadata:
        yield "missing-metadata", stop.line, "run_stop has no status in its metadata"
    limit = _INIT_MINUTES.get(str(log.value("submission_division")))
    if init_starts and init_stop and limit:
        minutes = (init_stop.time_ms - min(record.time_ms for record in init_starts)) / 60_000
        if minutes >= limit:
            yield "init-time", init_stop.line, f"initialisation took {minutes:.1f} minutes; expected less than {limit}"


def _quality(log: Log, facts: Facts) -> Iterator[Violation]:
    evaluations, stop, target = log.all("eval_accuracy"), log.first("run_stop"), log.value("quality_target")
    if record := next((record for record in evaluations if not _POSITIONS & record.metadata.keys()), None):
        yield "missing-metadata", record.line, "eval_accuracy has no epoch_num or samples_count in its metadata"
    if not (facts.has_target and stop and stop.metadata.get("status") == "success"):
        return
    if facts.other_metrics:
        yield from _all_qualities(log, facts, stop)
    elif not is_number(target):
        yield "missing-key", None, "there is no quality_target record with a number; expected one in this tier"
    elif not any(is_number(record.value) and facts.reached(record.value, target) for record in evaluations):
        last = f"the last is {shown(evaluations[-1].value)}; " if evaluations else ""
        wanted = Goal(facts.metric, facts.higher_is_better, target)
        yield (
            "target",
            stop.line,
            f"run_stop says success, but no evaluation reaches the target: {last}expected {wanted}",
        )


def _all_qualities(log: Log, facts: Facts, stop: Record) -> Iterator[Violation]:
    """Every metric must reach its target at the position of run_stop."""
    targets, names = log.value("quality_targets"), [each.metric for each in facts.metrics]
    if not (isinstance(targets, dict) and all(is_number(targets.get(name)) for name in names)):
        yield "missing-key", None, f"there is no quality_targets record; expected numbers for {' and '.join(names)}"
        return
    good = (each for each in qualities_of(log, names, "samples_count") if facts.all_reached(each.qualities, targets))
    if not any(each.record.metadata.get("samples_count") == stop.metadata.get("samples_count") for each in good):
        wanted = " and ".join(
            str(Goal(each.metric, each.higher_is_better, targets[each.metric])) for each in facts.metrics
        )
        yield "target", stop.line, f"run_stop says success, but its checkpoint misses a target: expected {wanted}"
