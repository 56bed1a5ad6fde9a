"""Check what a user's loop passes, and turn the scalars and arrays of any framework into JSON's types."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Real
from reprlib import repr as brief
from typing import Any

from mlperf_train.mllog.markers import MARKERS
from mlperf_train.mllog.records import is_number
from mlperf_train.mllog.run_log import SUBMISSION
from mlperf_train.rules.facts import Facts, facts_of
from mlperf_train.rules.goals import name_problem
from mlperf_train.rules.rulesets import rulesets_of

_RESERVED = MARKERS | {"epoch_start", "epoch_stop", "eval_error", "checkpoint_saved"}
_RESERVED |= {"scoring", "quality_target", "global_batch_size", "planned_steps", "devices", "software"}
_CHOICES = {"division": ("closed", "open"), "status": ("onprem", "cloud", "preview", "research")}
_MAX_DEPTH, _MAX_CHARACTERS = 16, 100_000  # Both are well within what the reader accepts.


def number(what: str, value: Any) -> float:
    """Accept a number, or an array of one. It may be NaN or infinite."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    elif hasattr(value, "numpy") and tuple(value.shape) == ():  # TensorFlow's tensors have no item().
        value = value.numpy().item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{what} must be one number, not {brief(value)}")
    return value if type(value) is int else float(value)


def finite(what: str, value: Any, least: float = -math.inf) -> float:
    if not is_number(found := number(what, value)) or found < least:
        raise ValueError(f"{what} must be a finite number{f' of at least {least}' * (least > -math.inf)}, not {found}")
    return found


def whole(what: str, value: Any, least: int) -> int:
    if (found := finite(what, value, least)) % 1:
        raise ValueError(f"{what} must be a whole number, not {found}")
    return int(found)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{what} must be True or False, not {brief(value)}")
    return value


def goal(name: str, metric: str, target: float, higher_is_better: bool, runs: int | None, has_recipe: bool) -> Facts:
    is_mlperfs = isinstance(name, str) and rulesets_of(name)
    if not is_mlperfs and (problem := name_problem(name)):
        raise ValueError(problem)
    if not (isinstance(metric, str) and metric.strip() and metric.isprintable() and len(metric) <= 200):
        raise ValueError(f"metric must be a short name, such as 'accuracy', not {brief(metric)}")
    target, higher_is_better = finite("target", target), flag("higher_is_better", higher_is_better)
    runs = None if runs is None else whole("runs", runs, 1)
    known = facts_of(name)
    if known and (known.target, known.higher_is_better) != (target, higher_is_better):
        rule = f"target={known.target} and higher_is_better={known.higher_is_better}"
        raise ValueError(f"{name} is an MLPerf benchmark, which needs {rule}; for a goal of your own, use another name")
    if is_mlperfs and not (known or has_recipe):
        raise ValueError(f"{name} is an MLPerf benchmark, which needs its hyperparameters; or use another name")
    return known or Facts(name, metric, higher_is_better, target, runs)


def submission_fields(given: Mapping[str, str] | None) -> dict[str, str]:
    fields = _dictionary("submission", given)
    for key, value in fields.items():
        if key not in SUBMISSION:
            raise ValueError(f"submission has the key {brief(key)}; its keys are {', '.join(SUBMISSION)}")
        if not (isinstance(value, str) and value.strip() and value in _CHOICES.get(key, [value])):
            raise ValueError(f"submission's {key} must be {' or '.join(_CHOICES.get(key, ['a name']))}, not {value!r}")
    return fields


def hyperparameter_values(given: Mapping[str, Any] | None) -> dict[str, Any]:
    pairs = _dictionary("hyperparameters", given).items()
    return {own_key(key): as_json(f"the hyperparameter {key}", value) for key, value in pairs}


def own_key(key: str) -> str:
    if not (isinstance(key, str) and key.strip() and len(key) <= 200):
        raise ValueError(f"a key must be a short name, not {brief(key)}")
    if key in _RESERVED or key.removeprefix("submission_") in {*SUBMISSION, "benchmark"} - {key}:
        raise ValueError(f"the key {key} is kept for the records that RunLog writes itself; choose another")
    return key


def as_json(what: str, value: Any, nan_as_null: bool = False) -> Any:
    def convert(item: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"{what} is nested deeper than {_MAX_DEPTH} levels")
        if isinstance(item, Enum):
            return convert(item.value, depth)
        if hasattr(item, "tolist"):
            item = item.tolist()
        if isinstance(item, float) and not math.isfinite(item):
            if nan_as_null:
                return None
        elif item is None or isinstance(item, str | int | float):
            return item
        elif isinstance(item, os.PathLike):
            return os.fsdecode(item)
        elif isinstance(item, Mapping) and all(isinstance(key, str | int) for key in item):
            return {str(key): convert(each, depth + 1) for key, each in item.items()}
        elif isinstance(item, Sequence) and not isinstance(item, bytes):
            return [convert(each, depth + 1) for each in item]
        raise ValueError(f"{what} holds {brief(item)}, which JSON cannot; pass it as text")

    converted = convert(value, 0)
    if len(json.dumps(converted)) > _MAX_CHARACTERS:
        raise ValueError(f"{what} is longer than {_MAX_CHARACTERS:,} characters")
    return converted


def _dictionary(what: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ValueError(f"{what} must be a dictionary, not {brief(given)}")
    return dict(given or {})
