"""All-reduce gradients among the ranks that hold the same weights, overlapped with the backward pass."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlperf_train.parallel.model_shard import Axis

_BUCKET_ELEMENTS = 2**23  # On hundreds of ranks, a smaller all-reduce is bound by latency.


class GradientAllReduce:
    """Sums gradients in `dtype`, in buckets that fill in the order in which the gradients become ready.

    All ranks of an axis run the same backward pass, so they form the same buckets and start them in the same order.
    """

    def __init__(self, parameters: Iterable[tuple[Tensor, Axis]], dtype: torch.dtype = torch.float32) -> None:
        self.last_pass = False  # Gradients are still accumulating until the step's last backward pass.
        self._dtype = dtype
        self._buckets: dict[Axis, list[Any]] = defaultdict(list)
        self._started: list[tuple[Any, Tensor, list[Tensor]]] = []
        for parameter, axis in parameters:
            if axis.size > 1:
                parameter.register_post_accumulate_grad_hook(partial(self._add, axis))

    def wait(self) -> None:
        for axis in list(self._buckets):
            self._start(axis)
        while self._started:
            work, flat, parameters = self._started.pop(0)
            work.wait()
            sums = flat.float().split([parameter.numel() for parameter in parameters])
            for parameter, total in zip(parameters, sums, strict=True):
                parameter.grad = total.as_strided(parameter.shape, parameter.stride())

    def _add(self, axis: Axis, parameter: Tensor) -> None:
        if self.last_pass:
            self._buckets[axis].append(parameter)
            if sum(each.numel() for each in self._buckets[axis]) >= _BUCKET_ELEMENTS:
                self._start(axis)

    def _start(self, axis: Axis) -> None:
        parameters = self._buckets.pop(axis)
        # A gradient has its parameter's layout, which may be channels-last.
        gradients = [each.grad.as_strided((each.numel(),), (1,)) for each in parameters]
        flat = (torch.cat(gradients) if len(gradients) > 1 else gradients[0]).to(self._dtype)
        for parameter in parameters:
            parameter.grad = None
        self._started.append((dist.all_reduce(flat, group=axis.group, async_op=True), flat, parameters))
