"""What a benchmark implements so that it can train with TP, CP, PP, FSDP or ZeRO."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.interface.benchmark import Benchmark, InputsT
from mlperf_train.ops.matmuls import Matmul
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.settings import SettingsT
from mlperf_train.weights.checkpoint import Shapes
from mlperf_train.weights.slices import ParameterSlices, trained_tensors


class Stage(nn.Module, ABC):
    """One rank's shard of some consecutive layers. It starts on the meta device, so that FSDP can shard it first."""

    is_last: bool
    needs_fp32_weights = False  # If true, FSDP and ZeRO do not cast them, and only autocast lowers the precision.

    @property
    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The repeated layers, which FSDP gathers one at a time."""

    @abstractmethod
    def load_order(self) -> list[nn.Module]:
        """Return modules that hold every parameter, in the order of use. Loading one at a time bounds the memory."""

    @abstractmethod
    def load(self, module: nn.Module, compact: bool) -> None:
        """Write the starting weights into one allocated module. `compact` allows storing frozen weights in FP8."""

    @abstractmethod
    def parameter_slices(self) -> list[ParameterSlices]: ...

    def matmuls(self) -> dict[Tensor, Matmul]:
        """Map each weight that a `Matmul` multiplies by to that `Matmul`, so that it can be gathered in FP8."""
        return {}

    def untrained_tensors(self) -> dict[str, Tensor]:
        """Return the buffers and frozen weights that are saved beside the trained ones. None of them is sharded."""
        return {}

    @abstractmethod
    def input_shape(self, batch: Batch) -> tuple[int, ...]:
        """Return the shape of the activations that pass between stages."""

    @abstractmethod
    def forward(self, batch: Batch, x: Tensor | None = None) -> tuple[Tensor, ...]:
        """Take the activations `x` of the previous stage, if there is one, and return a tuple of this stage's.

        The last stage returns the summed loss and then the metric's inputs. Each rank returns its own term of these
        sums, so they add up over the TP and CP ranks.
        """

    def materialize(self, device: torch.device, compact: bool) -> None:
        for module in self.load_order():
            self.load(module.to_empty(device=device), compact)


class Splittable(Benchmark[SettingsT, InputsT]):
    """A benchmark whose model is a sequence of stages. Plain data parallelism trains it as a single stage.

    Its settings extend `SplittableSettings`, and it overrides `layout_errors`.
    """

    @abstractmethod
    def stages(self, mesh: Mesh, backend: Backend) -> list[Stage]:
        """Return the stages of this rank, in the order of `Layout.stages`."""

    @abstractmethod
    def trained_shapes(self) -> Shapes:
        """Return the full shape of each trained tensor, under its name in a checkpoint."""

    @abstractmethod
    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Save the trained tensors, which arrive unsharded and one at a time."""

    def build_model(self, backend: Backend) -> nn.Module:
        [stage] = self.stages(Mesh(), backend)
        stage.materialize(backend.device, compact=True)
        return stage

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch)[0]

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        return model(batch)[1:]

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Stage)
        self.write_weights(trained_tensors(model.parameter_slices()), folder)
