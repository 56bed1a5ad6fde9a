"""FP8 training on torch's own matmul, with nothing to build: E4M3 forward, E5M2 for gradients.

Each tensor is scaled by its own largest value at the moment of use, so there is no scaling state. The compiler fuses
the casts with their neighbours.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.errors import InputError
from mlperf_train.matmuls import Matmul, Matmuls
from mlperf_train.settings import Settings

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16
_SMALLEST_RANGE = 1e-30  # A tensor of zeros must not be divided by zero.


class Scaled(NamedTuple):
    """A matrix that stands for `values` times `scale`."""

    values: Tensor
    scale: Tensor

    def transposed(self) -> "Scaled":
        return Scaled(self.values.T.contiguous(), self.scale)


def quantize(matrix: Tensor, dtype: torch.dtype) -> Scaled:
    scale = matrix.abs().amax().float().clamp(min=_SMALLEST_RANGE) / torch.finfo(dtype).max
    return Scaled(_saturate(matrix.float() * scale.reciprocal(), dtype).contiguous(), scale)


def _saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def multiply(left: Scaled, right: Scaled, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False) -> Tensor:
    """`left` times the transpose of `right`: tensor cores want the summed dimension contiguous in both."""
    if any(size % ALIGNMENT for size in right.values.shape):  # A GPU would refuse it, and a CPU would not.
        raise InputError(f"FP8 needs sizes in multiples of {ALIGNMENT}, and a matrix is {tuple(right.values.shape)}")
    return torch._scaled_mm(
        left.values, right.values.T, left.scale, right.scale, bias, out_dtype=dtype, use_fast_accum=fast
    )


class _Product(torch.autograd.Function):
    """Keeps only the FP8 forms for the backward pass, and for a frozen weight not even the rows."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor:
        narrow_rows = quantize(rows, E4M3)
        narrow_weight = quantize(weight, E4M3) if scale is None else Scaled(weight, scale)
        context.weight_dtype = weight.dtype
        context.save_for_backward(*narrow_weight, *(narrow_rows if weight.requires_grad else ()))
        # Gradients sum over thousands of tokens, so only this product may use the cheaper accumulation.
        return multiply(narrow_rows, narrow_weight, rows.dtype, bias, fast=True)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, errors = context.saved_tensors, quantize(upstream[0], E5M2)
        rows = weight = bias = None
        if context.needs_input_grad[0]:
            rows = multiply(errors, Scaled(*saved[:2]).transposed(), upstream[0].dtype)
        if context.needs_input_grad[1]:
            weight = multiply(errors.transposed(), Scaled(*saved[2:]).transposed(), context.weight_dtype)
        if context.needs_input_grad[2]:
            bias = upstream[0].sum(0)
        return rows, weight, bias, None


class TorchMatmul(Matmul):
    scale: Tensor | None  # Of a stored weight.

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("scale", None, persistent=False)

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _Product.apply(rows.to(self.dtype), weight, None if bias is None else bias.to(self.dtype), self.scale)

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        values, self.scale = quantize(weight.detach(), E4M3)
        return nn.Parameter(values, requires_grad=False)


class TorchMatmuls(Matmuls):
    precision = "fp8"
    description = "torch, current scaling"
    alignment = ALIGNMENT

    def __init__(self, settings: Settings, dtype: torch.dtype) -> None:
        if asked := settings.needs_transformer_engine():
            raise InputError(f"{asked} needs Transformer Engine on an NVIDIA GPU; torch has FP8 with current scaling")
        self._dtype = dtype

    def new(self, inputs: int, outputs: int) -> Matmul:
        for side in (inputs, outputs):
            self.require_aligned(side, "each side of a matrix, after TP has split it,")
        return TorchMatmul(self._dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


class SwigluFromFp8(torch.autograd.Function):
    """Keeps its input, a block's largest activation, in one byte for each value. The forward pass is exact."""

    @staticmethod
    def forward(context: Any, gate_up: Tensor) -> Tensor:
        context.save_for_backward(_saturate(gate_up, E4M3))
        return swiglu(gate_up)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensor:
        gate, up = context.saved_tensors[0].to(upstream[0].dtype).chunk(2, dim=1)
        return torch.cat([torch.ops.aten.silu_backward(upstream[0] * up, gate), upstream[0] * F.silu(gate)], dim=1)
