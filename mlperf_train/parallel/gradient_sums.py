"""Sum gradients over the ranks that hold the same weights, while the backward pass goes on."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mlperf_train.parallel.model_shard import Axis


class GradientSums:
    """All ranks of an axis run the same backward pass, so they start their sums in the same order."""

    def __init__(self, parameters: Iterable[tuple[Tensor, Axis]]) -> None:
        self.last_pass = False  # Until then a gradient is still being added to.
        self._started: list[Any] = []
        for parameter, axis in parameters:
            if axis.size > 1:
                parameter.register_post_accumulate_grad_hook(partial(self._start, axis))

    def _start(self, axis: Axis, parameter: Tensor) -> None:
        assert parameter.grad is not None
        if self.last_pass:
            self._started.append(dist.all_reduce(parameter.grad, group=axis.group, async_op=True))

    def wait(self) -> None:
        for work in self._started:
            work.wait()
        self._started.clear()
