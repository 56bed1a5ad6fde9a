"""What the engine and the steppers need from a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlperf_train.data.images.device_decoder import DeviceDecoder
from mlperf_train.data.images.views import View
from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

# From micro-batches on the device and a learning rate, which may be a tensor there, to the step's results.
Step = Callable[[list[dict[str, Tensor]], Any], list[Tensor]]


def accelerator_dtype(settings: Settings) -> torch.dtype:
    """Or say why PRECISION cannot be had. This asks no device, so that `plan` can call it too."""
    if settings.precision != "fp32":
        return torch.bfloat16
    if asked := " ".join(["FP8=0"] * settings.fp8 + ["FP4=0"] * settings.fp4):
        raise InputError(f"PRECISION=fp32 needs {asked} on an accelerator, whose FP8 and FP4 matmuls work beside bf16")
    return torch.float32


class Backend(ABC):
    name: ClassVar[str]
    collectives: ClassVar[str]  # torch.distributed's name for the library.
    widest_float: ClassVar[torch.dtype] = torch.float64
    pins_memory: ClassVar[bool]
    averages: ClassVar[bool] = True  # Whether its collectives have a mean, or only a sum.
    zero_options: ClassVar[dict[str, Any]] = {}  # For DeepSpeed's "zero_optimization".
    compiles_every_shape: ClassVar[bool] = False  # Even that of the vector of a step's losses.
    least_warm_up_steps = 1
    compute_dtype: torch.dtype  # Trained weights and the optimizer's state are fp32 in any case.
    compiles: bool
    kernels: Kernels
    device: torch.device

    @abstractmethod
    def __init__(self, settings: Settings, placement: Placement) -> None:
        """Claim this rank's device, or say why it, or something that the settings ask of it, cannot be had."""

    @staticmethod
    @abstractmethod
    def present() -> bool: ...

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def precision(self) -> str:
        """`compute_dtype` as the rules spell it."""
        return "fp32" if self.compute_dtype == torch.float32 else "bfloat16"

    @property
    def precision_setting(self) -> str:
        """`compute_dtype` as PRECISION spells it."""
        return "fp32" if self.compute_dtype == torch.float32 else "bf16"

    def versions(self) -> dict[str, str]:
        """Of the vendor's libraries that torch has loaded."""
        return {}

    def capacity(self) -> dict[str, Any]:
        """For the log: an accelerator's `memory_gib` where it tells that, and a CPU's `bf16_units`."""
        return {}

    def pci_address(self) -> str | None:
        """As Linux names it, such as 0000:1b:00.0. It tells which CPUs are near."""
        return None

    # Computing

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Around every forward pass."""
        narrower = self.compute_dtype != torch.float32
        with (
            torch.autocast(self.device.type, self.compute_dtype if narrower else None, enabled=narrower),
            self.kernels.matmuls.forward_pass(),
        ):
            yield

    def compile(self, region: nn.Module, one_shape: bool) -> None:
        """In place. Without `one_shape`, the count of tokens takes a few values."""
        torch._dynamo.config.specialize_float = True  # Ours are constants, even where shapes are not.
        torch._dynamo.config.optimize_ddp = False  # It would cut a block in pieces, and DDP overlaps between blocks.
        region.compile(fullgraph=self.kernels.matmuls.traceable, dynamic=not one_shape)

    def fused(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """The device's fastest optimizer with the same arithmetic. A state of zeros must equal a fresh one."""
        return optimizer

    def replayable(self, step: Step) -> Step:
        """`step`, from a recorded graph if the settings ask for one."""
        return step

    def mark_step(self) -> None:  # noqa: B027 (most devices need none)
        """After a backward pass, an optimizer step or an evaluation batch: a lazy device starts its queued work."""

    # Moving data

    @abstractmethod
    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Start copying a batch to the device, without waiting for it. A decoder's pixels are there already."""

    def open_decoder(self, view: View, batch_size: int) -> DeviceDecoder:
        raise InputError(f"DECODER=device needs a GPU or a Gaudi, and not DEVICE={self.name}. Set DECODER=host.")

    @abstractmethod
    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        """Start copying a scalar to the host. Calling the result waits for that copy, and for no later work."""

    @abstractmethod
    def synchronize(self) -> None: ...

    # Telemetry

    def timestamp(self) -> Any:
        """The moment at which the device gets to this point of its queue. Does not wait."""
        return time.perf_counter()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        """Of two timestamps. Waits until the device has passed the later."""
        return later - earlier

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes held since the start."""

    def open_power_meter(self) -> AbstractContextManager[Callable[[], float]]:
        """Gives a function that reads this rank's device, in watts, from any thread."""
        raise InputError(f"DEVICE={self.name} has no meter")
