"""Anchors, and how boxes are matched to them and expressed relative to them. Boxes are left, top, right, bottom."""

import math

import torch
from torch import Tensor, nn

from mlperf_train.benchmarks.retinanet.shape import RetinaNetShape
from mlperf_train.ops.kernels import BACKGROUND, IGNORED

ASPECT_RATIOS = (0.5, 1.0, 2.0)
PER_CELL = 3 * len(ASPECT_RATIOS)

_FOREGROUND_IOU, _BACKGROUND_IOU = 0.5, 0.4
_LARGEST_LOG_SIZE = math.log(1000 / 16)
_BOXES_AT_ONCE = 32  # Uncompiled code stores a value for each of them with each anchor.
_TIE = 1 - 3e-7  # A compiler may compute one quotient twice, and round it in two ways.


class Anchors(nn.Module):
    """`corners` is ordered by level, row, column, ratio and size, as the heads' outputs are."""

    corners: Tensor

    def __init__(self, shape: RetinaNetShape) -> None:
        super().__init__()
        self.grids, self.counts = shape.grids, [PER_CELL * grid**2 for grid in shape.grids]
        roots, levels = torch.tensor(ASPECT_RATIOS).sqrt()[:, None], []
        for grid, sizes in zip(shape.grids, map(torch.tensor, shape.anchor_sizes), strict=True):
            halves = (torch.stack([(1 / roots * sizes).flatten(), (roots * sizes).flatten()], 1) / 2).round()
            steps = torch.arange(grid) * (shape.image_size // grid)
            centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)[:, :, None]
            levels.append(torch.cat([centres - halves, centres + halves], -1).flatten(0, 2))
        self.register_buffer("corners", torch.cat(levels), persistent=False)

    def forward(self, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each anchor's class, BACKGROUND or IGNORED, and the offsets that it should predict.

        `boxes` is [images, boxes, 4], and those that pad it have no area.
        """
        step = boxes.shape[1] if torch.compiler.is_compiling() else _BOXES_AT_ONCE
        closest, chosen, is_a_best = self._match(boxes[:, :step])
        for first in range(step, boxes.shape[1], step):
            closeness, other, also = self._match(boxes[:, first : first + step])
            chosen, is_a_best = torch.where(closeness > closest, other + first, chosen), is_a_best | also
            closest = torch.maximum(closest, closeness)
        matched = boxes.gather(1, chosen[..., None].expand(-1, -1, 4))
        width, height = intersection_sides(matched, self.corners).unbind(2)
        iou = width * height / (area(matched) + area(self.corners) - width * height)
        foreground = (iou >= _FOREGROUND_IOU) | is_a_best
        classes = labels.gather(1, chosen).where(foreground, torch.where(iou < _BACKGROUND_IOU, BACKGROUND, IGNORED))
        return classes, _encode(matched, self.corners).where(foreground[..., None], 0)

    def _match(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each anchor's highest closeness, the box that gives it, and whether the anchor is any box's best.

        Closeness is the intersection over the sum of both areas, which rises with the IoU. An intersection is a width,
        which depends on the anchor's column, times a height, which depends on its row. So the best anchors of a box
        lie where its best rows and columns cross, and each pair of a box and an anchor takes one product.
        """
        overlaps, areas, boxes = [], [], boxes[:, :, None, None]
        for grid, level in zip(self.grids, self.corners.split(self.counts), strict=True):
            diagonal = level.view(grid * grid, PER_CELL, 4)[:: grid + 1]
            overlaps.append(intersection_sides(boxes, diagonal).unbind(-1))  # Each is [images, boxes, grid, PER_CELL].
            areas.append(area(boxes) + area(diagonal[:1]))
        largest = torch.cat([widths.amax(2, True) * heights.amax(2, True) for widths, heights in overlaps], 2)
        highest = largest / (torch.cat(areas, 2) - largest)
        has_a_best = (highest >= _TIE * highest.amax((2, 3), True)) & (largest > 0)
        levels = []
        for (widths, heights), both, wanted in zip(overlaps, areas, has_a_best.split(1, 2), strict=True):
            across = widths / both
            rows, columns = (heights == heights.amax(2, True)) & wanted, across >= _TIE * across.amax(2, True)
            is_a_best = torch.einsum("ibya,ibxa->iyxa", rows.float(), columns.float()) > 0
            # torch.compile stores what has two uses. That suits `across`, but this product would take 11 GB.
            levels.append((*(heights[:, :, :, None] * across[:, :, None]).max(1), is_a_best))
        closeness, chosen, is_a_best = (
            torch.cat([each.flatten(1) for each in part], 1) for part in zip(*levels, strict=True)
        )
        return closeness, chosen, is_a_best


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection_sides(one: Tensor, other: Tensor) -> Tensor:
    return (torch.minimum(one[..., 2:], other[..., 2:]) - torch.maximum(one[..., :2], other[..., :2])).clamp(min=0)


def decode(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Return boxes in fp32. In bf16, coordinates above 512 would move in steps of 4 pixels."""
    offsets, (centres, sizes) = offsets.float(), _centres_and_sizes(anchors)
    centres = offsets[..., :2] * sizes + centres
    halves = offsets[..., 2:].clamp(max=_LARGEST_LOG_SIZE).exp() * sizes / 2
    return torch.cat([centres - halves, centres + halves], -1)


def _encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    (centres, sizes), (anchor_centres, anchor_sizes) = _centres_and_sizes(boxes), _centres_and_sizes(anchors)
    return torch.cat([(centres - anchor_centres) / anchor_sizes, (sizes / anchor_sizes).log()], -1)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sizes / 2, sizes
