"""One rank's shard of a transformer layer under tensor and context parallelism, and the collectives between shards.

Context parallelism gives each rank a contiguous part of every row. For attention, an all-to-all exchanges that for all
tokens of some heads, which balances the causal work. Tensor parallelism splits the matrices, and splits the tokens
between the matmuls (sequence parallelism).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor

from mlperf_train.parallel.compat import all_gather_autograd, reduce_scatter_autograd

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
Product = Callable[[Tensor], Tensor]


class Layer(Protocol):
    def product(self, rows: Tensor) -> Tensor: ...

    def product_in_pieces(self) -> tuple[Product, Product | None]:
        """See `Matmul.in_pieces`."""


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

    def context_tokens(self, rows: Tensor) -> Tensor:
        """Return the tokens of `rows` ([rows, length]) that this rank shares with its TP peers, as one flat tensor."""
        return rows.chunk(self.cp.size, dim=1)[self.cp.index].flatten()

    def own_tokens(self, rows: Tensor) -> Tensor:
        return self.context_tokens(rows).chunk(self.tp.size)[self.tp.index]

    def row_sums(self, own: Tensor, rows: int) -> Tensor:
        """Sum this rank's per-token values into one partial sum for each row."""
        padding = self.tp.index * len(own), (self.tp.size - 1 - self.tp.index) * len(own)
        return torch.nn.functional.pad(own, padding).view(rows, -1).sum(1)

    def gather_tokens(self, x: Tensor) -> Tensor:
        return x if self.tp.size == 1 else all_gather_autograd(x.contiguous(), 0, self.tp.group)

    def scatter_tokens(self, terms: Tensor) -> Tensor:
        """Reduce-scatter among the TP ranks, so that each gets the sum for its own tokens."""
        return terms if self.tp.size == 1 else reduce_scatter_autograd(terms.contiguous(), "sum", 0, self.tp.group)

    def gather_then(self, x: Tensor, layer: Layer) -> Tensor:
        return layer.product(self.gather_tokens(x))

    def then_scatter(self, x: Tensor, layer: Layer) -> Tensor:
        return self.scatter_tokens(layer.product(x))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Attend on inputs of [rows, length / CP, heads, size]. `attention` gets [rows, length, heads / CP, size]."""
        if self.cp.size == 1:
            return attention(query, key, value)
        parts = self._heads_by_rank(query, key, value)
        received = self._whole_rows(self._all_to_all(torch.cat(parts, dim=3)))
        attended = attention(*received.split([part.shape[3] for part in parts], dim=2))
        return self._all_heads(self._all_to_all(self._tokens_by_rank(attended)))

    # An all-to-all sends and receives [CP, rows, length / CP, heads / CP, size].

    def _heads_by_rank(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if (copies := self.cp.size // math.gcd(key.shape[2], self.cp.size)) > 1:  # The KV heads do not divide by CP.
            key, value = key.repeat_interleave(copies, dim=2), value.repeat_interleave(copies, dim=2)
        return [part.unflatten(2, (self.cp.size, -1)).movedim(2, 0) for part in (query, key, value)]

    def _whole_rows(self, received: Tensor) -> Tensor:
        return received.transpose(0, 1).flatten(1, 2)

    def _tokens_by_rank(self, attended: Tensor) -> Tensor:
        return attended.unflatten(1, (self.cp.size, -1)).transpose(0, 1)

    def _all_heads(self, received: Tensor) -> Tensor:
        return received.movedim(0, 2).flatten(2, 3)

    def _all_to_all(self, parts: Tensor) -> Tensor:
        return collectives.all_to_all_single_autograd(parts.contiguous(), None, None, self.cp.group)
