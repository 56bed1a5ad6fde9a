"""Check each collective that a layout uses. Inputs are seeded by rank, so each rank can compute its own answer."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.commands.doctor.checks import Check, NotOffered
from mlperf_train.commands.doctor.compare import Measured, largest_error
from mlperf_train.parallel.bandwidth import COLLECTIVES, describe_bandwidth
from mlperf_train.parallel.compat import all_gather, reduce_scatter
from mlperf_train.parallel.world import World

_ELEMENTS = 2**18  # On each rank.
_TIMEOUT = timedelta(minutes=2)  # A rank that fails leaves the others waiting.

_Outcome = tuple[Tensor, Tensor]  # This rank's result, and the expected one.


def collective_checks(backend: Backend, world: World) -> Iterator[Check]:
    ranks = _Ranks(backend, world)
    for name, exchange in {
        "all-reduce": ranks.all_reduce,
        "broadcast": ranks.broadcast,
        "all-gather": ranks.all_gather,
        "reduce-scatter": ranks.reduce_scatter,
        "all-to-all": ranks.all_to_all,
        "send and receive": ranks.send_and_receive,
    }.items():
        yield Check("collective", name, partial(_check, backend, world, exchange))


def bandwidth_checks(backend: Backend, world: World) -> Iterator[Check]:
    """These only report. `qualify` has the peers and references that a verdict needs."""

    def bandwidth(collective: str) -> Measured:
        _require_ranks(world)
        return Measured(remark=describe_bandwidth(collective, world, backend.device, backend.synchronize))

    for collective in COLLECTIVES:
        yield Check("bandwidth", collective, partial(bandwidth, collective))


def _require_ranks(world: World) -> None:
    if world.size == 1:
        raise NotOffered("there is one rank; use --devices N or a launcher")


def _check(backend: Backend, world: World, exchange: Callable[[], _Outcome]) -> Measured:
    _require_ranks(world)
    found, expected = exchange()
    backend.synchronize()
    return largest_error({"the result": found}, {"the result": expected}, tolerance=0)


class _Ranks:
    def __init__(self, backend: Backend, world: World) -> None:
        self._backend, self._rank, self._size = backend, world.rank, world.size

    @cached_property
    def _group(self) -> Any:
        return dist.new_group(timeout=_TIMEOUT)

    def _values(self, rank: int) -> Tensor:
        """Return one row for each rank. The values are -1, 0 and 1, so their sums are exact even in bf16."""
        size = self._size, max(1, _ELEMENTS // self._size)
        return torch.randint(-1, 2, size, generator=torch.Generator().manual_seed(rank)).float()

    def _own(self) -> Tensor:
        return self._values(self._rank).to(self._backend.device, self._backend.compute_dtype)

    def _total(self) -> Tensor:
        return sum(map(self._values, range(1, self._size)), self._values(0))

    def _rows_of_all(self, row: int) -> Tensor:
        return torch.stack([self._values(rank)[row].clone() for rank in range(self._size)])

    def all_reduce(self) -> _Outcome:
        values = self._own().float()  # Gradients are reduced in fp32.
        dist.all_reduce(values, group=self._group)
        return values, self._total()

    def broadcast(self) -> _Outcome:
        values = self._own()
        dist.broadcast(values, src=0, group=self._group)
        return values, self._values(0)

    def all_gather(self) -> _Outcome:
        own = self._own()
        gathered = torch.zeros_like(own)
        all_gather(gathered, own[:1], group=self._group)
        return gathered, self._rows_of_all(0)

    def reduce_scatter(self) -> _Outcome:
        own = self._own()
        part = torch.zeros_like(own[:1])
        reduce_scatter(part, own, group=self._group)
        return part[0], self._total()[self._rank]

    def all_to_all(self) -> _Outcome:
        own = self._own()
        traded = torch.zeros_like(own)
        dist.all_to_all_single(traded, own, group=self._group)
        return traded, self._rows_of_all(self._rank)

    def send_and_receive(self) -> _Outcome:
        own, before, after = self._own(), (self._rank - 1) % self._size, (self._rank + 1) % self._size
        received = torch.zeros_like(own)
        ring = [dist.P2POp(dist.isend, own, after, self._group), dist.P2POp(dist.irecv, received, before, self._group)]
        for transfer in dist.batch_isend_irecv(ring):
            transfer.wait()
        return received, self._values(before)
