"""What the engine and the steppers need from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
from torch import Tensor

from mlperf_train.kernels import Kernels
from mlperf_train.parallel.placement import Placement


class Backend(ABC):
    name: ClassVar[str]
    collectives: ClassVar[str]  # torch.distributed's name for the library.
    compute_dtype: ClassVar[torch.dtype]
    precision: ClassVar[str]  # `compute_dtype` as the rules spell it.
    compiles_by_default: ClassVar[bool]
    pins_memory: ClassVar[bool]
    kernels: ClassVar[Kernels]
    device: torch.device

    @abstractmethod
    def __init__(self, placement: Placement) -> None:
        """Claim this rank's device, or say why it cannot be had."""

    @staticmethod
    @abstractmethod
    def present() -> bool: ...

    @abstractmethod
    def describe(self) -> str: ...

    def pci_address(self) -> str | None:
        """As Linux names it, such as 0000:1b:00.0. It tells which CPUs are near."""
        return None

    @abstractmethod
    def autocast(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Start copying a batch to the device, without waiting for it."""

    @abstractmethod
    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        """Start copying a scalar to the host. Calling the result waits for that copy, and for no later work."""

    @abstractmethod
    def synchronize(self) -> None: ...
