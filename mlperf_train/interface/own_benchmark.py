"""The base class of users' benchmarks. The engine calls it through a `DatasetBenchmark`, so no name can collide."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from mlperf_train.backends.base import Backend
from mlperf_train.data.datasets import stack_samples
from mlperf_train.data.loader import Batch
from mlperf_train.interface.metric import Metric, RatioOfSums
from mlperf_train.ops.optim import AdamWOptions


class OwnBenchmark(ABC):
    """Each rank makes one and calls `datasets` first, so the other methods can use what that keeps in `self`."""

    clip_norm: float | None = None  # The limit for the norm of the whole gradient.
    last_step: int  # The engine sets it once `datasets` has returned.

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def datasets(self) -> tuple[Dataset[Any], Dataset[Any]]:
        """Return the training set and the evaluation set. Rank 0 calls this first, so it may download them."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Return a new model on the CPU, with its starting weights."""

    @abstractmethod
    def sample_losses(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return one loss for each sample."""

    @abstractmethod
    def sample_metrics(self, model: nn.Module, batch: Batch) -> Tensor | tuple[Tensor, ...]:
        """Return one value for each sample, whose mean is the metric, or a numerator and a denominator for each."""

    def stack(self, samples: list[Any]) -> Any:
        """Turn a list of samples into tensors, as a `DataLoader`'s `collate_fn` does."""
        return stack_samples(samples)

    def build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """At least one group must have the rate `settings.lr`. The others keep their ratio to it."""
        optimizer = AdamWOptions(self.settings.wd).build(list(model.parameters()))
        for group in optimizer.param_groups:
            group["lr"] = self.settings.lr
        return optimizer

    def learning_rate(self, step: int) -> float:
        """`step` counts from 0."""
        return self.settings.lr * min(1, (step + 1) / max(1, self.settings.warmup_steps))

    def build_metric(self, backend: Backend) -> Metric:
        """Return a new metric for one evaluation. It gets what `sample_metrics` returns."""
        return RatioOfSums(self.settings.facts.metric, backend)
