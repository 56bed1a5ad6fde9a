"""Wait for async TP and CP collectives. torch's operators wait implicitly, but another library's kernels do not.

Nor does a compiled region reliably: torch's releases differ in how it treats an input that is still in flight.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def awaited(tensor: Tensor) -> Tensor:
    """Return an input that a library's kernel or a compiled region may read."""
    return _Await.apply(tensor) if isinstance(tensor, AsyncCollectiveTensor) else tensor


def with_awaited_gradient(output: Tensor) -> Tensor:
    if output.requires_grad:
        output.register_hook(_arrived)
    return output


def _arrived(tensor: Tensor) -> Tensor:
    return tensor.wait().detach() if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Await(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _arrived(tensor)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        return upstream[0]
