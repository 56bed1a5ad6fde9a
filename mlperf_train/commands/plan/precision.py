"""Describe the kernels and matmuls that a job would use, as far as they decide its shapes and memory."""

from collections.abc import Sequence
from dataclasses import astuple

import torch

from mlperf_train.backends.base import accelerator_dtype
from mlperf_train.backends.cpu.backend import cpu_dtype
from mlperf_train.backends.cpu.kernels import CpuKernels
from mlperf_train.backends.cuda.kernels import CudaFp32Kernels, CudaKernels
from mlperf_train.backends.cuda.matmuls import choose_recipe, choose_switch
from mlperf_train.backends.cuda.transformer_engine import MXFP8, NVFP4, Recipe
from mlperf_train.backends.hpu.fp8 import IntelMatmuls
from mlperf_train.backends.hpu.kernels import HpuKernels
from mlperf_train.commands.plan.devices import Device
from mlperf_train.config.registry import estimator_of
from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import ACCELERATORS
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import FP32, LowPrecisionBytes, Precision
from mlperf_train.ops.fp8 import TorchMatmuls
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.matmuls import Attention, Matmuls
from mlperf_train.parallel.layout import Layout
from mlperf_train.settings import Settings

_BLOCK_SCALED = {MXFP8: 1 + 1 / 32, NVFP4: 1 / 2 + 1 / 16}  # Bytes per value, block scales included.
_TORCH_FP8 = LowPrecisionBytes(1, 0, 1, scratch=2 * FP32)
# The head sizes for which cuDNN has both passes of FP8 attention.
_HOPPER_HEADS, _BLACKWELL_HEADS = (128,), range(16, 129, 16)


class _Shapes(Matmuls):
    """The shape limits of an FP8 library, without importing it."""

    traceable = False

    def __init__(self, precision: str, alignment: int, head_sizes: Sequence[int] = ()) -> None:
        """`head_sizes` are those that FP8 attention supports, if it is asked for."""
        self.precision, self.alignment, self._head_sizes = precision, alignment, head_sizes

    def new_attention(self, head_size: int) -> Attention | None:
        if self._head_sizes and head_size not in self._head_sizes:
            sizes = ", ".join(map(str, self._head_sizes))
            raise InputError(f"FP8_ATTENTION=1 needs heads of size {sizes} on this GPU, and here it is {head_size}")
        return None


def planned_precision(settings: Settings, device: Device | None) -> Precision:
    """Raise InputError if the device lacks the precision. An unknown device is assumed to be a Blackwell."""
    name, asked = device.name if device else "", settings.takes_fp8 and (settings.fp8 or settings.fp4)
    if settings.device == "cpu":
        return cpu_precision(settings)
    width = accelerator_dtype(settings).itemsize
    if settings.device == "hpu" or name == "Gaudi2":
        kernels = Kernels(_Shapes(IntelMatmuls.precision, IntelMatmuls.alignment) if asked else None)
        kernels.max_logits = HpuKernels.max_logits
        return Precision(kernels, width, LowPrecisionBytes(2, settings.sharding == "none", 1) if asked else None)
    capability = ACCELERATORS.get(name, ACCELERATORS["B200"]).capability
    assert capability  # Only Gaudi has none.
    if asked and (recipe := choose_recipe(settings, capability)):
        switch = choose_switch(settings, capability)
        # A run that switches must fit in both precisions. The device holds the frozen weights in one at a time.
        phases = [astuple(_bytes_of(each, capability)) for each in (recipe, switch.recipe if switch else recipe)]
        heads = (_BLACKWELL_HEADS if capability >= (10, 0) else _HOPPER_HEADS) if settings.fp8_attention else ()
        kernels = CudaKernels(_Shapes(recipe.precision, recipe.alignment, heads)).with_head(settings)
        return Precision(kernels, 2, LowPrecisionBytes(*map(max, *phases)))
    matmuls = TorchMatmuls(settings, torch.bfloat16) if asked else None
    one_graph = settings.compile is not False and settings.sharding != "zero3"
    kernels = CudaFp32Kernels() if width == FP32 else CudaKernels(matmuls).with_head(settings)
    return Precision(kernels, width, _TORCH_FP8 if asked else None, one_graph)


def _bytes_of(recipe: Recipe, capability: tuple[int, int]) -> LowPrecisionBytes:
    size = _BLOCK_SCALED.get(recipe, 1)
    stored = 2 * size if recipe in _BLOCK_SCALED else 1
    return LowPrecisionBytes(stored, stored if capability >= (10, 0) else 2, size)  # Hopper adds a transpose.


def cpu_precision(settings: Settings) -> Precision:
    """Assume a CPU with the same instructions as this machine's."""
    dtype, asked = cpu_dtype(settings), settings.takes_fp8 and (settings.fp8 or settings.fp4)
    kernels = (Kernels if settings.compile else CpuKernels)(TorchMatmuls(settings, dtype) if asked else None)
    return Precision(kernels.with_head(settings), dtype.itemsize, _TORCH_FP8 if asked else None)


def shape_errors(benchmark: Benchmark, layout: Layout, kernels: Kernels) -> list[str]:
    """Return the shape errors that a run would raise while it builds its first block."""
    try:
        benchmark.adapt_to_kernels(kernels)
        estimator_of(benchmark).check_shapes(layout, kernels)
    except InputError as fault:
        return [str(fault)]
    return []
