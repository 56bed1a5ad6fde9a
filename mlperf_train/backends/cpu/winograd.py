"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3) or F(2 x 2, 3 x 3), as in Lavin and Gray (2016).

They take 1/4 or 4/9 of the multiplications, and oneDNN has neither for x86. The result differs from the direct one by
up to 1e-5, so this is for fp32 only.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.cpu.native import FLAGS
from mlperf_train.errors import note
from mlperf_train.host.c_library import build_library, fallback_warning

_FILTER = 3
_LANES = 8
_FEWEST_CHANNELS = 64  # With fewer, the transforms take longer than the matmuls save.
# The pixels from which each step is the fastest. A larger step makes the filters larger, which few pixels do not repay.
_FEWEST_PIXELS = {4: 1024, 2: 192}


@cache
def _library(step: int) -> ctypes.CDLL | str:
    return build_library(Path(__file__).with_suffix(".c"), [*FLAGS, "-O2", f"-DSTEP={step}"])  # It is vectorised.


def is_wide(x: Tensor, weight: Tensor) -> bool:
    """Return whether this is a wide 3 x 3 convolution in fp32. Shapes are those of `Kernels.pixel_convolution`."""
    outputs, size, _, inputs = weight.shape
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return size == 3 and in_fp32 and all(each >= _FEWEST_CHANNELS and each % _LANES == 0 for each in (inputs, outputs))


def best_step(x: Tensor) -> int | None:
    """Return the side of an output tile, and build its library. None means too few pixels, or no compiler."""
    step = next((step for step, fewest in _FEWEST_PIXELS.items() if x.shape[:3].numel() >= fewest), None)
    if step and isinstance(error := _library(step), str):
        _warn(error)
        return None
    return step


@cache
def _warn(error: str) -> None:
    note(fallback_warning("convolutions run on torch's slower kernels", error, needs_openmp=True))


def _run(step: int, size: int, adjoint: bool, images: Tensor, tiles: Tensor) -> None:
    assert all(each.is_contiguous() and each.dtype == torch.float32 for each in (images, tiles))
    numbers = map(ctypes.c_int64, (torch.get_num_threads(), size, adjoint, *images.shape))
    _library(step).winograd(*numbers, *(ctypes.c_void_p(each.data_ptr()) for each in (images, tiles)))  # type: ignore[union-attr]


def _tiles(step: int, size: int, images: Tensor) -> Tensor:
    """Transform squares of `size` pixels a side. Return a matrix of tiles by channels for each point."""
    count, height, width, channels = images.shape
    in_each = 1 if size == _FILTER else -(-height // step) * -(-width // step)
    tiles = images.new_empty(count * in_each, (step + 2) ** 2, channels)
    _run(step, size, False, images.contiguous(), tiles)
    return tiles.transpose(0, 1)


def _from_products(step: int, size: int, images: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Transform the products back into `images`. Squares of inputs overlap, and so are added to it."""
    tiles = left.new_empty(left.shape[1], len(left), right.shape[2])
    torch.bmm(left, right, out=tiles.transpose(0, 1))
    _run(step, size, True, images, tiles)
    return images


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, step: int) -> Tensor:
        tiles, filters = _tiles(step, step + 2, x), _tiles(step, _FILTER, weight)
        for_x, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(tiles if for_weight else None, filters if for_x else None)
        ctx.step = step
        return _from_products(step, step, x.new_empty(*x.shape[:3], len(weight)), tiles, filters.mT).add_(bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (tiles, filters), grad, step = ctx.saved_tensors, upstream[0].contiguous(), ctx.step
        grad_tiles, grad_x, grad_weight = _tiles(step, step, grad), None, None
        if filters is not None:
            zeros = grad.new_zeros(*grad.shape[:3], filters.shape[2])
            grad_x = _from_products(step, step + 2, zeros, grad_tiles, filters)
        if tiles is not None:
            empty = grad.new_empty(grad.shape[3], 3, 3, tiles.shape[2])
            grad_weight = _from_products(step, _FILTER, empty, grad_tiles.mT, tiles)
        # At the point (1, 1), a tile holds the sum of its pixels.
        return grad_x, grad_weight, grad_tiles[step + 3].sum(0) if ctx.needs_input_grad[2] else None, None
