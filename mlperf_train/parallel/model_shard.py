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

from mlperf_train.parallel.compat import all_gather_autograd, reduce_scatter_autograd

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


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
class ModelShard:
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
        return x if self.tp.size == 1 else all_gather_autograd(x.contiguous(), 0, self.tp.group)

    def gather_then(self, x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        return product(self.gather_tokens(x))

    def then_scatter(self, x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        """The ranks' products are summed, and each keeps its own tokens."""
        return (
            product(x)
            if self.tp.size == 1
            else reduce_scatter_autograd(product(x).contiguous(), "sum", 0, self.tp.group)
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """All are [rows, length / CP, heads, size]. `attention` sees [rows, length, heads / CP, size]."""
        if self.cp.size == 1:
            return attention(query, key, value)
        parts = self._heads_by_rank(query, key, value)
        traded = self._whole_rows(self._trade(torch.cat(parts, dim=3)))
        attended = attention(*traded.split([part.shape[3] for part in parts], dim=2))
        return self._all_heads(self._trade(self._tokens_by_rank(attended)))

    # A trade sends and receives [CP, rows, length / CP, heads / CP, size].

    def _heads_by_rank(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if (copies := self.cp.size // math.gcd(key.shape[2], self.cp.size)) > 1:  # Too few to give each rank its own.
            key, value = key.repeat_interleave(copies, dim=2), value.repeat_interleave(copies, dim=2)
        return [part.unflatten(2, (self.cp.size, -1)).movedim(2, 0) for part in (query, key, value)]

    def _whole_rows(self, traded: Tensor) -> Tensor:
        return traded.transpose(0, 1).flatten(1, 2)

    def _tokens_by_rank(self, attended: Tensor) -> Tensor:
        return attended.unflatten(1, (self.cp.size, -1)).transpose(0, 1)

    def _all_heads(self, traded: Tensor) -> Tensor:
        return traded.movedim(0, 2).flatten(2, 3)

    def _trade(self, parts: Tensor) -> Tensor:
        return collectives.all_to_all_single_autograd(parts.contiguous(), None, None, self.cp.group)
