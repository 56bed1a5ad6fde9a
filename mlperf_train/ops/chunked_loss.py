"""A language model's head and cross-entropy, with only one chunk of logits in memory at a time."""

from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.ops.kernels import Kernels


class TokenLosses(nn.Module):
    """A module, so that it is compiled: that makes one kernel of it, and no fp32 copy of the logits."""

    def forward(self, logits: Tensor, targets: Tensor, differentiates: bool) -> tuple[Tensor, Tensor | None]:
        """Each token's cross-entropy, and its gradient."""
        with torch.autocast(logits.device.type, enabled=False):
            log_probabilities = logits.log_softmax(1, dtype=torch.float32)
            losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
            if not differentiates:
                return losses, None
            hits = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
            return losses, log_probabilities.exp_().add_(hits, alpha=-1).to(logits.dtype)


def chunked_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, kernels: Kernels, token_losses: TokenLosses
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the tokens' losses, and its terms, shaped like `targets` and without a gradient."""
    if head.requires_grad and not torch.is_grad_enabled():
        head = head.detach()
    total, terms = _ChunkedCrossEntropy.apply(hidden, head, targets.flatten(), weights.flatten(), kernels, token_losses)
    return total, terms.view_as(targets)


def chunk_tokens(tokens: int, vocabulary: int, kernels: Kernels) -> int:
    """Halved for as long as that is needed, so that all chunks have one shape where the count allows it."""
    while tokens > 1 and tokens * vocabulary > kernels.most_logits:
        tokens = -(-tokens // 2)
    return tokens


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        kernels: Kernels,
        token_losses: TokenLosses,
    ) -> tuple[Tensor, Tensor]:
        for_hidden, for_head = context.needs_input_grad[:2]
        hidden_gradient, head_gradient = torch.empty_like(hidden) if for_hidden else None, None
        context.head_dtype, head = head.dtype, head.to(hidden.dtype)
        terms, size = torch.empty_like(weights), chunk_tokens(len(hidden), len(head), kernels)
        for first in range(0, len(hidden), size):
            rows = slice(first, first + size)
            losses, errors = token_losses(kernels.linear(hidden[rows], head), targets[rows], for_hidden or for_head)
            terms[rows], weight = losses * weights[rows], weights[rows, None]
            if hidden_gradient is not None:
                hidden_gradient[rows] = (errors @ head) * weight
            if for_head:
                part = errors.T @ (hidden[rows] * weight).to(head.dtype)
                head_gradient = part if head_gradient is None else head_gradient.float().add_(part)
        context.save_for_backward(hidden_gradient, head_gradient)
        context.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head = context.saved_tensors
        factor = upstream[0].view(1, 1)  # With dimensions, its type counts, so one pass also widens the product.
        return (
            None if hidden is None else hidden * upstream[0],
            None if head is None else head * factor.to(context.head_dtype),
            *[None] * 4,
        )
