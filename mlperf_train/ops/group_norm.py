"""Group norm for channels-last images, written so that a compiler needs one pass for statistics and one for results."""

import torch
from torch import Tensor, nn


def scale_and_shift(mean: Tensor, variance: Tensor, norm: nn.GroupNorm, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the [images, channels] factors that normalise x + offset, given the mean and variance of x by channel."""
    grouped = len(mean), norm.num_groups, -1
    moved = (mean if offset is None else mean + offset).view(grouped)
    distance = moved - moved.mean(2, keepdim=True)
    group_variance = (variance.view(grouped) + distance.square()).mean(2, keepdim=True)
    scale = ((group_variance + norm.eps).rsqrt() * norm.weight.view(grouped[1:])).flatten(1)
    return scale, norm.bias + scale * (distance.flatten(1) - mean)


def group_norm_by_channel(x: Tensor, norm: nn.GroupNorm, offset: Tensor | None) -> Tensor:
    """torch's own formula reduces over a group's pixels and channels at once, which reads this layout in strides."""
    variance, mean = torch.var_mean(x.float(), dim=(1, 2), correction=0)
    scale, shift = scale_and_shift(mean, variance, norm, offset)
    return x * scale[:, None, None] + shift[:, None, None]
