"""What a benchmark tells the engine. It describes itself; it never reads a clock or writes a marker."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.loader import Batch
from mlperf_train.data.order import Batching
from mlperf_train.data.split import Sample, Split
from mlperf_train.ops.kernels import Kernels
from mlperf_train.settings import SettingsT

InputsT = TypeVar("InputsT", bound="Inputs")
_Self = TypeVar("_Self", bound="Benchmark[Any, Any]")


@dataclass(frozen=True)
class Inputs:
    """What was found on disk. The first rank looks, and sends this to the others."""

    train: Split
    evaluation: Split


class Benchmark(ABC, Generic[SettingsT, InputsT]):
    shuffle_run: ClassVar[int] = 1  # Neighbouring samples that are read together.
    useful_workers: ClassVar[int] = 1
    one_shape: ClassVar[bool] = True  # Otherwise a batch has one of the few shapes in `warm_up_batches`.
    clip_norm: ClassVar[float | None] = None
    needs_whole_set: ClassVar[bool] = False  # Whether the metric is `metric`, and not a ratio of sums.

    # The traits of each named tier. A run that differs from both is custom.
    official_traits: ClassVar[dict[str, Any]]
    mini_traits: ClassVar[dict[str, Any]]

    def __init__(self, settings: SettingsT, inputs: InputsT, replicas: int) -> None:
        self.settings, self.inputs = settings, inputs
        self.batching = Batching(*settings.batch_sizes(), replicas)

    def variant(self: _Self, settings: Any = None, **changed_inputs: Any) -> _Self:
        return type(self)(settings or self.settings, replace(self.inputs, **changed_inputs), self.batching.replicas)

    # Data and weights

    @property
    def images(self) -> ImagePipeline | None:
        """What `collate` hands its images to, if the samples have any."""
        return None

    @staticmethod
    @abstractmethod
    def find_inputs(settings: SettingsT, datadir: Path | None) -> InputsT:
        """Check names, counts and shapes. Must not read a sample."""

    @staticmethod
    @abstractmethod
    def build_mini_data(settings: SettingsT, folder: Path) -> None: ...

    def verify_weights(self) -> None:
        """Read the whole starting checkpoint."""

    def verify_evaluation(self) -> None:
        """Refuse an evaluation set that cannot measure what training learns. Part of verification, so it may read."""

    def with_derived_data(self) -> "Benchmark[SettingsT, InputsT]":
        """Build what `prepare` makes from the verified samples, and use it."""
        return self

    def as_the_data_allows(self) -> "Benchmark[SettingsT, InputsT]":
        """Without the settings that only speed it up and that its data cannot serve. The user is told of those."""
        return self

    def copies(self) -> list[Path]:
        """The files in the user cache that a run reads its samples from."""
        return [file for shard in self.inputs.train.shards + self.inputs.evaluation.shards for file in shard.copies()]

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        """Shape the batches for these kernels, or say why that cannot be done. Called before any is made."""

    def training_split(self, seed: int) -> Split:
        """What a run with this seed draws its samples from. Called before the clock, so it must not read a sample."""
        return self.inputs.train

    @abstractmethod
    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        """Check samples and join them. Runs in a worker. Only training has `seeds`."""

    @abstractmethod
    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch: ...

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        """One of each shape that `size` samples can take, the largest first."""
        yield self.synthetic_batch(size, generator)

    # Training

    @abstractmethod
    def build_model(self, backend: Backend) -> nn.Module:
        """With its starting weights, on the device. Random weights come from torch's host generator."""

    @abstractmethod
    def compile_regions(self, model: nn.Module) -> list[nn.Module]: ...

    @abstractmethod
    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer: ...

    @property
    @abstractmethod
    def last_step(self) -> int: ...

    @abstractmethod
    def learning_rate(self, step: int) -> float:
        """`step` counts from 0."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Summed over the samples. The stepper divides once, by the global batch size or the sum of "counted"."""

    # Evaluation

    @abstractmethod
    def evaluation_steps(self) -> Iterator[int]:
        """After how many steps each evaluation comes, without end."""

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        """A numerator and a denominator for each sample. The metric is the ratio of their sums over the whole set.

        With `needs_whole_set`, whatever `metric` takes, each with a row for each sample.
        """

    def metric(self, *terms: Tensor) -> Tensor:
        """From what `evaluate` gave for the whole set, in its order, on the host, as floats of 32 bits or more."""
        raise NotImplementedError

    # The record

    def epoch_num(self, step: int) -> float:
        """The position that the log calls `epoch_num`. For language models the rules put samples there."""
        return step * self.batching.global_size

    @abstractmethod
    def hyperparameters(self) -> dict[str, Any]:
        """This benchmark's own log keys."""

    @abstractmethod
    def traits(self) -> dict[str, Any]:
        """What this run is, under the names that `official_traits` and `mini_traits` use."""

    def rules_traits(self) -> dict[str, Any]:
        """`official_traits`, for a family in which the settings choose between official models."""
        return self.official_traits

    def closed_division_breaches(self) -> list[str]:
        """Hyperparameters that put an official run into the open division."""
        return []

    @abstractmethod
    def save(self, model: nn.Module, folder: Path) -> None: ...
