"""What `plan`, `bench` and `doctor` need to know about a benchmark, without its data or weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch

from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Split
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import FP32, Memory, Precision
from mlperf_train.interface.step_counts import StepCounts
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from mlperf_train.settings_parser import parse_settings

BenchmarkT = TypeVar("BenchmarkT", bound=Benchmark)
FoundT = TypeVar("FoundT")

# The relative error that `doctor` allows in the gradients of a small transformer, for each precision.
TRANSFORMER_TOLERANCES = {"fp32": 1e-3, "bfloat16": 0.05, "fp8": 0.3, "nvfp4": 0.7}


class LocalInputs(Protocol):
    """Looks for inputs on this machine. A method that finds none returns None, and the user is told why."""

    def weights(self, find: Callable[[str], FoundT], usual_name: str) -> FoundT | None:
        """Call `find` with the path of MODEL. If MODEL is missing but contains `usual_name`, that model is assumed."""

    def data(self, find: Callable[[Path], FoundT]) -> FoundT | None:
        """Call `find` with DATADIR."""


class SizeOnlySplit(Split):
    """Has a length but no samples. A range of counts stands for its middle."""

    def __init__(self, count: int | range) -> None:
        self.shards, self.starts = [], np.array([0, count[len(count) // 2] if isinstance(count, range) else count])


def size_only_splits(traits: dict[str, Any]) -> tuple[Split, Split]:
    return SizeOnlySplit(traits["training samples"]), SizeOnlySplit(traits["evaluation samples"])


@dataclass(frozen=True)
class SmallModel:
    """The model that `doctor` runs on the device and on the CPU. Every FP8 recipe accepts multiples of 128."""

    settings: Mapping[str, object]  # They have their names in a config, and must turn off dropout.
    inputs: Mapping[str, Any]  # These fields of the benchmark's `Inputs` are replaced.
    tolerances: Mapping[str, float]
    compiled: tuple[str, ...] = ()  # The variants to check compiled too, as named in `commands.doctor.training`.
    optimizer: str | None = None  # If this names the optimizer, it gets a check of its own.
    checks_steps: bool = False  # Whether whole steps are checked too, with and without a CUDA graph.


class Estimator(ABC, Generic[BenchmarkT]):
    small_model: ClassVar[SmallModel]

    def __init__(self, benchmark: BenchmarkT) -> None:
        self.benchmark = benchmark

    @staticmethod
    def assume(settings: Any, replicas: int, local_inputs: LocalInputs) -> BenchmarkT | None:
        """Build the benchmark on local inputs, or else on its usual ones. Download nothing, and read no sample.

        None means that only its real inputs will do.
        """
        return None

    @abstractmethod
    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        """Return the mean training FLOPs over these batches, counted as MLPerf submitters do.

        Only matmuls and convolutions count, at two operations for each multiply-add. Recomputation and padding do not.
        """

    def fixed_samples(self, micro: int) -> float:
        """Guess the time that a pass takes whatever its size, in samples. `micro` is the config's own micro-batch.

        `plan` uses this where it has no `counts`.
        """
        return micro / 8

    def imbalance(self, layout: Layout) -> float:
        """Return the busiest device's work over an even share. `plan` uses this where it has no `counts`."""
        return 1

    def untimed_samples(self, converged: float) -> float:
        """Return the work after `run_stop` of a run that needs `converged` samples, counted in training samples."""
        return 0

    def tokens_per_sample(self, batches: Sequence[Batch]) -> float | None:
        return None

    @property
    def layers(self) -> int | None:
        """The number of transformer layers, if the model has any."""
        return None

    @abstractmethod
    def memory(self, layout: Layout, precision: Precision) -> Memory:
        """Count the tensors that a training step holds on the fullest device."""

    def batch_bytes(self, from_loader: bool) -> float:
        """Return the size of a micro-batch, as the loader or else as `synthetic_batch` delivers it."""
        pair = self.benchmark.synthetic_batch(2, torch.Generator().manual_seed(0))
        return self.benchmark.batching.micro * sum(tensor.nbytes for tensor in pair.values()) / 2

    def resident_bytes(self, layout: Layout, ranks: int) -> float:
        """Return the host memory for the data that a node of `ranks` ranks loads once, if training reads no files."""
        return 0

    def host_work_bytes(self) -> float:
        """Return the size of what a rank hands to the process that computes a `HostMetric`."""
        return 0

    def counts(self, layout: Layout, precision: Precision) -> StepCounts | None:
        """Count a step's work and communication, from which `plan` estimates its time."""
        return None

    def _gradient_bytes(self, precision: Precision) -> int:
        settings = self.benchmark.settings
        usual = precision.width if settings.sharding == "optimizer" else FP32
        return {"fp32": FP32, "bf16": 2}.get(settings.gradient_reduction, usual)

    def trained_parameters(self) -> float:
        return self.memory(Layout(), Precision(Kernels(), FP32)).weights / FP32

    def memory_remedies(self) -> list[str]:
        """Return phrases that complete "To need less, ..."."""
        return ["raise GRADIENT_STEPS", "lower BATCHSIZE"]

    def slow_paths(self) -> list[str]:
        """Describe any way in which the local data would slow the run down, and how to fix it."""
        return []

    def check_shapes(self, layout: Layout, kernels: Kernels) -> None:
        """Raise the error that a run would raise while it builds its first block, if any."""

    def shallow_copy(self, settings: Any) -> BenchmarkT:
        """Return a few layers of the model, to be trained alone with `settings`, which are for one device."""
        return self.benchmark.variant(settings)

    def small_copy(self, alignment: int) -> BenchmarkT:
        """Return a small model that suits the settings' layout, and whose sizes are multiples of `alignment`.

        It has no dropout, and its starting weights depend only on torch's seed.
        """
        settings, small = self.benchmark.settings, self.small_model
        parsed = parse_settings(type(settings), {name: str(value) for name, value in small.settings.items()})
        changes = {name.lower(): getattr(parsed, name.lower()) for name in small.settings}
        changes |= parsed.batch_changes(parsed.batch_sizes()[1]) or {}
        return self.benchmark.variant(replace(settings, **changes), **small.inputs)

    def on_photographs(self, photographs: Iterable[bytes], folder: Path) -> BenchmarkT:
        """Write these JPEG files as a training set, and return a benchmark on it. `Settings.has_images` needs this."""
        raise NotImplementedError

    def whole_model_layers(self) -> int:
        """Return the depth of the model before it was cut. `Settings.is_slice` needs this and `flops_at_depth`."""
        raise NotImplementedError

    def flops_at_depth(self, layers: int) -> float:
        raise NotImplementedError
