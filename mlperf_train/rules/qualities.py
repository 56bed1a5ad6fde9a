"""Read the quality of each evaluation in any log, and tell which direction is better."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.facts import facts_of
from mlperf_train.rules.goals import stated_facts
from mlperf_train.rules.rule_files import directions
from mlperf_train.rules.rulesets import rulesets_of

_UNNAMED = "quality"


class Evaluation(NamedTuple):
    record: Record  # The last of its records, if each metric has its own.
    qualities: dict[str, float]


def evaluations(log: Log) -> list[Record]:
    return log.all("eval_accuracy") or log.all("eval_error")


def metrics_of(benchmark: str, logs: Sequence[Log]) -> dict[str, bool]:
    """Return for each metric whether higher is better. The result is empty if nothing says so."""
    if rulesets := rulesets_of(benchmark):
        if len(found := next(filter(None, (directions(each, benchmark) for each in reversed(rulesets))), {})) > 1:
            return found
        facts = facts_of(benchmark)
        return {facts.metric if facts else _UNNAMED: found.get("", True)}
    facts = facts_of(benchmark) or next(filter(None, (stated_facts(log, benchmark) for log in logs)), None)
    return {each.metric: each.higher_is_better for each in facts.metrics} if facts else {}


def qualities_of(log: Log, metrics: Sequence[str], position_field: str) -> Iterator[Evaluation]:
    """Yield the evaluations in the log's order. Several metrics share a record, or a position."""
    by_position: dict[str, dict[str, float]] = defaultdict(dict)
    for record in evaluations(log):
        if len(metrics) == 1:
            yield Evaluation(record, _numbers({metrics[0]: record.value}))
        elif isinstance(record.value, dict):
            yield Evaluation(record, _numbers(record.value))
        else:
            so_far = by_position[repr(record.metadata.get(position_field))]
            so_far |= _numbers({str(record.metadata.get("metric")): record.value})
            yield Evaluation(record, dict(so_far))


def is_evaluated_offline(log: Log, benchmark: str) -> bool:
    """Return whether saved checkpoints were evaluated after training, so that the evaluations' times say nothing."""
    records, stop = evaluations(log), log.first("run_stop")
    by_its_rules = (facts := facts_of(benchmark)) and facts.evaluated_offline
    return bool(by_its_rules or (len(records) > 1 and stop and records[0].time_ms > stop.time_ms))


def _numbers(values: dict[str, object]) -> dict[str, float]:
    """Some old logs hold numbers as text."""
    found = {}
    for name, value in values.items():
        with suppress(ValueError):
            if is_number(number := float(value) if isinstance(value, str) else value):
                found[name] = number
    return found
