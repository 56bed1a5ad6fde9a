"""The class that every benchmark implements. A benchmark never reads a clock or writes to the log."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.conversion import Conversion
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.loader import Batch
from mlperf_train.data.order import Batching, Order, Shuffle
from mlperf_train.data.split import Sample, Split
from mlperf_train.errors import InputError
from mlperf_train.interface.metric import Metric, RatioOfSums
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import AdamWOptions
from mlperf_train.parallel.layout import Layout
from mlperf_train.settings import SettingsT
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.save import save_weights

InputsT = TypeVar("InputsT", bound="Inputs")
_Self = TypeVar("_Self", bound="Benchmark")


@dataclass(frozen=True)
class Inputs:
    """The data and weights found on disk. Rank 0 finds them and broadcasts this object."""

    train: Split
    evaluation: Split
    checkpoint: Checkpoint | None  # None means random starting weights.


class Benchmark(ABC, Generic[SettingsT, InputsT]):
    shuffle_run: ClassVar[int] = 1  # The shuffle keeps this many neighbouring samples together, for faster reads.
    useful_workers: ClassVar[int] = 1  # More loader workers than this bring no gain.
    loads_in_threads: ClassVar[bool] = False  # Threads suit a loader that runs no Python for each sample.
    has_local_modules: ClassVar[bool] = False  # Whether the model contains a `LocalModule`.
    has_host_metric: ClassVar[bool] = False  # Whether `build_metric` returns a `HostMetric`.
    one_shape: ClassVar[bool] = True  # If false, a batch has one of the few shapes that `warm_up_batches` yields.
    uses_every_weight: ClassVar[bool] = True  # If false, DDP looks for weights without a gradient in every step.
    evaluates_with_seeds: ClassVar[bool] = False  # If true, a run's evaluations get seeds too, new ones each time.
    clip_norm: ClassVar[float | None] = None

    # The values that `traits` must have in each tier. A run that matches neither is custom.
    official_traits: ClassVar[dict[str, Any]] = {}
    mini_traits: ClassVar[dict[str, Any]] = {}

    def __init__(self, settings: SettingsT, inputs: InputsT, replicas: int) -> None:
        self.settings, self.inputs = settings, inputs
        self.batching = Batching(*settings.batch_sizes(), replicas, fixed_evaluation=self.evaluates_with_seeds)

    def variant(self: _Self, settings: Any = None, **changed_inputs: Any) -> _Self:
        """Return the same benchmark with other settings, or with some fields of its inputs replaced."""
        return type(self)(settings or self.settings, replace(self.inputs, **changed_inputs), self.batching.replicas)

    # Data and weights

    @staticmethod
    def find_conversion(settings: SettingsT, datadir: Path) -> Conversion | None:
        """Return how to build the samples, if `datadir` holds a raw form of them. Tell that by names and headers."""
        return None

    @staticmethod
    @abstractmethod
    def find_inputs(settings: SettingsT, datadir: Path | None) -> InputsT:
        """Check file names, counts and shapes. This runs before the clock, so it must not read a sample."""

    @staticmethod
    def build_mini_data(settings: SettingsT, folder: Path) -> None:
        raise InputError(f"{settings.family} has no built-in data: set DATADIR")

    def has_published_form(self) -> bool:
        """Return False if the data cannot be the published set, so that files of the same names are not compared."""
        return True

    def verify_weights(self) -> None:
        """Read the whole starting checkpoint, for `prepare`."""

    def verify_evaluation(self) -> None:
        """Reject an evaluation set that cannot measure what training learns. This may read samples."""

    def with_derived_data(self) -> "Benchmark[SettingsT, InputsT]":
        """Build any files that `prepare` derives from the verified samples, and return a benchmark that uses them."""
        return self

    def on_verified_data(self) -> "Benchmark[SettingsT, InputsT]":
        """Return a benchmark for samples that have passed `collate` in `prepare`, and so need no checks again."""
        return self

    def without_unusable_speedups(self) -> "Benchmark[SettingsT, InputsT]":
        """Turn off, with a warning, any setting that only affects speed and that the data does not support."""
        return self

    def cached_files(self) -> list[Path]:
        """Return the files in the user's cache from which a run reads samples."""
        return [file for shard in self.inputs.train.shards + self.inputs.evaluation.shards for file in shard.copies()]

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        """Choose batch shapes that suit these kernels, or raise an error. This is called before any batch is made."""

    def training_split(self, seed: int) -> Split:
        """Return the samples that a run with this seed trains on, without reading any."""
        return self.inputs.train

    def order(self, count: int, seed: int) -> Order:
        return Shuffle(count, self.shuffle_run, seed)

    @abstractmethod
    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        """Check the samples and stack them, in a loader worker. `seeds` is None during evaluation."""

    def open_device_stage(self, backend: Backend, batch_size: int, training: bool) -> DeviceStage:
        """Return the part of the input pipeline that runs on the device. By default it does nothing."""
        return DeviceStage()

    @abstractmethod
    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch: ...

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        """Yield one batch of each shape that `size` samples can have, the largest first."""
        yield self.synthetic_batch(size, generator)

    # Training

    @abstractmethod
    def build_model(self, backend: Backend) -> nn.Module:
        """Return the model on the device, with its starting weights. Draw random ones from torch's CPU generator."""

    def layout_errors(self, layout: Layout) -> list[str]:
        """Describe each reason why this layout cannot divide the model."""
        return []

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        return [model]

    @property
    def adamw(self) -> AdamWOptions:
        """The options of the default optimizer."""
        return AdamWOptions()

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """The stepper sets the learning rate before every step."""
        return self.adamw.build(parameters)

    def steps_for(self, epochs: int) -> int:
        """Every batch is full, so one may hold the end of an epoch and the start of the next."""
        return -(-epochs * len(self.inputs.train) // self.batching.global_size)

    @property
    def last_step(self) -> int:
        """By default it is MAX_STEPS, if the settings have it and it is set, and otherwise the end of NUMEPOCHS."""
        settings: Any = self.settings
        return getattr(settings, "max_steps", None) or self.steps_for(settings.numepochs)

    @abstractmethod
    def learning_rate(self, step: int) -> float:
        """`step` counts from 0."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the sum over the samples. The stepper divides once; see `engine.steppers.mean`."""

    # Evaluation

    @abstractmethod
    def evaluation_steps(self) -> Iterator[int]:
        """Yield, without end, the step counts after which the model is evaluated."""

    @abstractmethod
    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        """Return the metric's inputs, each with one row for each sample."""

    def build_metric(self, backend: Backend) -> Metric:
        """Return a new metric for one evaluation. By default it is a mean, or a ratio of two sums."""
        return RatioOfSums(self.settings.facts.metric, backend)

    # Logging and saving

    def epoch_num(self, step: int) -> float:
        """Return the position that the log calls `epoch_num`. For language models, the rules count samples."""
        samples, facts = step * self.batching.global_size, self.settings.facts
        return samples // len(self.inputs.train) if facts.counts_epochs or not facts.is_built_in else samples

    def hyperparameters(self) -> dict[str, Any]:
        """Return this benchmark's own log keys and their values. The default suits AdamW with LR and WARMUP_STEPS."""
        settings: Any = self.settings
        return self.adamw.log_values() | {
            "opt_base_learning_rate": settings.lr,
            "opt_learning_rate_warmup_steps": settings.warmup_steps,
            "opt_learning_rate_training_steps": self.last_step,
            **({"opt_gradient_clip_norm": self.clip_norm} if self.clip_norm else {}),
        }

    def traits(self) -> dict[str, Any]:
        """Describe this run under the keys of `official_traits` and `mini_traits`.

        This returns those that name a setting, and "model": the dataclass `shape` of the benchmark or of its inputs.
        """
        names = (name for name in self.settings.names() if name in self.official_traits or name in self.mini_traits)
        shape = getattr(self, "shape", None) or getattr(self.inputs, "shape", None)
        return {name: getattr(self.settings, name.lower()) for name in names} | {"model": shape}

    def rules_traits(self) -> dict[str, Any]:
        """Return `official_traits`. Override this if a setting chooses between several official models."""
        return self.official_traits

    def closed_division_breaches(self) -> list[str]:
        """Describe each hyperparameter that puts an official run into the open division."""
        return []

    def save(self, model: nn.Module, folder: Path) -> None:
        save_weights(folder, model.state_dict(), asdict(self.traits()["model"]))
