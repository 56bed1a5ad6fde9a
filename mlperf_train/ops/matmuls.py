"""The interface for a transformer block's matmuls. These base classes compute in the back end's own precision.

An FP8 provider extends both. The model owns the weights, so loading, sharding and saving do not depend on the provider.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mlperf_train.errors import InputError

# Without a checkpoint policy, older compilers save all outputs of an autograd function in a recomputed block.
_NEEDS_POLICY = torch.__version__ < "2.14"

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # Its inputs and its output are [rows, length, heads, size].
Product = Callable[[Tensor], Tensor]


def _keep_nothing() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts([])


class Matmul(nn.Module):
    """Multiplies by one weight matrix. It has no parameters and adds nothing to a state dict."""

    accumulates = False  # Whether it can add the weight's gradient to a total inside the matmul.

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(rows, weight, bias)

    def begin_step(self, micro_batches: int, total: Tensor | None) -> None:
        """Announce new values of a trained weight, which last for that many micro-batches.

        If it `accumulates`, it may add any of their gradients to `total` in place of passing them to autograd.
        """

    def in_pieces(self, weight: Tensor) -> tuple[Product, Product | None]:
        """Return a function that multiplies a piece of the rows, and one that takes all rows for the weight's gradient.

        A gradient for each piece would cost more in memory traffic than overlap gains. The second function returns a
        placeholder for the whole product, which must receive that product's gradient. Without it, the first one serves.
        """
        if not (weight.requires_grad and torch.is_grad_enabled()) or self.accumulates:
            return lambda rows: self(rows, weight), None
        return self._in_pieces(weight)

    def _in_pieces(self, weight: Tensor) -> tuple[Product, Product]:
        device = weight.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        fixed = weight.detach().to(dtype)
        return lambda rows: F.linear(rows, fixed), lambda rows: _WeightGradient.apply(rows.detach().to(dtype), weight)

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        """Return the most compact form of a frozen weight. The caller must pass that form to `forward`."""
        return weight


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return placeholder_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream[0].T @ ctx.saved_tensors[0]


def placeholder_product(rows: Tensor, weight: Tensor) -> Tensor:
    return rows.new_zeros(()).expand(len(rows), len(weight))


class Matmuls:
    precision: str | None = None  # The rules' name for the precision, if it is lower than the back end's.
    description = ""  # The provider and its recipe, for the log.
    alignment = 1  # Both dimensions of a weight, and the number of rows, must be multiples of this.
    traceable = True  # Whether a block that uses these matmuls compiles as one graph.
    checks_recomputed_shapes = True  # Whether `checkpoint` compares recomputed shapes with the original ones.
    attention_precision: str | None = None  # The rules' name for the precision of `new_attention`, if it is lower.
    switch_step: int | None = None  # The optimizer steps after which a run calls `switch`.

    def new(self, inputs: int, outputs: int) -> Matmul:
        """Return the Matmul for one weight. It is called while the model is built on the meta device."""
        self.require_aligned_sides(inputs, outputs)
        return Matmul()

    def new_attention(self, head_size: int) -> Attention | None:
        """Return one block's causal attention in `attention_precision`, or None if the back end's kernel applies."""
        return None

    def verify(self, device: torch.device) -> None:
        """Raise InputError if the device would not compute, in the stated precision, what the model has asked for."""

    def forward_pass(self) -> AbstractContextManager[object]:
        """Return a context that wraps each forward pass, but never the backward pass."""
        return nullcontext()

    def checkpoint(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        policy: dict = {"context_fn": _keep_nothing} if _NEEDS_POLICY and torch.compiler.is_compiling() else {}
        check = "default" if self.checks_recomputed_shapes else "none"
        # The reentrant form would give the first adapters no gradient, since their input is frozen.
        return checkpoint(function, *arguments, use_reentrant=False, determinism_check=check, **policy)

    def reset(self) -> None:
        """Reset any scaling state and the precision, so that no warm-up or earlier run affects the next run."""

    def scales(self, modules: dict[str, nn.Module]) -> dict[str, Any]:
        """Return, for a checkpoint, the scales that these modules carry from one step to the next."""
        return {}

    def set_scales(self, modules: dict[str, nn.Module], scales: dict[str, Any]) -> None:
        """Restore what `scales` returned."""

    def switch(self) -> str:
        """Change to a higher precision for the rest of this model's life, and return the rules' name for it."""
        raise NotImplementedError

    def rehearsing_switch(self) -> AbstractContextManager[None]:
        """Return a context in which the matmuls compute as they will after `switch`."""
        raise NotImplementedError

    def require_aligned_sides(self, inputs: int, outputs: int) -> None:
        for side in (inputs, outputs):
            self.require_aligned(side, "each side of a matrix, after TP has split it,")

    def require_aligned(self, count: int, what: str) -> None:
        if count % self.alignment:
            name = str(self.precision).upper()
            raise InputError(f"{name} needs {what} in multiples of {self.alignment}, and here it is {count}")
