"""The CPU back end. It computes in bf16 if the CPU has bf16 instructions, and otherwise in fp32."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu import native
from mlperf_train.backends.cpu.kernels import CpuBf16Kernels, CpuKernels, onednn_has_bf16
from mlperf_train.backends.cpu.tables import NativeTableKernels
from mlperf_train.errors import InputError, note
from mlperf_train.host.c_library import fallback_warning
from mlperf_train.ops.adagrad import Adagrad, TableKernels
from mlperf_train.ops.fp8 import TorchMatmuls
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import Lamb, Lars
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


class CpuBackend(Backend):
    name = "cpu"
    collectives = "gloo"
    pins_memory = False
    is_the_host = True

    def __init__(self, settings: Settings, placement: Placement) -> None:
        if settings.cuda_graphs:
            raise InputError("CUDA_GRAPHS=1 needs DEVICE=cuda, and this run is on a CPU")
        self.device, self.compiles = torch.device("cpu"), bool(settings.compile)
        self.compute_dtype = cpu_dtype(settings)
        matmuls = TorchMatmuls(settings, self.compute_dtype) if settings.fp8 or settings.fp4 else None
        # COMPILE=0 runs no compiler at all, and COMPILE=1 leaves all kernels to torch.compile.
        wants_native, dtypes = settings.compile is None, (self.compute_dtype, torch.float32)
        error = next(filter(None, map(native.build_error, dtypes)), None) if wants_native else None
        self._native, self._error_to_report = wants_native and not error, error if placement.rank == 0 else None
        if self.compiles:
            self.kernels = Kernels(matmuls)
        else:
            kind = CpuKernels if self.precision == "fp32" else CpuBf16Kernels
            self.kernels = kind(matmuls, self._native, may_build=wants_native)
        self.kernels.with_head(settings)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), placement.cores))
        _keep_freed_memory()

    @staticmethod
    def present() -> bool:
        return True

    def describe(self) -> str:
        return f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"

    def capacity(self) -> dict[str, Any]:
        kernels = "inductor" if self.compiles else "C" if self._native else "torch"
        return {"bf16_units": bf16_units(), "kernels": kernels}

    def fuse_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if isinstance(optimizer, Lars | Lamb) and self._native:
            optimizer.update_matrix = native.lars_matrix if isinstance(optimizer, Lars) else native.lamb_matrix
        elif isinstance(optimizer, Adagrad) and self._native:
            optimizer.update_weights = native.adagrad
        elif isinstance(optimizer, Lars | Lamb | Adagrad) and self._error_to_report:
            slower = "batch norm, optimizers and tables run on torch's slower kernels"
            note(fallback_warning(slower, self._error_to_report, needs_openmp=True))
            self._error_to_report = None
        return optimizer

    def table_kernels(self) -> TableKernels:
        return NativeTableKernels() if self._native else TableKernels()

    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return batch

    def read_async(self, scalar: Tensor) -> Callable[[], float]:
        return scalar.item

    def synchronize(self) -> None:
        """Do nothing, since CPU operations are synchronous."""

    def peak_memory(self) -> int:
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # Linux's ru_maxrss includes the peak of the parent process.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def cpu_dtype(settings: Settings) -> torch.dtype:
    """Return the dtype that PRECISION selects. Without bf16 instructions, bf16 is emulated and slower than fp32."""
    use_bf16 = settings.precision == "bf16" or (settings.precision == "auto" and bf16_units())
    return torch.bfloat16 if use_bf16 else torch.float32


def bf16_units() -> str | None:
    """Name the CPU's bf16 instructions, if it has any and ATEN_CPU_CAPABILITY and ONEDNN_MAX_CPU_ISA allow them."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not onednn_has_bf16():
        return None
    if torch.cpu._is_amx_tile_supported():
        return "AMX"
    return "AVX512-BF16" if torch.cpu._is_avx512_bf16_supported() else None


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, or every step would page-fault on its activations."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
