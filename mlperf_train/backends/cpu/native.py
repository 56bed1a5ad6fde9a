"""Batch norm, optimizers and embedding tables using native.c, which the local C compiler builds in about a second.

torch's unfused versions take a seventh of a convolutional network's step in fp32, and about half of it with AMX.
"""

import ctypes
import math
import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.host.c_library import build_library

_FLAGS = "-O3 -march=native -fno-math-errno -fno-trapping-math -fopenmp -shared -fPIC"
_X86_FLAGS = ["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")
FLAGS = [*_FLAGS.split(), *_X86_FLAGS]


@cache
def _build(dtype: torch.dtype) -> ctypes.CDLL | str:
    flags = [*FLAGS, *["-DBF16"] * (dtype == torch.bfloat16)]
    return build_library(Path(__file__).with_suffix(".c"), flags, ["-lm"])


def build_error(dtype: torch.dtype) -> str | None:
    """Return the reason why native.c does not build, or None if it does."""
    library = _build(dtype)
    return library if isinstance(library, str) else None


def _call(name: str, dtype: torch.dtype, *arguments: Tensor | int | float | None) -> None:
    def as_c(value: Tensor | int | float | None) -> object:
        if isinstance(value, Tensor):
            return ctypes.c_void_p(value.data_ptr())
        if isinstance(value, int):
            return ctypes.c_int64(value)
        return None if value is None else ctypes.c_float(value)

    getattr(_build(dtype), name)(*map(as_c, (torch.get_num_threads(), *arguments)))


def batch_norm(x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None, relu: bool) -> Tensor:
    """Apply batch norm in training mode, then the optional shortcut and ReLU."""
    shortcut = None if shortcut is None else shortcut.to(x.dtype)
    return _BatchNorm.apply(x, shortcut, norm.weight, norm.bias, norm, relu)


class _BatchNorm(torch.autograd.Function):
    """Each pass reads its tensors twice: once for the per-channel sums, and once to compute the result."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: Any, relu: bool
    ) -> Tensor:
        x, count = _nhwc(x), x.numel() // len(weight)
        mean, mean_square = _column_sums(x, x) / count
        variance = (mean_square - mean.square()).clamp_(min=0)
        inverse_deviation = (variance + norm.eps).rsqrt()
        norm.running_mean.lerp_(mean.float(), norm.momentum)
        norm.running_var.lerp_((variance * (count / max(1, count - 1))).float(), norm.momentum)
        norm.num_batches_tracked += 1
        scale = weight * inverse_deviation
        factors = scale, torch.full_like(scale, shortcut is not None), bias - mean * scale
        output = _combine(x, x if shortcut is None else _nhwc(shortcut), factors, relu, torch.empty_like(x))
        ctx.save_for_backward(x, output if relu else None, mean, inverse_deviation, scale)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, mean, inverse_deviation, scale = ctx.saved_tensors
        grad, count, has_shortcut = _nhwc(upstream[0]), x.numel() // len(mean), ctx.needs_input_grad[1]
        gated = grad if gate is None else torch.empty_like(x)
        grad_bias, products = _column_sums(grad, x, gate, gated)
        grad_weight = (products - mean * grad_bias) * inverse_deviation
        slope = -scale * inverse_deviation * grad_weight / count
        factors = scale, slope, -scale * grad_bias / count - slope * mean
        grad_x = _combine(gated, x, factors, False, torch.empty_like(x) if has_shortcut or gate is None else gated)
        return grad_x, gated if has_shortcut else None, grad_weight.float(), grad_bias.float(), None, None


def _nhwc(images: Tensor) -> Tensor:
    assert images.dtype in (torch.bfloat16, torch.float32)
    return images.contiguous(memory_format=torch.channels_last)


def _column_sums(a: Tensor, b: Tensor, gate: Tensor | None = None, gated: Tensor | None = None) -> Tensor:
    channels = a.shape[1]
    sums = torch.zeros(torch.get_num_threads(), 2, channels, dtype=torch.float64)
    _call("column_sums", a.dtype, a.numel() // channels, channels, a, b, gate, gated, sums)
    return sums.sum(0)


def _combine(a: Tensor, b: Tensor, factors: tuple[Tensor, ...], relu: bool, out: Tensor) -> Tensor:
    channels, least = a.shape[1], 0.0 if relu else -math.inf
    _call("combine_columns", a.dtype, a.numel() // channels, channels, a, b, torch.stack(factors).float(), least, out)
    return out


def lars_matrix(weight: Tensor, gradient: Tensor, velocity: Tensor, *settings: float) -> None:
    """Update one matrix. `settings` are the momentum, the weight decay, eta and the learning rate."""
    _call("lars", weight.dtype, weight.numel(), *_same_layout(weight, gradient, velocity), *map(float, settings))


def lamb_matrix(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, beta1: float, beta2: float, *settings: Any
) -> None:
    """Update one matrix. The arguments are those of `Lamb.update_matrix`."""
    tensors = _same_layout(weight, gradient, mean, square)
    _call("lamb", weight.dtype, weight.numel(), *tensors, *map(float, (1 - beta1, 1 - beta2, *settings)))


def adagrad(weights: list[Tensor], gradients: list[Tensor], squares: list[Tensor], rate: float, epsilon: float) -> None:
    for tensors in zip(weights, gradients, squares, strict=True):
        _call("adagrad", torch.float32, tensors[0].numel(), *_same_layout(*tensors), float(rate), float(epsilon))


def pool_rows(weights: Tensor, keys: Tensor, starts: Tensor, sums: Tensor) -> None:
    """Fill `sums` as `TableKernels.pool` does."""
    assert keys.dtype == torch.int32 and keys.is_contiguous()
    _call("pool_rows", sums.dtype, *keys.shape, *sums.shape[1:], *_same_layout(weights), keys, starts, sums)


def adagrad_rows(
    weights: Tensor, squares: Tensor, keys: Tensor, bag_of_column: Tensor, gradients: Tensor, *settings: float
) -> None:
    """`settings` are the scale, the rate and the epsilon of `TableKernels.update`."""
    assert keys.dtype == torch.int32 and keys.is_contiguous() and gradients.is_contiguous()
    sizes, scratch = (*keys.shape, gradients.shape[1], *weights.shape), torch.empty(2 * keys.numel(), dtype=torch.int64)
    tensors = *_same_layout(weights, squares), keys, bag_of_column, gradients, scratch
    _call("adagrad_rows", gradients.dtype, *sizes, *tensors, *map(float, settings))


def _same_layout(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Assert that all tensors are fp32 and have the weight's layout, since the C loops index raw memory."""
    layout = torch.contiguous_format if tensors[0].is_contiguous() else torch.channels_last
    assert all(each.dtype == torch.float32 and each.is_contiguous(memory_format=layout) for each in tensors)
    return tensors
