"""Prepare a user's optimizer for the steppers, which set its rates and may shard its weights."""

import math
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mlperf_train.errors import InputError
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.ops.optim import RATE_FACTOR

_NEED_SHAPES = ("Adafactor", "Muon", "Lamb", "Lars")


def fit_to_engine(optimizer: Any, model: nn.Module, settings: DatasetSettings) -> Optimizer:
    """Drop the frozen weights, and note each group's rate as a multiple of LR, which the schedule starts from."""
    if not isinstance(optimizer, Optimizer):
        raise InputError("`build_optimizer` must return a torch optimizer")
    if settings.sharding.startswith("zero") and (name := type(optimizer).__name__) in _NEED_SHAPES:
        raise InputError(f"{name} needs the shapes of the weights, which SHARDING={settings.sharding} flattens")
    for group in optimizer.param_groups:
        kept = [index for index, each in enumerate(group["params"]) if each.requires_grad]
        group |= {key: [group[key][index] for index in kept] for key in ("params", "param_names") if key in group}
    groups = optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
    updated = {each for group in groups for each in group["params"]}
    if left := [name for name, each in model.named_parameters() if each.requires_grad and each not in updated]:
        raise InputError(f"its optimizer leaves out {left[0]}. To freeze a weight, call `requires_grad_(False)` on it.")
    if updated - {*model.parameters()}:
        raise InputError("its optimizer has weights that are not in the model, so ranks would not share them")
    rates = [float(group["lr"]) for group in groups]
    if not any(math.isclose(rate, settings.lr, rel_tol=1e-6) for rate in rates):
        raise InputError(
            f"its optimizer has the rate {rates[0]:g}, and LR is {settings.lr:g}. Pass `lr=self.settings.lr`, and set "
            "the default of `lr` in the settings. Further groups may have other rates."
        )
    for group, rate in zip(groups, rates, strict=True):
        if rate != settings.lr:
            group[RATE_FACTOR] = rate / settings.lr
    return optimizer
