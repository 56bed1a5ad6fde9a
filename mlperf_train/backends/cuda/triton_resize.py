"""Crop, resize and flip a batch of images of any sizes in one launch, with the arithmetic of torch's uint8 resize."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mlperf_train.data.images.views import CenterCrop, View

TILE = (8, 32, 4)  # The rows, columns and warps of one program.


def resize_into(pixels: Tensor, rows: np.ndarray, images: list[Tensor], cuts: np.ndarray, view: View) -> None:
    """Resize each of the contiguous [3, height, width] `images` into its row of `pixels`, which `rows` lists."""
    places = [(image.data_ptr(), *image.shape[1:], row) for image, row in zip(images, rows.tolist(), strict=True)]
    tables = torch.tensor(places), torch.tensor(cuts, dtype=torch.float32).contiguous()
    high, wide, warps = TILE
    _resize[len(images), triton.cdiv(view.size, high), triton.cdiv(view.size, wide)](
        *(table.to(pixels.device, non_blocking=True) for table in tables), pixels,
        view.size, view.filter == "bicubic", not isinstance(view, CenterCrop), high, wide, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _resize(
    places, cuts, pixels,
    SIZE: tl.constexpr, CUBIC: tl.constexpr, CROPS_FIRST: tl.constexpr, HIGH: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    place, cut = places + 4 * tl.program_id(0), cuts + 5 * tl.program_id(0)
    image = tl.load(place).to(tl.pointer_type(tl.uint8))
    height, width = tl.load(place + 1).to(tl.int32), tl.load(place + 2).to(tl.int32)
    ys = (tl.program_id(1) * HIGH + tl.arange(0, HIGH))[:, None]
    xs = (tl.program_id(2) * WIDE + tl.arange(0, WIDE))[None, :]
    top, left, bottom, right = tl.load(cut), tl.load(cut + 1), tl.load(cut + 2), tl.load(cut + 3)
    y, first_y, end_y, y_taps, y_stretch = _axis(ys, top, bottom, height, SIZE, CUBIC, CROPS_FIRST)
    x, first_x, end_x, x_taps, x_stretch = _axis(xs, left, right, width, SIZE, CUBIC, CROPS_FIRST)

    plane, zeros = height * width, tl.zeros((HIGH, WIDE), tl.float32)
    red, green, blue, total = zeros, zeros, zeros, tl.zeros((HIGH, 1), tl.float32)
    for y_tap in range(y_taps):
        row = first_y + y_tap
        row_red, row_green, row_blue, row_total = zeros, zeros, zeros, tl.zeros((1, WIDE), tl.float32)
        for x_tap in range(x_taps):
            column = first_x + x_tap
            x_weight = tl.where(column < end_x, _weight((column + 0.5 - x) / x_stretch, CUBIC), 0.0)
            source = image + tl.minimum(row, height - 1) * width + tl.minimum(column, width - 1)
            row_red += x_weight * tl.load(source).to(tl.float32)
            row_green += x_weight * tl.load(source + plane).to(tl.float32)
            row_blue += x_weight * tl.load(source + 2 * plane).to(tl.float32)
            row_total += x_weight
        y_weight = tl.where(row < end_y, _weight((row + 0.5 - y) / y_stretch, CUBIC), 0.0)
        red += y_weight * _to_byte(row_red / row_total)  # torch rounds between its two passes too.
        green += y_weight * _to_byte(row_green / row_total)
        blue += y_weight * _to_byte(row_blue / row_total)
        total += y_weight

    out = pixels + ((tl.load(place + 3) * SIZE + ys) * SIZE + tl.where(tl.load(cut + 4) != 0, SIZE - 1 - xs, xs)) * 3
    inside = (ys < SIZE) & (xs < SIZE)
    tl.store(out, _to_byte(red / total).to(tl.uint8), inside)
    tl.store(out + 1, _to_byte(green / total).to(tl.uint8), inside)
    tl.store(out + 2, _to_byte(blue / total).to(tl.uint8), inside)


@triton.jit
def _axis(outputs, start, stop, length, SIZE: tl.constexpr, CUBIC: tl.constexpr, CROPS_FIRST: tl.constexpr):
    """Return each output's centre and first input, the end of the inputs, the number of taps and the filter's scale."""
    scale = (stop - start) / SIZE
    centres = start + (tl.minimum(outputs, SIZE - 1) + 0.5) * scale
    stretch = tl.maximum(scale, 1.0) if CUBIC else tl.full((), 1.0, tl.float32)
    reach = 2 * stretch if CUBIC else stretch
    lowest = start if CROPS_FIRST else tl.full((), 0.0, tl.float32)
    end = stop.to(tl.int32) if CROPS_FIRST else length
    first = tl.maximum(centres - reach + 0.5, lowest).to(tl.int32)
    return centres, first, end, tl.ceil(2 * reach).to(tl.int32), stretch


@triton.jit
def _weight(distance, CUBIC: tl.constexpr):
    d = tl.abs(distance)
    if CUBIC:  # Keys's cubic kernel, with a = -0.5.
        weight = tl.where(d < 1, (1.5 * d - 2.5) * d * d + 1, tl.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0.0))
    else:
        weight = tl.maximum(1 - d, 0.0)
    return weight


@triton.jit
def _to_byte(value):
    return tl.floor(tl.minimum(tl.maximum(value, 0.0), 255.0) + 0.5)
