"""A step's loss is the mean over the samples of the global batch that have labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlperf_train.data.loader import Batch
from mlperf_train.data.order import Batching
from mlperf_train.parallel.world import World

NO_LOSS = -1.0  # This marks a step without such a sample, since a NaN would mean that the run has diverged.


class StepMean:
    """Counts the samples that a step's loss is divided by. This may all-reduce, so every rank must create one.

    If some samples may lack labels, every batch of the run has a field "counted", which is true for the others.
    """

    def __init__(self, micro_batches: Sequence[Batch], batching: Batching, world: World) -> None:
        self.samples: int | Tensor = batching.global_size
        self._any: Tensor | None = None
        if "counted" in micro_batches[0]:
            own = torch.cat([batch["counted"] for batch in micro_batches]).sum(dtype=torch.float32)
            count = world.all_reduce(own) / (world.size / batching.replicas)  # A replica's ranks hold the same samples.
            self.samples, self._any = count.clamp(min=1), count > 0

    def of(self, total: Tensor) -> Tensor:
        """Return the mean, given the sum of all ranks' losses."""
        mean = total / self.samples
        return mean if self._any is None else mean.where(self._any, NO_LOSS)
