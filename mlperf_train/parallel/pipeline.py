"""Run one rank's part of a pipeline schedule, and send activations and gradients between the ranks."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.schedule import Action, pipeline_schedule

Compute = Callable[[Action, Tensor | None], Tensor | None]  # It maps the tensor that is received to the one to send.


def run_pipeline(
    axis: Axis, chunks: int, micro_batches: int, training: bool, compute: Compute, new_buffer: Callable[[int], Tensor]
) -> None:
    """`new_buffer` takes the index of a micro-batch, and allocates a tensor to receive its activations or gradients."""
    stages = axis.size * chunks
    received: dict[Action, Tensor] = {}
    arriving: dict[Action, Tensor] = {}
    transfers: list[Any] = []

    def finish_transfers() -> None:
        while transfers:
            transfers.pop().wait()
        received.update(arriving)
        arriving.clear()

    for tick in pipeline_schedule(axis.size, chunks, micro_batches, training):
        own, result = tick[axis.index], None
        if own:
            if own in arriving:  # Otherwise the previous transfer overlaps this action.
                finish_transfers()
            result = compute(own, received.pop(own, None))
        finish_transfers()
        operations = []
        for rank, action in enumerate(tick):
            if not (action and (consumer := action.consumer(stages))):
                continue
            if rank == axis.index:
                assert result is not None
                operations.append(_operation(dist.isend, result.contiguous(), consumer.stage % axis.size, axis))
            elif consumer.stage % axis.size == axis.index:
                arriving[consumer] = new_buffer(consumer.micro_batch)
                operations.append(_operation(dist.irecv, arriving[consumer], rank, axis))
        if operations:
            transfers += dist.batch_isend_irecv(operations)
    finish_transfers()


def _operation(kind: Callable[..., Any], tensor: Tensor, peer: int, axis: Axis) -> dist.P2POp:
    return dist.P2POp(kind, tensor, dist.get_global_rank(axis.group, peer), axis.group)
