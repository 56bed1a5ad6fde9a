"""FP8 training with torch's own matmul, which needs no extra library: E4M3 forward, E5M2 for gradients.

Each tensor is scaled by its current absolute maximum, so there is no scaling state. The compiler fuses the casts with
the neighbouring operations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.errors import InputError
from mlperf_train.ops.matmuls import Matmul, Matmuls, Product, placeholder_product
from mlperf_train.settings import Settings

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16
_SMALLEST_RANGE = 1e-30  # This keeps the scale of an all-zero tensor above zero.


class Scaled(NamedTuple):
    """An FP8 matrix that represents `values * scale`."""

    values: Tensor
    scale: Tensor


def scale_of(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Reduce each row first, which the compiler fuses with the producer of the rows and runs several times faster."""
    return scale_for(matrix.abs().amax(1).amax(), dtype)


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the scale that maps the absolute value `largest` to the end of `dtype`'s range."""
    return largest.float().clamp(min=_SMALLEST_RANGE) / torch.finfo(dtype).max


def cast(matrix: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Scale and cast `matrix`, unless it is a stored weight that is already in FP8."""
    return matrix if matrix.dtype == dtype else _saturate(matrix.float() * scale.reciprocal(), dtype).contiguous()


def cast_both_ways(matrix: Tensor, scale: Tensor, dtype: torch.dtype, row_major: bool) -> list[Tensor]:
    """Return the transpose in FP8, followed by the untransposed matrix if `row_major` is true."""
    values = cast(matrix, scale, dtype)
    return [values.T.contiguous(), values][: 1 + row_major]


def _saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


BothWays = Callable[[Tensor, Tensor, torch.dtype, bool], list[Tensor]]


def multiply(left: Scaled, right: Scaled, dtype: torch.dtype, bias: Tensor | None = None, fast: bool = False) -> Tensor:
    """Return `left @ right.T`. Tensor cores need the inner dimension to be contiguous in both operands."""
    if any(size % ALIGNMENT for size in right.values.shape):  # A GPU rejects this, but a CPU would accept it.
        raise InputError(f"FP8 needs sizes in multiples of {ALIGNMENT}, and a matrix is {tuple(right.values.shape)}")
    return torch._scaled_mm(
        left.values, right.values.T, left.scale, right.scale, bias, out_dtype=dtype, use_fast_accum=fast
    )


class _Product(torch.autograd.Function):
    """Saves the input rows only in FP8, and only if the weight is trained.

    `values`, `transposed` and `kept_scale` are the FP8 forms of the weight that the caller keeps. Any that is missing
    is computed in each pass, since saving a copy for each micro-batch in flight would defeat sharding.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        values: Tensor | None,
        transposed: Tensor | None,
        kept_scale: Tensor | None,
        both_ways: BothWays,
    ) -> Tensor:
        ctx.both_ways, ctx.weight_dtype, ctx.has_transpose = both_ways, weight.dtype, transposed is not None
        scale, source = scale_of(rows, E4M3), weight if values is None else values
        weight_scale = scale_of(weight, E4M3) if kept_scale is None else kept_scale
        *columns, fp8_rows = both_ways(rows, scale, E4M3, True) if weight.requires_grad else [cast(rows, scale, E4M3)]
        ctx.save_for_backward(source if transposed is None else transposed, weight_scale, scale, *columns)
        fp8_weight = Scaled(cast(source, weight_scale, E4M3), weight_scale)
        # Gradients sum over thousands of tokens, so only this product may use the cheaper accumulation.
        return multiply(Scaled(fp8_rows, scale), fp8_weight, rows.dtype, bias, fast=True)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scale, rows_scale, *rows_columns = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad, scale = upstream[0], scale_of(upstream[0], E5M2)
        *columns, values = ctx.both_ways(grad, scale, E5M2, True) if for_weight else [cast(grad, scale, E5M2)]
        gradients: list[Tensor | None] = [None, None, grad.sum(0) if for_bias else None, None, None, None, None]
        if for_rows:
            transposed = weight if ctx.has_transpose else ctx.both_ways(weight, weight_scale, E4M3, False)[0]
            gradients[0] = multiply(Scaled(values, scale), Scaled(transposed, weight_scale), grad.dtype)
        if for_weight:
            gradients[1] = multiply(Scaled(columns[0], scale), Scaled(rows_columns[0], rows_scale), ctx.weight_dtype)
        return tuple(gradients)


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, both_ways: BothWays) -> Tensor:
        ctx.both_ways, ctx.weight_dtype, scale = both_ways, weight.dtype, scale_of(rows, E4M3)
        ctx.save_for_backward(both_ways(rows, scale, E4M3, False)[0], scale)
        return placeholder_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor, None]:
        scale = scale_of(upstream[0], E5M2)
        columns = Scaled(ctx.both_ways(upstream[0], scale, E5M2, False)[0], scale)
        return None, multiply(columns, Scaled(*ctx.saved_tensors), ctx.weight_dtype), None


class TorchMatmul(Matmul):
    """Casts its weight in each pass, unless `store` or a sharded optimizer has left it FP8 forms to keep."""

    values: Tensor | None  # A trained weight in FP8. The weight itself then only receives the gradient.
    transposed: Tensor | None
    scale: Tensor | None

    def __init__(self, dtype: torch.dtype, both_ways: BothWays, keeps_transpose: bool = False) -> None:
        super().__init__()
        self.dtype, self.both_ways, self.keeps_transpose = dtype, both_ways, keeps_transpose
        for name in ("values", "transposed", "scale"):
            self.register_buffer(name, None, persistent=False)

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        weight = weight if torch.is_grad_enabled() else weight.detach()
        kept = self.values, self.transposed, self.scale
        return _Product.apply(rows.to(self.dtype), weight, bias, *kept, self.both_ways)

    def _in_pieces(self, weight: Tensor) -> tuple[Product, Product]:
        fixed = weight.detach()
        return (
            lambda rows: self(rows, fixed),
            lambda rows: _WeightGradient.apply(rows.detach().to(self.dtype), weight, self.both_ways),
        )

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        self.scale = scale_of(weight, E4M3)
        values = cast(weight, self.scale, E4M3)
        self.update_transpose(values)
        return nn.Parameter(values, requires_grad=False)

    def update_transpose(self, values: Tensor) -> None:
        if self.keeps_transpose:
            assert self.scale is not None
            self.transposed = self.both_ways(values, self.scale, E4M3, False)[0]


class TorchMatmuls(Matmuls):
    precision = "fp8"
    description = "torch, current scaling"
    alignment = ALIGNMENT

    def __init__(self, settings: Settings, dtype: torch.dtype, both_ways: BothWays = cast_both_ways) -> None:
        if asked := settings.needs_transformer_engine():
            raise InputError(f"{asked} needs Transformer Engine on an NVIDIA GPU; torch has FP8 with current scaling")
        self._dtype, self._both_ways, self.keeps_transposes = dtype, both_ways, settings.fp8_keep_transpose

    def new(self, inputs: int, outputs: int) -> Matmul:
        self.require_aligned_sides(inputs, outputs)
        return TorchMatmul(self._dtype, self._both_ways, self.keeps_transposes)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


class SwigluFromFp8(torch.autograd.Function):
    """Saves its input, a block's largest activation, in FP8 for the backward pass. The forward pass is exact."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(_saturate(gate_up, E4M3))
        return swiglu(gate_up)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        gate, up = ctx.saved_tensors[0].to(upstream[0].dtype).chunk(2, dim=1)
        return torch.cat([torch.ops.aten.silu_backward(upstream[0] * up, gate), upstream[0] * F.silu(gate)], dim=1)
