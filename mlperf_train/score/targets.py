"""Decide which sets and metrics the values of `--target` apply to."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import cast

from mlperf_train.errors import InputError
from mlperf_train.rules.facts import facts_of
from mlperf_train.rules.findings import listed, shown
from mlperf_train.rules.goals import Goal, is_users
from mlperf_train.rules.qualities import metrics_of
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.skipped import skip
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.other_target import score_to, without_direction

Target = float | Mapping[str, float]


def parse_target(texts: list[str]) -> Target:
    """Read the words of the command line, each VALUE or NAME=VALUE."""
    values: dict[str, float] = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            values[name.strip()] = float(number)
        except ValueError:
            raise InputError(f"--target {shown(text)} is not a number such as 0.75, or NAME=VALUE") from None
    if len(values) < len(texts) or ("" in values and len(values) > 1):
        raise InputError("give --target once, or as NAME=VALUE once for each benchmark or metric")
    return values.get("", values)


def scored_to(target: Target, sets: Iterable[tuple[ResultSet, Group]]) -> Iterator[ResultSet]:
    given = target.items() if isinstance(target, Mapping) else [("", target)]
    values = {name.lower(): _finite(value) for name, value in given}
    unused, left_out = set(values), []
    names: dict[str, None] = {}
    scales: dict[object, str] = {}
    for result, group in sets:
        benchmark, metrics = group.benchmark, metrics_of(group.benchmark, group.logs)
        if len(metrics) > 1 and values.keys() & {"", benchmark.lower()}:
            wanted = " ".join(f"--target {metric}=VALUE" for metric in metrics)
            raise InputError(f"{benchmark} has {len(metrics)} metrics; give one or each, as in {wanted}")
        names |= dict.fromkeys([benchmark, *metrics])
        goals = []
        for metric, higher_is_better in metrics.items():
            if keys := [key for key in (benchmark.lower(), metric.lower(), "") if key in values]:
                goals.append(Goal(metric, higher_is_better, values[keys[0]]))
                unused -= set(keys)
        if goals:
            scales.setdefault(_scale(benchmark, goals[0]), benchmark)
            yield score_to(goals, result, group)
        elif not metrics and (keys := [key for key in (benchmark.lower(), "") if key in values]):
            unused -= set(keys)
            yield without_direction(result, group)
        else:
            left_out.append((group.path, f"no target is given for {benchmark}"))
    if "" in values and len(scales) > 1:
        found = list(scales.values())
        raise InputError(f"one target cannot fit {listed(found)}; name each, as in --target {found[0]}={values['']:g}")
    if unused or not values:
        unknown = shown(min(unused, default=""))
        raise InputError(f"the target's name {unknown} is no benchmark or metric here; there are {listed([*names])}")
    for path, reason in left_out:
        skip(path, reason)


def _finite(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(cast(float, value)) < 2**64:
        raise InputError(f"the target is {shown(value)}; expected a finite number")
    return float(value)


def _scale(benchmark: str, goal: Goal) -> object:
    """Return what must be equal for one number to mean the same in two sets."""
    if is_users(benchmark):
        return goal
    return facts.family if (facts := facts_of(benchmark)) else benchmark
