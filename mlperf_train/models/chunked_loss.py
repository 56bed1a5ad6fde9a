"""A language model's head and cross-entropy, with only one chunk of logits in memory at a time."""

from typing import Any

import torch
from torch import Tensor

from mlperf_train.kernels import Kernels

CHUNK_TOKENS = 1024


def chunked_cross_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the tokens' losses, and its terms, shaped like `targets` and without a gradient."""
    if head.requires_grad and not torch.is_grad_enabled():
        head = head.detach()
    total, terms = _ChunkedCrossEntropy.apply(hidden, head, targets.flatten(), weights.flatten(), kernels)
    return total, terms.view_as(targets)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither stored nor computed twice."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        hidden_gradient = torch.empty_like(hidden) if context.needs_input_grad[0] else None
        head_gradient = torch.zeros_like(head) if context.needs_input_grad[1] else None
        terms = torch.empty_like(weights)
        for first in range(0, len(hidden), CHUNK_TOKENS):
            rows = slice(first, first + CHUNK_TOKENS)
            target, weight = targets[rows, None], weights[rows, None]
            log_probabilities = kernels.linear(hidden[rows], head).log_softmax(1, dtype=torch.float32)
            terms[rows] = -(log_probabilities.gather(1, target) * weight)[:, 0]
            if hidden_gradient is None and head_gradient is None:
                continue
            errors = log_probabilities.exp_().scatter_add_(1, target, torch.full_like(weight, -1)).to(head.dtype)
            if hidden_gradient is not None:
                hidden_gradient[rows] = (errors @ head) * weight
            if head_gradient is not None:
                head_gradient += errors.T @ (hidden[rows] * weight).to(head.dtype)
        context.save_for_backward(hidden_gradient, head_gradient)
        context.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * upstream[0] for saved in context.saved_tensors), None, None, None
