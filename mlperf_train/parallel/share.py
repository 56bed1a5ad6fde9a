"""One rank's share of a transformer layer under tensor and context parallelism, and the exchanges between shares.

Context parallelism gives each rank a stretch of every row. For attention the ranks trade that for all tokens of some
heads, so each does the same causal work. Tensor parallelism splits the matrices; between them, it splits the tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor

# torch has renamed these two.
_all_gather = getattr(collectives, "all_gather_single_autograd", None) or collectives.all_gather_tensor_autograd
_reduce_scatter = (
    getattr(collectives, "reduce_scatter_single_autograd", None) or collectives.reduce_scatter_tensor_autograd
)


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one coordinate only."""

    size: int = 1
    index: int = 0
    group: Any = None

    def part(self, count: int, first: int = 0) -> range:
        each = count // self.size
        return range(first + self.index * each, first + (self.index + 1) * each)


@dataclass(frozen=True)
class Share:
    tp: Axis = Axis()
    cp: Axis = Axis()

    def own_tokens(self, rows: Tensor) -> Tensor:
        """From [rows, length] to this rank's tokens, end to end."""
        return rows.chunk(self.cp.size, dim=1)[self.cp.index].flatten().chunk(self.tp.size)[self.tp.index]

    def row_sums(self, own: Tensor, rows: int) -> Tensor:
        """What this rank's tokens add to each row."""
        padding = self.tp.index * len(own), (self.tp.size - 1 - self.tp.index) * len(own)
        return torch.nn.functional.pad(own, padding).view(rows, -1).sum(1)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return x if self.tp.size == 1 else _all_gather(x.contiguous(), 0, self.tp.group)

    def gather_then(self, x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        return product(self.gather_tokens(x))

    def then_scatter(self, x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        return self._sum_and_scatter_tokens(product(x))

    def _sum_and_scatter_tokens(self, x: Tensor) -> Tensor:
        return x if self.tp.size == 1 else _reduce_scatter(x.contiguous(), "sum", 0, self.tp.group)

    def to_whole_rows(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Each from [rows, length / CP, heads, size] to [rows, length, heads / CP, size]."""
        if self.cp.size == 1:
            return query, key, value
        if (copies := self.cp.size // math.gcd(key.shape[2], self.cp.size)) > 1:  # Too few to give each rank its own.
            key, value = key.repeat_interleave(copies, dim=2), value.repeat_interleave(copies, dim=2)
        parts = [part.unflatten(2, (self.cp.size, -1)).movedim(2, 0) for part in (query, key, value)]
        traded = self._trade(torch.cat(parts, dim=3)).transpose(0, 1).flatten(1, 2)
        return traded.split([part.shape[3] for part in parts], dim=2)

    def to_all_heads(self, attended: Tensor) -> Tensor:
        if self.cp.size == 1:
            return attended
        return self._trade(attended.unflatten(1, (self.cp.size, -1)).transpose(0, 1)).movedim(0, 2).flatten(2, 3)

    def _trade(self, parts: Tensor) -> Tensor:
        return collectives.all_to_all_single_autograd(parts.contiguous(), None, None, self.cp.group)
