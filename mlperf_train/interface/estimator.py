"""What `plan` and `bench` know of a benchmark without its data or weights. Each has one, in its `estimator.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import FP32, Memory, Precision
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout

BenchmarkT = TypeVar("BenchmarkT", bound=Benchmark[Any, Any])
FoundT = TypeVar("FoundT")


class LocalInputs(Protocol):
    """Looks at what is on this machine. Where a method gives None, the user is told why."""

    def weights(self, find: Callable[[str], FoundT], usual_name: str) -> FoundT | None:
        """`find` gets a path, and never a hub name. A MODEL that holds `usual_name` is taken for the usual model."""

    def data(self, find: Callable[[Path], FoundT]) -> FoundT | None:
        """`find` gets DATADIR."""


class SizeOnlySplit(Split):
    """A set of which only the size is known."""

    def __init__(self, count: int | range) -> None:
        self.shards, self.starts = [], np.array([0, count[len(count) // 2] if isinstance(count, range) else count])


def size_only_splits(traits: dict[str, Any]) -> tuple[Split, Split]:
    return SizeOnlySplit(traits["training samples"]), SizeOnlySplit(traits["evaluation samples"])


class Estimator(ABC, Generic[BenchmarkT]):
    def __init__(self, benchmark: BenchmarkT) -> None:
        self.benchmark = benchmark

    @staticmethod
    @abstractmethod
    def assume(settings: Any, replicas: int, local_inputs: LocalInputs) -> BenchmarkT:
        """The benchmark on its usual inputs, or on those at hand. Nothing is downloaded, and no sample is read."""

    @abstractmethod
    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        """Of training, as the mean over these batches, and as MLPerf submitters count it.

        Only matmuls and convolutions count, at two operations for each multiply-add. Recomputation and padding do not.
        """

    def tokens_per_sample(self, batches: Sequence[Batch]) -> float | None:
        return None

    @abstractmethod
    def memory(self, layout: Layout, precision: Precision) -> Memory:
        """On the fullest device, by counting the tensors that a training step holds."""

    def trained_parameters(self) -> float:
        return self.memory(Layout(), Precision(Kernels(), FP32)).weights / FP32

    def memory_remedies(self) -> list[str]:
        """Each completes "To need less, ..."."""
        return ["raise GRADIENT_STEPS", "lower BATCHSIZE"]

    def slow_paths(self) -> list[str]:
        """Where the data at hand would fall off the fast path, and how to mend that."""
        return []

    def check_shapes(self, layout: Layout, kernels: Kernels) -> None:
        """Raise what a run would while it builds its first block."""

    def shallow_copy(self, settings: Any) -> BenchmarkT:
        """A few layers, which one device can train beside the whole model. `settings` are those for one device."""
        return self.benchmark.variant(settings)

    def on_photographs(self, photographs: Iterable[bytes], folder: Path) -> BenchmarkT:
        """Write these JPEG files into an empty folder, as a training set in this benchmark's layout, and use that."""
        raise InputError(f"{self.benchmark.settings.family} has no images, so its input cannot be generated")


def estimator_kind(family: str) -> type[Estimator[Any]]:
    """Imported only when it is asked for, since a benchmark's data readers take long to load."""
    return import_module(f"mlperf_train.benchmarks.{family}.estimator").ESTIMATOR


def estimator_of(benchmark: BenchmarkT) -> Estimator[BenchmarkT]:
    return estimator_kind(benchmark.settings.family)(benchmark)
