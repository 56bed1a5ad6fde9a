"""ResNeXt with frozen batch norms, under torchvision's parameter names."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.benchmarks.retinanet.shape import GROUP_WIDTH, STAGES, RetinaNetShape
from mlperf_train.ops.kernels import Kernels

_EPSILON = 1e-5
_MEANS, _DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FrozenNorm(nn.Module):
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, scale: float = 1.0) -> None:
        super().__init__()
        for name, value in {"weight": scale, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((channels,), value))

    def folded_into(self, conv: nn.Conv2d) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of both as one convolution. Adam must still see the unscaled weight."""
        scale = self.weight * (self.running_var + _EPSILON).rsqrt()
        return conv.weight * scale[:, None, None, None], self.bias - self.running_mean * scale


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, stage: int, shape: RetinaNetShape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        width, outputs = shape.groups * GROUP_WIDTH << stage, 4 * shape.stem << stage
        stride = 2 if stage and inputs != outputs else 1
        self.conv1, self.bn1 = _conv(inputs, width, 1), FrozenNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride, shape.groups), FrozenNorm(width)
        # Without a checkpoint nothing normalises, and this scale keeps the sum of all blocks from growing.
        self.conv3, self.bn3 = _conv(width, outputs, 1), FrozenNorm(outputs, sum(shape.blocks) ** -0.5)
        self.downsample: Any = None
        if inputs != outputs:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, stride), FrozenNorm(outputs, 0.5**0.5))

    def forward(self, x: Tensor) -> Tensor:
        y = self._convolve(self._convolve(x, self.conv1, self.bn1).relu_(), self.conv2, self.bn2).relu_()
        shortcut = x if self.downsample is None else self._convolve(x, *self.downsample)
        return self._convolve(y, self.conv3, self.bn3).add_(shortcut).relu_()

    def _convolve(self, x: Tensor, conv: nn.Conv2d, norm: FrozenNorm) -> Tensor:
        return self.kernels.biased_convolution([x], *norm.folded_into(conv), conv.stride[0], conv.groups)[0]


class ResNeXt(nn.Module):
    means: Tensor
    deviations: Tensor

    def __init__(self, shape: RetinaNetShape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.register_buffer("means", 255 * torch.tensor(_MEANS), persistent=False)
        self.register_buffer("deviations", 255 * torch.tensor(_DEVIATIONS), persistent=False)
        self.conv1, self.bn1 = _conv(3, shape.stem, 7, stride=2), FrozenNorm(shape.stem)
        self.layer1, self.layer2, self.layer3, self.layer4 = (_layer(stage, shape, kernels) for stage in range(4))
        for frozen in (self.conv1, self.layer1, self.layer2, self.layer3, self.layer4)[: STAGES - shape.trained_stages]:
            frozen.requires_grad_(False)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Take uint8 [images, height, width, 3], and return the outputs of the last three layers."""
        weight, shift = self.bn1.folded_into(self.conv1)
        x = self.kernels.stem_convolution(((pixels - self.means) / self.deviations).permute(0, 3, 1, 2), weight)
        x = F.max_pool2d(x, 3, stride=2, padding=1)  # The shift and the ReLU commute with it, and so see fewer pixels.
        fine = self.layer2(self.layer1((x + shift.to(x.dtype)[:, None, None]).relu_()))
        middle = self.layer3(fine)
        return [fine, middle, self.layer4(middle)]


def _layer(stage: int, shape: RetinaNetShape, kernels: Kernels) -> nn.Sequential:
    inputs = [2 * shape.stem << stage if stage else shape.stem, *[4 * shape.stem << stage] * (shape.blocks[stage] - 1)]
    return nn.Sequential(*(Bottleneck(channels, stage, shape, kernels) for channels in inputs))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
    return conv
