"""FP8 from Intel's Transformer Engine: E4M3 forward and E5M2 for gradients, with delayed scaling."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakSet

from torch import Tensor

from mlperf_train.errors import InputError, first_line
from mlperf_train.ops.matmuls import Matmul, Matmuls
from mlperf_train.settings import Settings

_AMAX_HISTORY = 16


class IntelMatmul(Matmul):
    def __init__(self, new_layer: Callable[..., Any], in_fp8: Callable[[], Any]) -> None:
        super().__init__()
        self._new_layer, self._in_fp8 = new_layer, in_fp8
        # Intel's layer holds the scales. The list keeps it out of the state dict and ZeRO's trace.
        self.layers: list[Any] = []

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.layers:
            self.layers.append(self._new_layer(bias=bias is not None))
        layer = self.layers[0].train(self.training)
        with self._in_fp8():  # A recomputed block runs outside `forward_pass`, so FP8 is entered here.
            return layer(rows, weight=weight, bias=bias)


class IntelMatmuls(Matmuls):
    precision = "fp8"
    description = "Intel Transformer Engine, delayed scaling"
    alignment = 16
    traceable = False

    def __init__(self, settings: Settings) -> None:
        try:
            engine = import_module("intel_transformer_engine")
        except Exception as error:
            raise InputError(f"FP8=1 on Gaudi needs Intel's Transformer Engine: {first_line(error)}") from error
        recipe = engine.recipe.DelayedScaling(
            fp8_format=engine.recipe.Format.HYBRID,
            interval=1,  # Every step measures amax, so that all steps share one graph.
            amax_history_len=_AMAX_HISTORY,
            amax_compute_algo="max",
            reduce_amax=False,  # No FP8 tensor leaves its rank, so the ranks need not agree on scales.
        )
        self._in_fp8 = partial(engine.fp8_autocast, enabled=True, fp8_recipe=recipe)
        # Without minimize_memory, a layer keeps its whole FP8 weight for the backward pass, which defeats sharding.
        self._new_layer = partial(
            engine.Linear, skip_weight_param_allocation=True, minimize_memory=settings.sharding != "none"
        )
        self._matmuls: WeakSet[IntelMatmul] = WeakSet()

    def new(self, inputs: int, outputs: int) -> Matmul:
        self.require_aligned_sides(inputs, outputs)
        self._matmuls.add(matmul := IntelMatmul(partial(self._new_layer, inputs, outputs), self._in_fp8))
        return matmul

    def reset(self) -> None:
        """Discard the layers, since Intel's library has no public way to clear their scales."""
        for matmul in self._matmuls:
            matmul.layers.clear()
