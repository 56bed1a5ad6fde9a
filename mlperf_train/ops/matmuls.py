"""Who multiplies a transformer block's matrices. These classes do it in the back end's own precision.

An FP8 provider extends both. The model keeps its weights, so that loading, sharding and saving are the same for all.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mlperf_train.errors import InputError

# Without one, an older compiler keeps all that an autograd function makes, though the block is recomputed.
_NEEDS_POLICY = torch.__version__ < "2.14"


def _keep_nothing() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts([])


class Matmul(nn.Module):
    """The product with one matrix. It has no parameters and adds nothing to a state dict."""

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(rows, weight, bias)

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        """The smallest form of a frozen weight. From now on, `forward` is given that."""
        return weight


class Matmuls:
    precision: str | None = None  # As the rules spell it, if it is lower than the back end's.
    description = ""  # The provider and its recipe, for the log.
    alignment = 1  # Both sides of a matrix, and the count of rows, must be multiples of this.
    traceable = True  # Whether a block that uses them compiles as one graph.
    checks_recomputed_shapes = True  # Whether `checkpoint` compares them with those of the first pass.

    def new(self, inputs: int, outputs: int) -> Matmul:
        """Called while a model is built on the meta device."""
        return Matmul()

    def forward_pass(self) -> AbstractContextManager[object]:
        """Around each call of a model, and never around its backward pass."""
        return nullcontext()

    def checkpoint(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        policy: dict[str, Any] = (
            {"context_fn": _keep_nothing} if _NEEDS_POLICY and torch.compiler.is_compiling() else {}
        )
        check = "default" if self.checks_recomputed_shapes else "none"
        # The reentrant form would give the first adapters no gradient, since their input is frozen.
        return checkpoint(function, *arguments, use_reentrant=False, determinism_check=check, **policy)

    def reset(self) -> None:
        """Forget what was learnt about scales, so that the warm-up leaves no trace."""

    def require_aligned_sides(self, inputs: int, outputs: int) -> None:
        for side in (inputs, outputs):
            self.require_aligned(side, "each side of a matrix, after TP has split it,")

    def require_aligned(self, count: int, what: str) -> None:
        if count % self.alignment:
            raise InputError(
                f"{str(self.precision).upper()} needs {what} in multiples of {self.alignment}, and here it is {count}"
            )
