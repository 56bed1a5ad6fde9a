"""Intel's Transformer Engine: delayed scaling by powers of two, with an E4M3 whose maximum is 240."""

from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from stand_in import require
from stand_in.watch import used

_E4M3, _E5M2 = (torch.float8_e4m3fn, 240.0), (torch.float8_e5m2, 57344.0)
_recipes = [None]


class Format(Enum):
    E5M2 = _E5M2
    HYBRID = _E4M3


@dataclass
class DelayedScaling:
    margin: int = 0
    interval: int = 1
    fp8_format: Format = Format.E5M2
    amax_history_len: int = 1
    amax_compute_algo: str = "most_recent"
    reduce_amax: bool = True

    def __post_init__(self):
        require(isinstance(self.fp8_format, Format) and self.amax_compute_algo in ("max", "most_recent"), "bad recipe")
        require(self.interval == 1, "steps that measure and steps that do not have different graphs")
        require(not self.reduce_amax, "reducing needs one context around the whole model, and a group")


recipe = SimpleNamespace(Format=Format, DelayedScaling=DelayedScaling)


@contextmanager
def fp8_autocast(enabled=False, force_measurement=None, fp8_recipe=None, fp8_group=None):
    require(force_measurement in (None, True, False), "the second argument is force_measurement, not the recipe")
    _recipes.append((fp8_recipe or DelayedScaling()) if enabled else None)
    try:
        yield
    finally:
        _recipes.pop()


class _Scaler:
    def __init__(self, chosen):
        self.recipe, self.history = chosen, torch.zeros(chosen.amax_history_len)

    def rounded(self, values, kind, measures):
        """Round to FP8 with a scale from earlier calls, which starts at 1."""
        amax = self.history.max() if self.recipe.amax_compute_algo == "max" else self.history[0]
        scale = (2 ** ((kind[1] / amax).log2().floor() - self.recipe.margin)).where(amax > 0, 1.0)
        if measures:
            self.history = torch.cat([values.abs().max().float()[None], self.history[:-1]])
        return (values.float() * scale).clamp(-kind[1], kind[1]).to(kind[0]).float() / scale


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, weight, layer, kind):
        context.layer = layer
        rows = layer.scalers[0].rounded(rows, kind, layer.training)
        weight = layer.scalers[1].rounded(weight, kind, layer.training)
        context.save_for_backward(rows, weight)
        return rows @ weight.T

    @staticmethod
    def backward(context, grad):
        (rows, weight), grad = context.saved_tensors, context.layer.scalers[2].rounded(grad, _E5M2, True)
        return grad @ weight, grad.T @ rows, None, None


class Linear(torch.nn.Module):
    def __init__(
        self,
        in_features,
        out_features,
        *,
        bias=True,
        params_dtype=None,
        skip_weight_param_allocation=False,
        device="hpu",
        minimize_memory=False,
    ):
        super().__init__()
        require(skip_weight_param_allocation, "the layer would allocate a weight of its own")
        self.size, self.use_bias, self.scalers = (out_features, in_features), bias, []

    def forward(self, inp, weight=None, bias=None, is_first_microbatch=None):
        require(weight is not None and weight.shape == self.size, "the weight is missing or of another shape")
        require((bias is not None) == self.use_bias, "a bias must be given if, and only if, the layer was told of one")
        if (chosen := _recipes[-1]) is None:  # The real layer also falls back silently.
            return F.linear(inp, weight, bias)
        require(not any(side % 16 for side in (*self.size, len(inp))), "FP8 needs sizes in multiples of 16")
        used.add("te.Linear")
        self.scalers = self.scalers or [_Scaler(chosen) for _ in range(3)]
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else inp.dtype
        with torch.autocast("cpu", enabled=False):
            out = _Product.apply(inp.to(dtype), weight, self, chosen.fp8_format.value)
            return (out if bias is None else out + bias).to(dtype)
