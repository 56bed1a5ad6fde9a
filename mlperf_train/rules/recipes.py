"""Hyperparameters that are known to converge at some global batch, and how they carry over to a nearby one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlperf_train.rules.convergence import Point, check_convergence, reference_points, reference_runs
from mlperf_train.rules.rulesets import Ruleset

Values = dict[str, Any]  # The keys are settings' names in lower case. None is the rules' value.

_SPARE_EPOCHS = 2  # The reference runs of ResNet reach the target this long before their schedule ends.
_EVALUATION_PERIOD = 4


@dataclass(frozen=True)
class Recipe:
    batch: int
    values: Values
    source: str


@dataclass(frozen=True)
class _Tuning:
    from_reference: Callable[[Point, Mapping[str, Any]], Values]
    in_steps: tuple[str, ...] = ()
    by_the_rules: Values = field(default_factory=dict)  # A config may spell these out for its own batch.
    has_formulas: bool = False
    follows_pruned_points: bool = False  # MLPerf's entries converge no sooner than the runs that the checker prunes.


def _resnet(point: Point, logged: Mapping[str, Any]) -> Values:
    """Some points count the warm-up among their decay steps and some do not, so the mean gives the length."""
    epochs = round(point.mean)
    return {
        "lr": logged["opt_base_learning_rate"],
        "wd": logged["opt_weight_decay"],
        "mom": logged["opt_momentum"],
        "warmup_epochs": logged["opt_learning_rate_warmup_epochs"],
        "numepochs": epochs + _SPARE_EPOCHS,
        "eval_offset": (epochs - 1) % _EVALUATION_PERIOD,
    }


def _bert(point: Point, logged: Mapping[str, Any]) -> Values:
    return {
        "lr": logged["opt_base_learning_rate"],
        "max_steps": logged["opt_learning_rate_training_steps"],
        "warmup_steps": logged["num_warmup_steps"],
        "start_warmup_step": logged["start_warmup_step"],
        "opt_lamb_beta_1": logged["opt_lamb_beta_1"],
        "opt_lamb_beta_2": logged["opt_lamb_beta_2"],
        "weight_decay_rate": logged["opt_lamb_weight_decay_rate"],
    }


def _lora(point: Point, logged: Mapping[str, Any]) -> Values:
    return {"lr": logged["opt_base_learning_rate"], "max_steps": logged["max_steps"], "warmup_steps": 0}


def _llama31_8b(point: Point, logged: Mapping[str, Any]) -> Values:
    warmup = math.ceil(logged["opt_learning_rate_warmup_samples"] / point.batch)
    return {"lr": logged["opt_base_learning_rate"], "warmup_steps": warmup}


def _llama31_405b(point: Point, logged: Mapping[str, Any]) -> Values:
    """MAX_STEPS only ends a run that fails to converge."""
    return {"max_steps": math.ceil(2 * point.mean / point.batch)}


def _retinanet(point: Point, logged: Mapping[str, Any]) -> Values:
    """The rate is constant after the warm-up, so NUMEPOCHS only ends a run that fails to converge."""
    return {
        "lr": logged["opt_base_learning_rate"],
        "warmup_epochs": logged["opt_learning_rate_warmup_epochs"],
        "warmup_factor": logged["opt_learning_rate_warmup_factor"],
        "numepochs": math.ceil(2 * point.mean),
    }


def _dlrm(point: Point, logged: Mapping[str, Any]) -> Values:
    return {"lr": logged["opt_base_learning_rate"]}


def _rgat(point: Point, logged: Mapping[str, Any]) -> Values:
    """The rate is constant, so NUMEPOCHS only ends a run that fails to converge."""
    return {"lr": logged["opt_base_learning_rate"], "numepochs": math.ceil(point.mean) + 1}


def _stable_diffusion(point: Point, logged: Mapping[str, Any]) -> Values:
    """Every run trains to its last checkpoint, so MAX_STEPS allows only two more than the reference needs."""
    return {
        "base_lr": logged["opt_base_learning_rate"],
        "warmup_steps": logged["opt_learning_rate_warmup_steps"],
        "max_steps": math.ceil((point.mean + 2 * 512_000) / point.batch),
    }


_LLAMA31_RULES = dict.fromkeys(("min_lr", "opt_lr_decay_steps", "val_check_interval", "skip_evals"))
_TUNINGS = {
    "resnet": _Tuning(_resnet),
    "retinanet": _Tuning(_retinanet, follows_pruned_points=True),
    "rgat": _Tuning(_rgat),
    "stable_diffusion": _Tuning(_stable_diffusion, ("max_steps",), {"lr": None, "checkpoint_steps": None}),
    "bert": _Tuning(_bert, ("max_steps", "warmup_steps", "start_warmup_step"), {"eval_iter_samples": None}),
    "dlrm_dcnv2": _Tuning(_dlrm),
    "llama2_70b_lora": _Tuning(_lora, ("max_steps", "warmup_steps"), {"skip_evals": None}),
    "llama31_8b": _Tuning(_llama31_8b, ("warmup_steps",), _LLAMA31_RULES | {"max_steps": None}),
    "llama31_405b": _Tuning(_llama31_405b, ("max_steps",), _LLAMA31_RULES | {"lr": None, "warmup_steps": None}, True),
}


def reference_recipes(ruleset: Ruleset, benchmark: str) -> list[Recipe]:
    """Return a recipe for each convergence point, or none if this module does not know the benchmark."""
    if (tuning := _TUNINGS.get(benchmark)) is None:
        return []
    return [
        Recipe(int(point.batch), tuning.from_reference(point, logged), f"the reference runs of {ruleset}")
        for point, logged in reference_runs(ruleset, benchmark)
    ]


def expected_points(ruleset: Ruleset, benchmark: str) -> list[Point]:
    """Return the points that predict how long a run takes, by increasing batch size."""
    if (tuning := _TUNINGS.get(benchmark)) and tuning.follows_pruned_points:
        return sorted(point for point, _ in reference_runs(ruleset, benchmark))
    return reference_points(ruleset, benchmark)


def carried_over(recipe: Recipe, ruleset: Ruleset, benchmark: str, batch: int) -> Recipe:
    """Keep the rates, and stretch the schedule so that the reference would converge at the same place in it."""
    tuning, values = _TUNINGS[benchmark], dict(recipe.values)
    stretch = step_ratio(ruleset, benchmark, batch, recipe.batch)
    values |= {name: round(values[name] * stretch) for name in tuning.in_steps if values[name]}
    if "numepochs" in values:
        more = round(_mean(ruleset, benchmark, batch) - _mean(ruleset, benchmark, recipe.batch))
        values["numepochs"] += more
        if "eval_offset" in values:
            values["eval_offset"] = (values["eval_offset"] + more) % _EVALUATION_PERIOD
    source = f"{recipe.source} at batch {recipe.batch}" + ", with the schedule rescaled" * (batch != recipe.batch)
    return Recipe(batch, values | tuning.by_the_rules, "the rules' formulas" if tuning.has_formulas else source)


def step_ratio(ruleset: Ruleset, benchmark: str, batch: int, other: int) -> float:
    """Return the steps to converge at `batch` over those at `other`."""
    return _mean(ruleset, benchmark, batch) / batch / (_mean(ruleset, benchmark, other) / other)


def _mean(ruleset: Ruleset, benchmark: str, batch: int) -> float:
    largest = max(point.batch for point, _ in reference_runs(ruleset, benchmark))
    mean = check_convergence(ruleset, benchmark, min(batch, largest), [0.0] * 3).reference_mean  # Dummy runs.
    assert mean
    return mean
