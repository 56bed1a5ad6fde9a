"""Operations that a back end may replace with faster ones. These versions run, and compile, on any device."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.ops.fp8 import BothWays, cast_both_ways
from mlperf_train.ops.matmuls import Matmuls
from mlperf_train.settings import Settings

_Self = TypeVar("_Self", bound="Kernels")


class Kernels:
    whole_rows = True  # Whether `packed_attention` needs rows of `longest` tokens, which no sequence crosses.
    max_logits = 2**25  # The most logits that a language model's loss holds at once.
    keeps_scores = False  # Whether packed or dropout attention saves length x length values for the backward pass.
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

    def batch_norm(self, x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        """Apply batch norm, then add the optional shortcut, then apply the optional ReLU."""
        y = norm(x) if shortcut is None else norm(x).add_(shortcut)
        return y.relu_() if relu else y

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
