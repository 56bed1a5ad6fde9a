"""Adagrad without decay, for dense weights and for the rows of embedding tables. Nothing is read from the device.

The accumulators start at 0, so zeroing them resets the optimizer.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor


def update_weights(
    weights: list[Tensor], gradients: list[Tensor], squares: list[Tensor], rate: float | Tensor, epsilon: float
) -> None:
    torch._foreach_addcmul_(squares, gradients, gradients)
    divisors = torch._foreach_add(torch._foreach_sqrt(squares), epsilon)
    torch._foreach_sub_(weights, torch._foreach_mul(torch._foreach_div(gradients, divisors), rate))


class Adagrad(torch.optim.Optimizer):
    """Unlike torch's, it takes the learning rate as a device tensor too, which a CUDA graph needs."""

    def __init__(self, parameters: Iterable[Tensor], epsilon: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "epsilon": epsilon})
        self.update_weights: Callable[..., None] = update_weights  # A back end may fuse it into one pass.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = group["params"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["square"] = torch.zeros_like(weight)
            gradients, squares = [each.grad for each in weights], [self.state[each]["square"] for each in weights]
            self.update_weights(weights, gradients, squares, group["lr"], group["epsilon"])


class Bags(NamedTuple):
    """Divides the columns of a [samples, lookups] matrix of row numbers into runs, whose rows are summed."""

    starts: Tensor  # Each bag's first column, and then the number of columns.
    of_column: Tensor

    @staticmethod
    def of_sizes(sizes: Sequence[int], device: torch.device) -> "Bags":
        starts, of_column = [0, *accumulate(sizes)], [bag for bag, size in enumerate(sizes) for _ in range(size)]
        return Bags(*(torch.tensor(each, dtype=torch.int32, device=device) for each in (starts, of_column)))

    @property
    def number(self) -> int:
        return len(self.starts) - 1


class TableKernels:
    """These versions run on any device, with shapes that do not depend on the values. A back end may replace them.

    `weights` and `squares` are fp32 [rows, width], and `keys` is int32 [samples, lookups]. All are contiguous.
    """

    def pool(self, weights: Tensor, keys: Tensor, bags: Bags, dtype: torch.dtype) -> Tensor:
        """Return each bag's sum, as [samples, bags, width]. It is rounded to `dtype` once."""
        rows = weights.index_select(0, keys.flatten().long()).view(*keys.shape, weights.shape[1])
        return rows.new_zeros(len(keys), bags.number, weights.shape[1]).index_add_(1, bags.of_column, rows).to(dtype)

    def update(
        self,
        weights: Tensor,
        squares: Tensor,
        keys: Tensor,
        bags: Bags,
        gradients: Tensor,
        scale: float,
        rate: Tensor,
        epsilon: float,
    ) -> None:
        """Apply Adagrad to the rows in `keys`. `scale` times `gradients` is the gradient of what `pool` returned.

        A row's gradient is the fp32 sum over all its uses, so the result is that of dense Adagrad.
        """
        rows, places = keys.flatten().sort(stable=True)
        groups = torch.cat([rows.new_zeros(1), (rows[1:] != rows[:-1]).to(rows.dtype)]).cumsum(0)
        uses = gradients.index_select(1, bags.of_column).flatten(0, 1).index_select(0, places).float()
        # Every use of a row gets the row's whole gradient, and so writes the same result.
        total, rows = torch.zeros_like(uses).index_add_(0, groups, uses).index_select(0, groups) * scale, rows.long()
        square = squares.index_select(0, rows).addcmul_(total, total)
        squares.index_copy_(0, rows, square)
        weights.index_copy_(0, rows, weights.index_select(0, rows) - total / (square.sqrt() + epsilon) * rate)
