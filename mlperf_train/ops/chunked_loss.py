"""A language model's head and cross-entropy, with only one chunk of logits in memory at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.ops.kernels import Kernels

# A chunk's token losses, and the gradients of their weighted sum with respect to its hidden states and to the head.
ChunkResults = tuple[Tensor, Tensor | None, Tensor | None]
ComputeChunk = Callable[[Tensor, Tensor, Tensor], ChunkResults]  # It takes hidden states, targets and weights.
Gather = Callable[[Tensor], Tensor]  # It concatenates a tensor of each rank that holds some of the head's words.


class TokenLosses(nn.Module):
    """This is a module so that it gets compiled, into one kernel that makes no fp32 copy of the logits."""

    def __init__(self, gather: Gather | None = None) -> None:
        """With `gather`, targets count from this rank's first word. A loss is 0 on the ranks that lack its target."""
        super().__init__()
        self.gather = gather

    def forward(self, logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """Return each token's cross-entropy and, if `with_gradient`, its gradient with respect to the logits."""
        with torch.autocast(logits.device.type, enabled=False):
            if self.gather:
                log_probabilities = logits - self.gather(logits.float().logsumexp(1)[None]).logsumexp(0)[:, None]
                held = targets.clamp(0, logits.shape[1] - 1)
                losses = -log_probabilities.gather(1, held[:, None])[:, 0] * (held == targets)
            else:
                log_probabilities = logits.log_softmax(1, dtype=torch.float32)
                losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
            if not with_gradient:
                return losses, None
            hits = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
            return losses, log_probabilities.exp_().add_(hits, alpha=-1).to(logits.dtype)

    def bind(
        self, head: Tensor, dtype: torch.dtype, kernels: Kernels, for_hidden: bool, for_head: bool
    ) -> ComputeChunk:
        """Cast `head` once, and return the function that computes a chunk with it. The flags ask for gradients."""
        head = head.to(dtype)

        def compute(hidden: Tensor, targets: Tensor, weights: Tensor) -> ChunkResults:
            losses, grad = self(kernels.linear(hidden, head), targets, for_hidden or for_head)
            hidden_gradient = (grad @ head) * weights[:, None] if for_hidden else None
            return losses, hidden_gradient, grad.T @ (hidden * weights[:, None]).to(dtype) if for_head else None

        return compute


def chunked_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, kernels: Kernels, token_losses: TokenLosses
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the token losses, and its terms, which are shaped like `targets` and detached."""
    if head.requires_grad and not torch.is_grad_enabled():
        head = head.detach()
    total, terms = _ChunkedCrossEntropy.apply(hidden, head, targets.flatten(), weights.flatten(), kernels, token_losses)
    return total, terms.view_as(targets)


def chunk_tokens(tokens: int, vocabulary: int, kernels: Kernels) -> int:
    """Return the tokens per chunk. Repeated halving gives all chunks one shape where the count allows it."""
    while tokens > 1 and tokens * vocabulary > kernels.max_logits:
        tokens = -(-tokens // 2)
    return tokens


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradient in the forward pass, so that logits are neither stored nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, kernels: Kernels, loss_fn: TokenLosses
    ) -> tuple[Tensor, Tensor]:
        for_hidden, for_head = ctx.needs_input_grad[:2]
        hidden_gradient, head_gradient = torch.empty_like(hidden) if for_hidden else None, None
        ctx.head_dtype, compute = head.dtype, loss_fn.bind(head, hidden.dtype, kernels, for_hidden, for_head)
        terms, size = torch.empty_like(weights), chunk_tokens(len(hidden), len(head), kernels)
        for first in range(0, len(hidden), size):
            rows = slice(first, first + size)
            losses, of_rows, part = compute(hidden.detach()[rows], targets[rows], weights[rows])
            terms[rows] = losses * weights[rows]
            if hidden_gradient is not None and of_rows is not None:
                hidden_gradient[rows] = of_rows
            if part is not None:
                head_gradient = part if head_gradient is None else head_gradient.float().add_(part)
        ctx.save_for_backward(hidden_gradient, head_gradient)
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head = ctx.saved_tensors
        factor = upstream[0].view(1, 1)  # Unlike a scalar, this takes part in type promotion, so one pass also upcasts.
        hidden_gradient = None if hidden is None else hidden * upstream[0]
        head_gradient = None if head is None else head * factor.to(ctx.head_dtype)
        return hidden_gradient, head_gradient, None, None, None, None
