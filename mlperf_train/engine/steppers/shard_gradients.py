"""Sum whole gradients into this rank's shards, beside the backward pass."""

from collections import deque

import torch
from torch import Tensor

from mlperf_train.parallel import row_shards
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.row_shards import Wait

# A compiled block yields all its gradients at once. They stay in flight during the next block's backward pass.
_IN_FLIGHT = 6


class ShardGradients:
    def __init__(self, axis: Axis, dtype: torch.dtype) -> None:
        """The ranks of `axis` hold the shards, and sum in `dtype`. Micro-batches are summed in fp32."""
        self._axis, self._dtype = axis, dtype
        self._sums: dict[Tensor, Tensor] = {}
        self._scattering: deque[tuple[Tensor, Tensor, Wait, Axis]] = deque()
        self._summing: list[Wait] = []

    def add(self, master: Tensor, whole: Tensor, copies: Axis, last: bool) -> None:
        """`copies` are the ranks with the same shard `master`. They sum theirs after the step's `last` gradient."""
        shard, wait = row_shards.start_reduce_scatter(whole.to(self._dtype), self._axis)
        self._scattering.append((master, shard, wait, copies if last else Axis()))
        if len(self._scattering) > (_IN_FLIGHT if self._axis.size > 1 else 0):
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
