"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

oneDNN has no such kernel for x86. The result differs from the direct one by up to 1e-5, so this is for fp32 only.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.cpu.native import FLAGS
from mlperf_train.host.c_library import build_library

_INPUT, _OUTPUT, _FILTER = 6, 4, 3
_LANES = 8
_FEWEST_CHANNELS, _FEWEST_PIXELS = 64, 256  # With fewer, the transforms take longer than the matmuls save.


@cache
def _library() -> ctypes.CDLL | str:
    return build_library(Path(__file__).with_suffix(".c"), [*FLAGS, "-O2"])  # It is vectorised by hand.


def suits(x: Tensor, weight: Tensor) -> bool:
    """Shapes are those of `Kernels.pixel_convolution`. This builds the library, if they suit."""
    outputs, size, _, inputs = weight.shape
    is_wide = all(each >= _FEWEST_CHANNELS and each % _LANES == 0 for each in (inputs, outputs))
    is_large = x.numel() >= _FEWEST_PIXELS * inputs
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return size == 3 and is_wide and is_large and in_fp32 and not isinstance(_library(), str)


def _run(kind: int, adjoint: bool, images: Tensor, tiles: Tensor) -> None:
    assert all(each.is_contiguous() and each.dtype == torch.float32 for each in (images, tiles))
    numbers = map(ctypes.c_int64, (torch.get_num_threads(), kind, adjoint, *images.shape))
    _library().winograd(*numbers, *(ctypes.c_void_p(each.data_ptr()) for each in (images, tiles)))  # type: ignore[union-attr]


def _tiles(kind: int, images: Tensor) -> Tensor:
    """Return a matrix of tiles by channels for each of the 36 points."""
    count, height, width, channels = images.shape
    tiles = images.new_empty(count * -(-height // 4) * -(-width // 4), 36, channels)
    _run(kind, False, images.contiguous(), tiles)
    return tiles.transpose(0, 1)


def _add_products(kind: int, images: Tensor, left: Tensor, right: Tensor) -> Tensor:
    tiles = left.new_empty(left.shape[1], 36, right.shape[2])
    torch.bmm(left, right, out=tiles.transpose(0, 1))
    _run(kind, True, images, tiles)
    return images


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        tiles, filters = _tiles(_INPUT, x), _tiles(_FILTER, weight)
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(tiles if for_weight else None, filters if for_x else None)
        return _add_products(_OUTPUT, bias.repeat(*x.shape[:3], 1), tiles, filters.mT)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (tiles, filters), grad = ctx.saved_tensors, upstream[0].contiguous()
        grad_tiles, grad_x, grad_weight = _tiles(_OUTPUT, grad), None, None
        if filters is not None:
            grad_x = _add_products(_INPUT, grad.new_zeros(*grad.shape[:3], filters.shape[2]), grad_tiles, filters)
        if tiles is not None:
            zeros = grad.new_zeros(grad.shape[3], 3, 3, tiles.shape[2])
            grad_weight = _add_products(_FILTER, zeros, grad_tiles.mT, tiles)
        return grad_x, grad_weight, grad.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None
