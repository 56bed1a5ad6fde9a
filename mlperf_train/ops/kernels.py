"""Operations that a back end may replace with faster ones. These versions run, and compile, on any device."""

from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.ops.fp8 import BothWays, cast_both_ways
from mlperf_train.ops.group_norm import group_norm_by_channel
from mlperf_train.ops.matmuls import Matmuls
from mlperf_train.settings import Settings

BACKGROUND, IGNORED = -1, -2  # The classes in `focal_loss` of a row without an object, and of one that has no loss.
FOCAL_ALPHA = 0.25

_Self = TypeVar("_Self", bound="Kernels")


class Kernels:
    whole_rows = True  # Whether `packed_attention` needs rows of `longest` tokens, which no sequence crosses.
    max_logits = 2**25  # The most logits that a language model's loss holds at once.
    keeps_scores = False  # Whether packed or dropout attention saves length x length values for the backward pass.
    fixed_shapes = True  # Whether a shape that depends on values would recompile, or wait for the device.
    image_layout = torch.channels_last
    fp8_head: BothWays | None = None  # If a language model trains its head in FP8, the cast that it uses.

    def __init__(self, matmuls: Matmuls | None = None) -> None:
        self.matmuls = matmuls or Matmuls()

    def with_head(self: _Self, settings: Settings, cast: BothWays = cast_both_ways) -> _Self:
        """Apply FP8_HEAD, which has no effect unless the matmuls are in FP8 or FP4."""
        self.fp8_head = cast if settings.fp8_head and self.matmuls.precision else None
        return self

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Multiply by a language model's head, in the compute precision."""
        return F.linear(rows, weight)

    def stem_convolution(self, images: Tensor, weight: Tensor) -> Tensor:
        """Apply a convolutional network's first layer: three channels, 7 x 7, stride 2."""
        return F.conv2d(images, weight, stride=2, padding=3)

    def convolution(self, x: Tensor, layer: nn.Conv2d) -> Tensor:
        """Apply any later convolution. `layer` has no bias and no groups."""
        return layer(x)

    def biased_convolution(
        self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor, stride: int = 1, groups: int = 1
    ) -> list[Tensor]:
        """Apply one convolution to each of `inputs`, which may differ in size. It is padded by half its width."""
        return [F.conv2d(x, weight, bias, stride, weight.shape[2] // 2, groups=groups) for x in inputs]

    def focal_loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Sum the sigmoid focal loss with gamma 2 over each image. `logits` is [images, rows, classes].

        Compiled, this is one kernel for each pass, and stores nothing of the logits' size but their gradient.
        """
        is_right = classes[..., None] == torch.arange(logits.shape[2], device=logits.device)
        errors = torch.where(is_right, -logits, logits).float()
        losses = torch.where(is_right, FOCAL_ALPHA, 1 - FOCAL_ALPHA) * errors.sigmoid().square() * F.softplus(errors)
        return (losses.sum(2) * (classes != IGNORED)).sum(1)

    def batch_norm(self, x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        """Apply batch norm, then add the optional shortcut, then apply the optional ReLU."""
        y = norm(x) if shortcut is None else norm(x).add_(shortcut)
        return y.relu_() if relu else y

    # In the next three, images are [count, height, width, channels] and weights [outputs, height, width, inputs].

    def pixel_convolution(self, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        """Apply a convolution of size 1, or of size 3 with padding."""
        if weight.shape[1] == 1:
            return F.linear(x, weight.flatten(1), bias)
        return F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, stride, 1).permute(0, 2, 3, 1)

    def doubling_convolution(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Repeat each pixel 2 x 2 times, and apply a convolution of size 3."""
        doubled = x[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).flatten(3, 4).flatten(1, 2)
        return self.pixel_convolution(doubled, weight, bias, 1)

    def group_norm(self, x: Tensor, norm: nn.GroupNorm, offset: Tensor | None = None, silu: bool = True) -> Tensor:
        """Add the optional [count, channels] offset, apply group norm, then apply the optional SiLU."""
        if torch.compiler.is_compiling():
            y = group_norm_by_channel(x, norm, offset)
        else:
            y = norm((x if offset is None else x + offset[:, None, None]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return (F.silu(y) if silu else y).to(x.dtype)

    def geglu(self, x: Tensor) -> Tensor:
        values, gates = x.chunk(2, dim=-1)
        return values * F.gelu(gates)

    def dropout(self, values: Tensor, rate: float) -> Tensor:
        return F.dropout(values, rate) if rate else values

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), epsilon).to(x.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE to [rows, length, heads, size]. `cos` and `sin` are fp32, of shape [length, 1, size / 2].

        Dimension i pairs with i + size/2, as in Hugging Face weights.
        """
        first, second = x.chunk(2, dim=-1)
        return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], dim=-1)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None, dropout: float = 0.0
    ) -> Tensor:
        """Attend over [rows, heads, length, size]. A query sees the keys where `key_mask` ([rows, keys]) is true."""
        mask = None if key_mask is None else key_mask[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, mask, dropout)

    def causal_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend causally over [rows, heads, length, size]. `key` and `value` may have fewer heads."""
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    def packed_attention(self, qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
        """Attend within each of the sequences that are concatenated in `qkv`, of shape [tokens, 3, heads, size].

        `boundaries` holds each sequence's first token, then the token count. A sequence has 0 to `longest` tokens.
        """
        query, key, value = qkv.unflatten(0, (-1, longest)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, block_mask(boundaries, len(qkv), longest), dropout)
        return attended.transpose(1, 2).flatten(0, 1)


def block_mask(boundaries: Tensor, tokens: int, longest: int) -> Tensor:
    """Return a [rows, 1, longest, longest] mask that is true where two tokens belong to the same sequence."""
    owners = (torch.arange(tokens, device=boundaries.device)[:, None] >= boundaries).sum(1).view(-1, 1, longest)
    return owners[..., None] == owners[..., None, :]
