"""All-reduce gradients among the ranks that hold the same weights, overlapped with the backward pass."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mlperf_train.parallel.model_shard import Axis


class GradientAllReduce:
    """All ranks of an axis run the same backward pass, so they start their all-reduces in the same order."""

    def __init__(self, parameters: Iterable[tuple[Tensor, Axis]]) -> None:
        self.last_pass = False  # Gradients are still accumulating until the step's last backward pass.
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
