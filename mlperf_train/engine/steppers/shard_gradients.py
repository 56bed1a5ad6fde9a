"""Sum whole gradients into this rank's shards, beside the backward pass."""

from collections import deque

import torch
from torch import Tensor

from mlperf_train.parallel import row_shards
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.row_shards import Wait


class ShardGradients:
    def __init__(self, axis: Axis, dtype: torch.dtype, in_flight: int) -> None:
        """The ranks of `axis` hold the shards, and sum in `dtype`. Micro-batches are summed in fp32.

        The latest `in_flight` gradients overlap the backward pass, so that should be a compiled region's number.
        """
        self._axis, self._dtype, self._in_flight = axis, dtype, in_flight if axis.size > 1 else 0
        self._sums: dict[Tensor, Tensor] = {}
        self._scattering: deque[tuple[Tensor, Tensor, Wait, Axis]] = deque()
        self._summing: list[Wait] = []

    def add(self, master: Tensor, whole: Tensor, copies: Axis, last: bool) -> None:
        """`copies` are the ranks with the same shard `master`. They sum theirs after the step's `last` gradient."""
        shard, wait = row_shards.start_reduce_scatter(whole.to(self._dtype), self._axis)
        self._scattering.append((master, shard, wait, copies if last else Axis()))
        if len(self._scattering) > self._in_flight:
            self._receive_oldest()

    def finish(self) -> dict[Tensor, Tensor]:
        """Return the gradient of the global batch for each shard."""
        while self._scattering:
            self._receive_oldest()
        while self._summing:
            self._summing.pop(0)()
        sums, self._sums = self._sums, {}
        return sums

    def _receive_oldest(self) -> None:
        master, shard, wait, copies = self._scattering.popleft()
        wait()
        total = self._sums[master].float().add_(shard) if master in self._sums else shard
        if copies.size > 1:
            total = total.to(self._dtype)
            self._summing.append(row_shards.start_all_reduce(total, copies))
        self._sums[master] = total
