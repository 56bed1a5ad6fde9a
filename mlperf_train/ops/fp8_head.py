"""A language model's head with its three matmuls in FP8: E4M3 for the operands, and E5M2 for the logits' gradient."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.errors import InputError
from mlperf_train.ops.chunked_loss import ChunkResults, ComputeChunk, Gather, TokenLosses
from mlperf_train.ops.fp8 import ALIGNMENT, E4M3, E5M2, BothWays, Scaled, cast, multiply, scale_of
from mlperf_train.ops.kernels import Kernels

# The logits' gradient lies between -1 and 1, so its scale is known without a pass over it. E5M2 then keeps
# probabilities down to 3e-10. E4M3 would end at 4e-6, which is half the mean probability in 128,256 words.
_GRADIENT_SCALE = 1 / torch.finfo(E5M2).max


def new_token_losses(kernels: Kernels, vocabulary: int, hidden: int, gather: Gather | None = None) -> TokenLosses:
    """Return the loss of a head of this size, in the precision that `kernels` asks for."""
    if kernels.fp8_head is None:
        return TokenLosses(gather)
    if vocabulary % ALIGNMENT or hidden % ALIGNMENT:
        raise InputError(
            f"FP8_HEAD=1 needs the vocabulary, after TP, and the hidden size in multiples of {ALIGNMENT}, "
            f"and here they are {vocabulary} and {hidden}. Set FP8_HEAD=0."
        )
    return Fp8TokenLosses(kernels.fp8_head, gather)


class Fp8TokenLosses(TokenLosses):
    """Evaluation keeps the plain head, since noise in the logits raises the loss that stops the clock."""

    def __init__(self, both_ways: BothWays, gather: Gather | None = None) -> None:
        super().__init__(gather)
        self.cast_head, self.chunk = _CastHead(both_ways), _Chunk(both_ways, gather)

    def compile(self, *arguments: Any, **options: Any) -> None:
        """The cast and a chunk are separate graphs. One graph of all chunks could hold all their logits at once."""
        super().compile(*arguments, **options)
        for region in (self.cast_head, self.chunk):
            region.compile(*arguments, **options)

    def bind(
        self, head: Tensor, dtype: torch.dtype, kernels: Kernels, for_hidden: bool, for_head: bool
    ) -> ComputeChunk:
        if not (for_hidden or for_head):
            return super().bind(head, dtype, kernels, for_hidden, for_head)
        gradient_scale = torch.full((), _GRADIENT_SCALE, device=head.device)
        return partial(self.chunk, *self.cast_head(head.detach()), gradient_scale, for_head)


class _CastHead(nn.Module):
    def __init__(self, both_ways: BothWays) -> None:
        super().__init__()
        self.both_ways = both_ways

    def forward(self, head: Tensor) -> tuple[Scaled, Scaled]:
        scale = scale_of(head, E4M3)
        transposed, values = self.both_ways(head, scale, E4M3, True)
        return Scaled(values, scale), Scaled(transposed, scale)


class _Chunk(nn.Module):
    """A token's weight multiplies the other operand or the product, so that it cannot make the gradient underflow."""

    def __init__(self, both_ways: BothWays, gather: Gather | None) -> None:
        super().__init__()
        self.both_ways, self.token_losses = both_ways, TokenLosses(gather)

    def forward(
        self,
        head: Scaled,
        transposed_head: Scaled,
        gradient_scale: Tensor,
        for_head: bool,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor,
    ) -> ChunkResults:
        tokens, dtype = len(hidden), hidden.dtype
        if padding := -tokens % ALIGNMENT:  # Tokens are the inner dimension of the head's gradient.
            hidden = F.pad(hidden, (0, 0, 0, padding))
            targets, weights = F.pad(targets, (0, padding)), F.pad(weights, (0, padding))
        scale = scale_of(hidden, E4M3)
        logits = multiply(Scaled(cast(hidden, scale, E4M3), scale), head, dtype, fast=True)
        losses, grad = self.token_losses(logits, targets, True)
        grad = cast(grad, gradient_scale, E5M2)
        hidden_gradient = multiply(Scaled(grad, gradient_scale), transposed_head, dtype) * weights[:, None]
        head_gradient = None
        if for_head:
            weighted = hidden * weights[:, None]
            scale = scale_of(weighted, E4M3)
            left = Scaled(self.both_ways(grad, gradient_scale, E5M2, False)[0], gradient_scale)
            head_gradient = multiply(left, Scaled(self.both_ways(weighted, scale, E4M3, False)[0], scale), dtype)
        return losses[:tokens], hidden_gradient[:tokens].to(dtype), head_gradient
