"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

oneDNN has no such kernel for x86. The result differs from the direct one by up to 1e-5, so this is for fp32 only.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_STEP, _TILE = 4, 6
_MIN_CHANNELS, _MIN_PIXELS = 128, 2048  # Below these, the transforms cost more than they save.


def _on_both_axes(*rows: Sequence[float]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


# These interpolate at 0, 1, -1, 2, -2 and infinity.
_INPUT = _on_both_axes(
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER = _on_both_axes(
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT = _on_both_axes((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def is_faster(inputs: Sequence[Tensor], weight: Tensor) -> bool:
    in_fp32 = inputs[0].dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = min(weight.shape[:2]) >= _MIN_CHANNELS and sum(x[:, 0].numel() for x in inputs) >= _MIN_PIXELS
    return in_fp32 and is_large and weight.shape[2:] == (3, 3)


def convolve(inputs: Sequence[Tensor], weight: Tensor, bias: Tensor) -> list[Tensor]:
    """Convolve with stride 1 and padding 1. The tiles of all inputs share one product with the filter."""
    return list(_Convolution.apply(weight, bias, *inputs))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        tiles = _transformed(_INPUT, _tiles(inputs, _TILE))
        filters = _transformed(_FILTER, weight.permute(2, 3, 1, 0).reshape(9, weight.shape[1], -1))
        ctx.save_for_backward(tiles, filters)
        ctx.sizes = [(len(x), *x.shape[2:]) for x in inputs]
        outputs = []
        for part, size in _by_input(_transformed(_OUTPUT, tiles @ filters), ctx.sizes):
            outputs.append(y := _empty_images(size, len(weight)))
            for row, column in product(range(_STEP), repeat=2):
                pixels = y.permute(0, 2, 3, 1)[:, row::_STEP, column::_STEP]
                torch.add(part[row * _STEP + column, :, : pixels.shape[1], : pixels.shape[2]], bias, out=pixels)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        tiles, filters = ctx.saved_tensors
        products = _transformed(_OUTPUT.T, _tiles(upstream, _STEP))
        of_bias = products[_TILE + 1].sum(0)  # At the point (1, 1), the transform is the sum of a tile.
        of_weight = _transformed(_FILTER.T, tiles.mT @ products).unflatten(0, (3, 3)).permute(3, 2, 0, 1)
        of_inputs = []
        for part, (_, height, width) in _by_input(_transformed(_INPUT.T, products @ filters.mT), ctx.sizes):
            count, rows, columns, channels = part.shape[1:]
            padded = part.new_zeros(count, rows * _STEP + 2, columns * _STEP + 2, channels)
            for row, column in product(range(_TILE), repeat=2):
                padded[:, row::_STEP, column::_STEP][:, :rows, :columns].add_(part[row * _TILE + column])
            of_inputs.append(padded[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2))
        return of_weight, of_bias, *of_inputs


def _tiles(inputs: Sequence[Tensor], side: int) -> Tensor:
    """Return [side x side, tiles, channels], with a tile at every fourth row and column."""
    sizes, margin = [(len(x), *x.shape[2:]) for x in inputs], (side - _STEP) // 2
    tiles = inputs[0].new_empty(side * side, sum(_grid(size).numel() for size in sizes), inputs[0].shape[1])
    for x, (part, (_, height, width)) in zip(inputs, _by_input(tiles, sizes), strict=True):
        padding = 0, 0, margin, margin + -width % _STEP, margin, margin + -height % _STEP
        pixels = F.pad(x.permute(0, 2, 3, 1), padding) if any(padding) else x.permute(0, 2, 3, 1)
        windows = pixels.unfold(1, side, _STEP).unfold(2, side, _STEP)
        part.unflatten(0, (side, side)).copy_(windows.permute(4, 5, 0, 1, 2, 3))
    return tiles


def _by_input(tiles: Tensor, sizes: Sequence[tuple[int, ...]]) -> list[tuple[Tensor, tuple[int, ...]]]:
    """Return each input's tiles as [points, images, rows, columns, channels], with its size."""
    parts = tiles.split([_grid(size).numel() for size in sizes], 1)
    return [(part.unflatten(1, _grid(size)), size) for part, size in zip(parts, sizes, strict=True)]


def _grid(size: tuple[int, ...]) -> torch.Size:
    return torch.Size([size[0], *(-(-side // _STEP) for side in size[1:])])


def _empty_images(size: tuple[int, ...], channels: int) -> Tensor:
    return torch.empty(size[0], channels, *size[1:], memory_format=torch.channels_last)


def _transformed(matrix: Tensor, values: Tensor) -> Tensor:
    return (matrix @ values.flatten(1)).unflatten(1, values.shape[1:])
