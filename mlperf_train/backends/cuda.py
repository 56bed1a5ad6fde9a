"""NVIDIA GPUs, in bf16 with fp32 master weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.errors import InputError
from mlperf_train.kernels import Kernels
from mlperf_train.parallel.placement import Placement


class CudaKernels(Kernels):
    one_graph = True

    def stem_convolution(self, images: Tensor, weight: Tensor) -> Tensor:
        """Tensor cores want more channels, so 2 x 2 pixels become 16 of them, and the filter 4 x 4 with stride 1."""
        height, width = images.shape[2:]
        images = F.pixel_unshuffle(F.pad(images, (4, 2 + width % 2, 4, 2 + height % 2, 0, 1)), 2)
        weight = F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0, 0, 1)), 2)
        layout = torch.channels_last
        return F.conv2d(images.contiguous(memory_format=layout), weight.contiguous(memory_format=layout))

    def packed_attention(self, qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
        # torch's public varlen_attn calls this operator too, but offers no dropout.
        query, key, value = qkv.unbind(1)
        causal = debug_mask = False
        return torch.ops.aten._flash_attention_forward(
            query, key, value, boundaries, boundaries, longest, longest, dropout, causal, debug_mask
        )[0]


class CudaBackend(Backend):
    name = "cuda"
    collectives = "nccl"
    compute_dtype = torch.bfloat16
    precision = "bfloat16"
    compiles_by_default = True
    pins_memory = True
    kernels = CudaKernels()

    def __init__(self, placement: Placement) -> None:
        found = torch.cuda.device_count() if self.present() else 0
        if found < placement.local_size:
            raise InputError(
                f"DEVICE=cuda with DGXNGPU={placement.local_size} needs {placement.local_size} CUDA device(s), "
                f"and torch {torch.__version__} finds {found}"
            )
        self.device = torch.device("cuda", placement.local_rank)
        torch.cuda.set_device(self.device)
        if torch.cuda.get_device_capability() < (8, 0):
            raise InputError(f"{self.describe()} has no bf16, which needs compute capability 8.0. Set DEVICE=cpu.")
        torch.backends.cudnn.benchmark = True
        self._copies = torch.cuda.Stream()

    @staticmethod
    def present() -> bool:
        return torch.cuda.is_available()

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def pci_address(self) -> str:
        found: Any = torch.cuda.get_device_properties(self.device)  # The stubs lack these fields.
        return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast("cuda", self.compute_dtype)

    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        # The host runs a step ahead, so on a stream of its own this copy overlaps the step before.
        with torch.cuda.stream(self._copies):
            batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
        compute = torch.cuda.current_stream()
        compute.wait_stream(self._copies)
        for tensor in batch.values():
            tensor.record_stream(compute)
        return batch

    def read_later(self, scalar: Tensor) -> Callable[[], float]:
        copy = torch.empty((), dtype=scalar.dtype, pin_memory=True).copy_(scalar, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def read() -> float:
            copied.synchronize()
            return copy.item()

        return read

    def synchronize(self) -> None:
        torch.cuda.synchronize()
