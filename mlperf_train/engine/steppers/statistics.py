"""Keep batch norm's running statistics the same, however a batch is divided among ranks and micro-batches."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mlperf_train.data.loader import Batch
from mlperf_train.parallel.world import World


class Statistics:
    """The running means and variances that training updates. A frozen batch norm stays in eval mode."""

    def __init__(self, *models: nn.Module) -> None:
        modules = (module for model in models for module in model.train().modules())
        norms = [module for module in modules if isinstance(module, _BatchNorm) and module.training]
        self.buffers = [each for norm in norms for each in (norm.running_mean, norm.running_var) if each is not None]

    def averaged_over(self, micro_batches: Sequence[Batch]) -> Iterator[Batch]:
        """Average the micro-batches' updates, so that accumulation gives the same as more ranks."""
        if len(micro_batches) == 1 or not self.buffers:
            yield from micro_batches
            return
        before = [statistic.clone() for statistic in self.buffers]
        after = [torch.zeros_like(statistic) for statistic in self.buffers]
        for batch in micro_batches:
            torch._foreach_copy_(self.buffers, before)
            yield batch
            torch._foreach_add_(after, self.buffers, alpha=1 / len(micro_batches))
        torch._foreach_copy_(self.buffers, after)

    def all_reduce(self, world: World) -> None:
        if self.buffers and world.size > 1:
            means = world.all_reduce(torch.cat(self.buffers)) / world.size
            torch._foreach_copy_(self.buffers, means.split([len(statistic) for statistic in self.buffers]))
