"""Overlap TP and CP collectives with compute. The work is split into pieces, and one is sent while another is computed.

Starting and awaiting a collective are separate steps. Each is the other's derivative, so backward overlaps too.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch import Tensor

from mlperf_train.errors import InputError
from mlperf_train.parallel.model_shard import Attention, Axis, Layer, ModelShard

_TOKEN_PIECES = (4, 2)  # The first piece's collective cannot overlap, but more pieces mean slower matmuls.
_HEAD_PIECES = 2  # With more pieces, attention would have too few heads to fill a device.
_DERIVATIVES = {"gather": "scatter", "scatter": "gather", "all_to_all": "all_to_all"}
_last_on_gloo: list[Tensor] = []


@dataclass(frozen=True)
class OverlappedShard(ModelShard):
    pieces: int = 1

    def gather_then(self, x: Tensor, layer: Layer) -> Tensor:
        if self.tp.size == 1:
            return layer.product(x)
        product, for_weight = layer.product_in_pieces()
        arriving, rows, products = [_start("gather", piece, self.tp) for piece in x.chunk(self.pieces)], [], []
        for piece in arriving:
            rows.append(piece.wait())
            products.append(product(rows[-1]))
        whole = self._joined(products)
        return _Tap.apply(whole, for_weight(self._joined(rows))) if for_weight else whole

    def then_scatter(self, x: Tensor, layer: Layer) -> Tensor:
        if self.tp.size == 1:
            return layer.product(x)
        product, for_weight = layer.product_in_pieces()
        leaving, taps = [], self._pieces(for_weight(x)) if for_weight else []
        try:
            for number, piece in enumerate(self._pieces(x)):
                terms = product(piece.flatten(0, 1))
                terms = _Tap.apply(terms, taps[number].flatten(0, 1)) if taps else terms
                leaving.append(_start("scatter", terms, self.tp))
        finally:  # Recomputation stops inside the last product, and torch leaks a collective that is not awaited.
            sums = [piece.wait() for piece in leaving]
        return torch.cat(sums)

    def _pieces(self, whole: Tensor) -> list[Tensor]:
        """Each piece has some tokens of every rank, as [TP, tokens, features]."""
        return list(whole.unflatten(0, (self.tp.size, -1)).chunk(self.pieces, dim=1))

    def _joined(self, pieces: list[Tensor]) -> Tensor:
        return torch.cat([piece.unflatten(0, (self.tp.size, -1)) for piece in pieces], dim=1).flatten(0, 1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        if self.cp.size == 1:
            return attention(query, key, value)
        query, key, value = self._heads_by_rank(query, key, value)
        # Keys and values are small, and one KV head may serve both pieces, so they are sent first and whole.
        shared = _start("all_to_all", torch.cat([key, value], dim=3), self.cp)
        arriving = [_start("all_to_all", piece, self.cp) for piece in query.chunk(_HEAD_PIECES, dim=3)]
        keys, values = (part.chunk(_HEAD_PIECES, dim=2) for part in self._whole_rows(shared.wait()).chunk(2, dim=2))
        leaving = []
        for number, piece in enumerate(arriving):
            own = number % len(keys)
            attended = attention(self._whole_rows(piece.wait()), keys[own], values[own])
            leaving.append(_start("all_to_all", self._tokens_by_rank(attended), self.cp))
        return self._all_heads(torch.cat([piece.wait() for piece in leaving], dim=3))


class _UntracedShard(OverlappedShard):
    """For matmuls that break the graph. The compiler must see both the start and the wait, or neither."""

    gather_then = torch.compiler.disable(OverlappedShard.gather_then)
    then_scatter = torch.compiler.disable(OverlappedShard.then_scatter)


class _UntracedAttentionShard(_UntracedShard):
    """For an attention that breaks the graph too."""

    attend = torch.compiler.disable(OverlappedShard.attend)


def overlapped(
    shard: ModelShard,
    heads: int,
    kv_heads: int,
    length: int,
    alignment: int,
    traceable: bool,
    fp8_attention: bool = False,
) -> ModelShard:
    """Return `shard` with overlap, and configure Inductor for it. The last three arguments come from Matmuls."""
    tp, cp = shard.tp.size, shard.cp.size
    tokens, multiple = length // cp, math.lcm(tp, alignment)
    pieces = next((count for count in _TOKEN_PIECES if tokens % (count * multiple) == 0), 1)
    if tp > 1 and pieces == 1:
        raise InputError(
            f"TP_COMM_OVERLAP=1 cannot cut a row's {tokens} tokens into two pieces that are multiples of {multiple}"
        )
    heads, kv_heads = heads // (tp * cp), math.lcm(kv_heads // tp, cp) // cp
    if cp > 1 and (heads % _HEAD_PIECES or (kv_heads > 1 and kv_heads % _HEAD_PIECES)):
        raise InputError(
            f"TP_COMM_OVERLAP=1 with CP={cp} cannot halve a rank's {heads} head(s) and {kv_heads} key-value head(s)"
        )
    if tp * cp > 1:  # To free buffers sooner, Inductor would move each wait up to the start of its collective.
        torch._inductor.config.reorder_for_peak_memory = False
    untraced = _UntracedAttentionShard if fp8_attention and cp > 1 else _UntracedShard
    return (OverlappedShard if traceable else untraced)(shard.tp, shard.cp, pieces)


class _Tap(torch.autograd.Function):
    """Returns the product, and passes its gradient to the placeholder too."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, placeholder: Tensor) -> Tensor:
        return product.view_as(product)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream[0], upstream[0]


class _InFlight(NamedTuple):
    derivative: str  # The collective that the backward pass starts.
    sent: Tensor  # Only its position in the autograd graph is used.
    arriving: Tensor  # It must not be read before the wait.
    axis: Axis

    def wait(self) -> Tensor:
        return _Wait.apply(self.sent, self.arriving, self.derivative, self.axis.size, self.axis.group.group_name)


def _start(kind: str, x: Tensor, axis: Axis) -> _InFlight:
    arriving = _issue(kind, x.detach(), axis.size, axis.group.group_name)
    return _InFlight(_DERIVATIVES[kind], _WaitInBackward.apply(x), arriving, axis)


def _issue(kind: str, x: Tensor, ranks: int, group: str) -> Tensor:
    """Start a collective. gloo runs one at a time: with several in flight, torch 2.14 sometimes corrupts its heap."""
    if torch.compiler.is_compiling() or torch.distributed.get_backend() != "gloo":
        return _enqueue(kind, x, ranks, group)
    while _last_on_gloo:
        torch.ops._c10d_functional.wait_tensor(_last_on_gloo.pop())
    arriving = _enqueue(kind, x, ranks, group)
    _last_on_gloo.append(arriving.detach())  # Detached, so that it does not keep the autograd graph alive.
    return arriving


def _enqueue(kind: str, x: Tensor, ranks: int, group: str) -> Tensor:
    """Call the raw operators. torch's wrappers wait immediately when they are traced, and in their backward pass."""
    operators, x = torch.ops._c10d_functional, x.contiguous()
    if kind == "gather":
        return operators.all_gather_into_tensor(x, ranks, group)
    if kind == "scatter":
        return operators.reduce_scatter_tensor(x, "sum", ranks, group)
    return operators.all_to_all_single(x, [1] * ranks, [1] * ranks, group)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, arriving: Tensor, derivative: str, ranks: int, group: str) -> Tensor:
        ctx.derivative, ctx.ranks, ctx.group = derivative, ranks, group
        return torch.ops._c10d_functional.wait_tensor(arriving)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _issue(ctx.derivative, upstream[0], ctx.ranks, ctx.group), None, None, None, None


class _WaitInBackward(torch.autograd.Function):
    """Autograd runs the newest nodes first, so this wait follows all the work that the collective overlaps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
        return torch.ops._c10d_functional.wait_tensor(upstream[0])
