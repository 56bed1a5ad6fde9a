"""ResNet v1.5, with torchvision's parameter names and the MLPerf reference's initialisation."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.ops.kernels import Kernels

_STEM_CHANNELS = 64
_TRUNCATED_STD = 0.87962566103423978  # The deviation of a standard normal that is truncated at two deviations.


@dataclass(frozen=True)
class ResNetShape:
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64  # The width inside the first stage's bottlenecks, which is torchvision's `width_per_group`.
    classes: int = 1000


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.conv1, self.bn1 = _conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample: Any = None
        if inputs != outputs:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        convolve, normalize = self.kernels.convolution, self.kernels.batch_norm
        y = normalize(convolve(x, self.conv1), self.bn1)
        y = convolve(normalize(convolve(y, self.conv2), self.bn2), self.conv3)
        if self.downsample is not None:
            x = normalize(convolve(x, self.downsample[0]), self.downsample[1], relu=False)
        return normalize(y, self.bn3, shortcut=x)


class ResNet(nn.Module):
    def __init__(self, shape: ResNetShape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.conv1, self.bn1 = _conv(3, _STEM_CHANNELS, 7, stride=2), nn.BatchNorm2d(_STEM_CHANNELS)
        self.layer1, self.layer2, self.layer3, self.layer4 = (_stage(shape, index, kernels) for index in range(4))
        self.fc = nn.Linear(2048, shape.classes)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def forward(self, images: Tensor) -> Tensor:
        x = self.kernels.stem_convolution(images, self.conv1.weight)
        x = F.max_pool2d(self.kernels.batch_norm(x, self.bn1), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def _stage(shape: ResNetShape, index: int, kernels: Kernels) -> nn.Sequential:
    width, outputs = shape.width << index, 256 << index
    inputs, stride = (outputs // 2, 2) if index else (_STEM_CHANNELS, 1)
    first = Bottleneck(inputs, width, outputs, stride, kernels)
    others = (Bottleneck(outputs, width, outputs, 1, kernels) for _ in range(1, shape.blocks[index]))
    return nn.Sequential(first, *others)


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    std = (2 / (inputs * size * size)) ** 0.5 / _TRUNCATED_STD  # Keras' he_normal is truncated and uses fan-in.
    nn.init.trunc_normal_(conv.weight, std=std, a=-2 * std, b=2 * std)
    return conv
