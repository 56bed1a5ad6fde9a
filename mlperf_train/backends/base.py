"""The interface between a device and the engine and its steppers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlperf_train.backends.health import Health
from mlperf_train.data.images.device_decoder import DeviceDecoder
from mlperf_train.data.images.views import View
from mlperf_train.errors import InputError
from mlperf_train.ops.adagrad import TableKernels
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

# One optimizer step: takes micro-batches on the device and a learning rate (a float or a device tensor).
Step = Callable[[list[dict[str, Tensor]], Any], list[Tensor]]
_SHAPES_OF_A_BLOCK = 64  # Blocks of one class share their code, which is compiled again for each width and size.


def accelerator_dtype(settings: Settings) -> torch.dtype:
    """Return the dtype that PRECISION selects on an accelerator. It queries no device, so `plan` can call it too."""
    if settings.precision != "fp32":
        return torch.bfloat16
    if asked := " ".join(["FP8=0"] * settings.fp8 + ["FP4=0"] * settings.fp4):
        raise InputError(f"PRECISION=fp32 needs {asked} on an accelerator, where FP8 and FP4 work only with bf16")
    return torch.float32


class Backend(ABC):
    name: ClassVar[str]
    collectives: ClassVar[str]  # The name of the torch.distributed backend.
    widest_float: ClassVar[torch.dtype] = torch.float64
    pins_memory: ClassVar[bool]
    is_the_host: ClassVar[bool] = False  # Whether the device is the host's own processor.
    has_avg_reduce: ClassVar[bool] = True  # Whether its collectives support ReduceOp.AVG.
    zero_options: ClassVar[dict[str, Any]] = {}  # Overrides for DeepSpeed's "zero_optimization".
    compiles_every_shape: ClassVar[bool] = False  # Whether any new tensor shape triggers a compilation.
    min_warm_up_steps = 1
    compute_dtype: torch.dtype  # Trained weights and optimizer state are always fp32.
    compiles: bool
    kernels: Kernels
    device: torch.device

    @abstractmethod
    def __init__(self, settings: Settings, placement: Placement) -> None:
        """Acquire this rank's device. Raise InputError if it is missing or does not support the settings."""

    @staticmethod
    @abstractmethod
    def present() -> bool: ...

    @staticmethod
    def count() -> int:
        """Return the number of devices on this node. All its CPUs count as one."""
        return 1

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def precision(self) -> str:
        """Return the rules' name for `compute_dtype`."""
        return "fp32" if self.compute_dtype == torch.float32 else "bfloat16"

    @property
    def matmul_precision(self) -> str:
        """Return the rules' name for the precision of a block's matmuls, which may be FP8 or FP4."""
        return self.kernels.matmuls.precision or self.precision

    @property
    def precision_setting(self) -> str:
        """Return the value of PRECISION that selects `compute_dtype`."""
        return "fp32" if self.compute_dtype == torch.float32 else "bf16"

    def versions(self) -> dict[str, str]:
        """Return the versions of the vendor's libraries."""
        return {}

    def capacity(self) -> dict[str, Any]:
        """Return facts for the log, such as an accelerator's `memory_gib` or a CPU's `bf16_units`."""
        return {}

    def pci_address(self) -> str | None:
        """Return the device's PCI address, such as 0000:1b:00.0, which is used to find the nearest CPUs."""
        return None

    # Computing

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Enter the compute precision. Every forward pass runs inside this context."""
        mixed = self.compute_dtype != torch.float32
        autocast = torch.autocast(self.device.type, self.compute_dtype if mixed else None, enabled=mixed)
        with autocast, self.kernels.matmuls.forward_pass():
            yield

    def compile(self, region: nn.Module, one_shape: bool) -> None:
        """Compile `region` in place. `one_shape` is false if the number of tokens varies between calls."""
        torch._dynamo.config.specialize_float = True  # Our floats are constants, even where shapes vary.
        torch._dynamo.config.optimize_ddp = False  # It would split a block's graph. DDP overlaps between blocks anyway.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _SHAPES_OF_A_BLOCK)
        region.compile(fullgraph=self.kernels.matmuls.traceable, dynamic=not one_shape)

    def fuse_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Return the device's fastest equivalent of `optimizer`. Zeroing its state must reset it fully."""
        return optimizer

    def stateful_optimizers(self, fused: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
        """Return the optimizers that keep the state of one that `fuse_optimizer` returned."""
        return [fused]

    def random_state(self) -> Tensor | None:
        """Return the state of the device's own generator, if it has one."""
        return None

    def set_random_state(self, state: Tensor) -> None:
        raise NotImplementedError

    def table_kernels(self) -> TableKernels:
        """Return the device's fastest lookup and update for embedding tables."""
        return TableKernels()

    def capture_step(self, step: Step) -> Step:
        """Return `step`, wrapped to replay a captured graph if the settings ask for that."""
        return step

    def mark_step(self) -> None:  # noqa: B027 (most devices need none)
        """Launch a lazy device's queued work. Call it after each backward pass, optimizer step and evaluation batch."""

    # Moving data

    @abstractmethod
    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Start an asynchronous copy of a batch to the device. Pixels from a device decoder are already there."""

    def beside_step(self, work: Callable[[], dict[str, Tensor]]) -> Callable[[], dict[str, Tensor]]:
        """Queue `work` so that it may overlap with steps. The returned function makes later steps wait for it."""
        batch = work()
        self.mark_step()
        return lambda: batch

    def map_host_memory(self, stored: Tensor) -> AbstractContextManager[Tensor]:
        """Yield a device tensor that reads the host's `stored` in place, or `stored` itself if the device cannot."""
        return nullcontext(stored)

    def take_mapped_rows(self, mapped: Tensor, indices: Tensor) -> Tensor:
        """Return some rows of a table that `map_host_memory` has yielded, and leave the device free for a step."""
        return mapped.index_select(0, indices)

    def open_decoder(self, view: View, batch_size: int) -> DeviceDecoder:
        raise InputError(f"DECODER=device needs a GPU or a Gaudi, and not DEVICE={self.name}. Set DECODER=host.")

    @abstractmethod
    def read_async(self, scalar: Tensor) -> Callable[[], float]:
        """Start copying a scalar to the host. The returned function waits for that copy, but not for later work."""

    @abstractmethod
    def synchronize(self) -> None: ...

    # Telemetry

    def timestamp(self) -> Any:
        """Return a marker for the time at which the device reaches this point in its queue. It does not block."""
        return time.perf_counter()

    def wait_until(self, timestamp: Any) -> None:  # noqa: B027 (only a GPU lets the host queue without a limit)
        """Wait for the device to reach a timestamp, but not for later work."""

    def seconds_between(self, earlier: Any, later: Any) -> float:
        """Return the seconds between two timestamps, after waiting for the device to reach the later one."""
        return later - earlier

    @abstractmethod
    def peak_memory(self) -> int:
        """Return the peak memory use since the start, in bytes."""

    def open_power_meter(self) -> AbstractContextManager[Callable[[], float]]:
        """Yield a function that returns the power of this rank's device in watts. Any thread may call it."""
        raise InputError(f"DEVICE={self.name} has no meter")

    def health(self) -> Health:
        """Ask the vendor's management library about this rank's device. Raise InputError if that is not possible."""
        return Health()
