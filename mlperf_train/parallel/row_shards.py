"""Asynchronous collectives on tensors that are sharded by rows. Every shard is padded to the same number of rows."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mlperf_train.parallel.compat import all_gather, reduce_scatter
from mlperf_train.parallel.model_shard import Axis

Wait = Callable[[], Any]


class Gathers:
    """A step starts all gathers in the order of use, and the forward pass waits for each when it needs it."""

    def __init__(self) -> None:
        self._waits: deque[Wait] = deque()
        self._awaited = 0

    def restart(self, waits: Iterable[Wait]) -> None:
        self._waits, self._awaited = deque(waits), 0

    def await_first(self, count: int) -> None:
        while self._awaited < count:
            self._waits.popleft()()
            self._awaited += 1

    def hook_that_awaits(self, count: int) -> Any:
        return torch.compiler.disable(lambda *_: self.await_first(count))


def shard_rows(rows: int, axis: Axis) -> int:
    return -(-rows // axis.size)


def padded(tensor: Tensor, axis: Axis) -> Tensor:
    spare = -len(tensor) % axis.size
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, spare]) if spare else tensor


def start_gather(whole: Tensor, shard: Tensor, axis: Axis) -> Wait:
    if axis.size == 1:
        whole.copy_(shard)
        return _done
    return _start(all_gather, axis, whole.view(torch.uint8), shard.view(torch.uint8))  # gloo has no FP8.


def start_reduce_scatter(whole: Tensor, axis: Axis) -> tuple[Tensor, Wait]:
    """Return this rank's shard of the sum, which must not be read before the wait."""
    if axis.size == 1:
        return whole, _done
    shard = whole.new_empty(shard_rows(len(whole), axis), *whole.shape[1:])
    return shard, _start(reduce_scatter, axis, shard, padded(whole.contiguous(), axis))


def start_all_reduce(shard: Tensor, axis: Axis) -> Wait:
    return _start(dist.all_reduce, axis, shard)


def _start(collective: Callable[..., Any], axis: Axis, *tensors: Tensor) -> Wait:
    if dist.get_backend(axis.group) == "gloo":  # With several in flight, torch 2.14's gloo can corrupt its heap.
        collective(*tensors, group=axis.group)
        return _done
    return collective(*tensors, group=axis.group, async_op=True).wait


def _done() -> None:
    """Stand in for the wait of a collective that has already finished."""
