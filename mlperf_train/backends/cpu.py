"""The host's cores, in fp32."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu_kernels import CpuKernels
from mlperf_train.parallel.placement import Placement

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


class CpuBackend(Backend):
    name = "cpu"
    collectives = "gloo"
    compute_dtype = torch.float32
    precision = "fp32"
    compiles_by_default = False
    pins_memory = False
    kernels = CpuKernels()

    def __init__(self, placement: Placement) -> None:
        self.device = torch.device("cpu")
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), placement.cores))
        _keep_freed_memory()

    @staticmethod
    def present() -> bool:
        return True

    def describe(self) -> str:
        return f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return batch

    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        return scalar.item

    def synchronize(self) -> None:
        """Work on the host is done when its call returns."""


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so that every step would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
