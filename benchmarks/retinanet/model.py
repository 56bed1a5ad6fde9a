"""RetinaNet, under torchvision's parameter names. Each part is compiled alone, so that DDP can overlap between them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.benchmarks.retinanet.anchors import PER_CELL, Anchors
from mlperf_train.benchmarks.retinanet.backbone import ResNeXt
from mlperf_train.benchmarks.retinanet.detections import Candidates, Suppression, best_detections
from mlperf_train.benchmarks.retinanet.shape import RetinaNetShape
from mlperf_train.ops.kernels import Kernels

_HEAD_LAYERS = 4
_HEAD_DEVIATION, _HEAD_WIDTH = 0.01, 256
_PRIOR = 0.01  # Every class starts with this probability.


class Pyramid(nn.Module):
    def __init__(self, shape: RetinaNetShape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, width, inputs = kernels, shape.pyramid_width, [8 * shape.stem << level for level in range(3)]
        self.inner_blocks: Any = nn.ModuleList(nn.Sequential(nn.Conv2d(each, width, 1)) for each in inputs)
        self.layer_blocks: Any = nn.ModuleList(nn.Sequential(_conv(width, width)) for _ in inputs)
        self.extra_blocks: Any = nn.ModuleDict({name: _conv(width, width, stride=2) for name in ("p6", "p7")})
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.kaiming_uniform_(conv.weight, a=1)
                nn.init.zeros_(conv.bias)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        def convolve(x: Tensor, conv: Any) -> Tensor:
            return self.kernels.biased_convolution([x], conv.weight, conv.bias, conv.stride[0])[0]

        sums = [convolve(x, block[0]) for x, block in zip(features, self.inner_blocks, strict=True)]
        for level in (1, 0):  # CUDA's autocast enlarges in fp32.
            sums[level] = sums[level] + F.interpolate(sums[level + 1], scale_factor=2).to(sums[level].dtype)
        levels = [convolve(x, block[0]) for x, block in zip(sums, self.layer_blocks, strict=True)]
        p6 = convolve(levels[-1], self.extra_blocks["p6"])
        return [*levels, p6, convolve(p6.relu(), self.extra_blocks["p7"])]


class Head(nn.Module):
    def __init__(self, width: int, last_name: str, outputs: int, last_bias: float, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self._last_name, self._outputs = kernels, last_name, outputs
        self.conv: Any = nn.ModuleList(nn.Sequential(_conv(width, width)) for _ in range(_HEAD_LAYERS))
        self.add_module(last_name, last := _conv(width, PER_CELL * outputs))
        # With the official deviation, hardly any signal would pass a narrow head. He's is the upper limit.
        inner_deviation = min(_HEAD_DEVIATION * _HEAD_WIDTH / width, math.sqrt(2 / (9 * width)))
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.normal_(conv.weight, std=_HEAD_DEVIATION if conv is last else inner_deviation)
                nn.init.constant_(conv.bias, last_bias if conv is last else 0)

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        """Return [images, anchors, outputs] for each level. Joining the levels would copy all logits."""
        convolve, last = self.kernels.biased_convolution, getattr(self, self._last_name)
        for block in self.conv:
            levels = [x.relu_() for x in convolve(levels, block[0].weight, block[0].bias)]
        levels = convolve(levels, last.weight, last.bias)
        return [x.permute(0, 2, 3, 1).reshape(len(x), -1, self._outputs) for x in levels]


class Loss(nn.Module):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def forward(self, logits: list[Tensor], offsets: list[Tensor], classes: Tensor, wanted: Tensor) -> Tensor:
        """Return the sum over the images, each divided by its own count of foreground anchors."""
        foreground = classes >= 0
        losses = ((torch.cat(offsets, 1).float() - wanted).abs().sum(2) * foreground).sum(1)
        for level, of_level in zip(logits, classes.split([each.shape[1] for each in logits], 1), strict=True):
            losses = losses + self.kernels.focal_loss(level, of_level)
        return (losses / foreground.sum(1).clamp(min=1)).sum()


class RetinaNet(nn.Module):
    def __init__(self, shape: RetinaNetShape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, width = kernels, shape.pyramid_width
        self.backbone: Any = nn.ModuleDict({"body": ResNeXt(shape, kernels), "fpn": Pyramid(shape, kernels)})
        self.head: Any = nn.ModuleDict()
        self.head["classification_head"] = Head(width, "cls_logits", shape.classes, -math.log(1 / _PRIOR - 1), kernels)
        self.head["regression_head"] = Head(width, "bbox_reg", 4, 0, kernels)
        self.anchors, self.loss = Anchors(shape), Loss(kernels)
        self.candidates, self.suppression = Candidates(shape.image_size), Suppression()

    def parts(self) -> list[nn.Module]:
        return [
            *self.backbone.values(),
            *self.head.values(),
            self.anchors,
            self.loss,
            self.candidates,
            self.suppression,
        ]

    def forward(self, pixels: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        targets = self.anchors(boxes, labels)  # Its temporaries are gone before the activations fill the memory.
        return self.loss(*self.predict(pixels), *targets)

    def predict(self, pixels: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        levels = self.backbone["fpn"](self.backbone["body"](pixels))
        return self.head["classification_head"](levels), self.head["regression_head"](levels)

    def detect(self, pixels: Tensor) -> Tensor:
        candidates = self.candidates(*self.predict(pixels), self.anchors.corners)
        return best_detections(candidates, self.suppression, self.kernels.fixed_shapes)


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)
