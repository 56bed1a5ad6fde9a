"""Operations that a back end may replace with faster ones. These versions run on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Kernels:
    one_graph = False  # Whether a block that uses them compiles without a graph break.

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        return F.linear(rows, weight)

    def stem_convolution(self, images: Tensor, weight: Tensor) -> Tensor:
        """ResNet's first layer: three channels, 7 x 7, stride 2."""
        return F.conv2d(images, weight, stride=2, padding=3)

    def dropout(self, values: Tensor, rate: float) -> Tensor:
        return F.dropout(values, rate) if rate else values

    @torch.compiler.disable
    def packed_attention(self, qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
        """Attention within each of the sequences that lie end to end in `qkv`, of shape [tokens, 3, heads, size].

        `boundaries` holds each sequence's first token, then the token count. No sequence exceeds `longest`.
        """
        outputs = []
        for sequence in qkv.split(boundaries.diff().tolist()):
            query, key, value = sequence.permute(1, 2, 0, 3)
            probabilities = torch.softmax(query * query.shape[-1] ** -0.5 @ key.mT, dim=-1)
            outputs.append((self.dropout(probabilities, dropout) @ value).transpose(0, 1))
        return torch.cat(outputs)
