"""Faster forms, for a CPU, of two portable kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mlperf_train.kernels import Kernels

_FEW_ROWS = 512  # With more, packing is a small part of a matmul, and torch's own is the faster.
_MOST_PACKED_BYTES = 2 << 30


class CpuKernels(Kernels):
    def __init__(self) -> None:
        self._packed = WeakIdKeyDictionary()

    @torch.compiler.disable
    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        """A matmul first packs its weight into tiles. A frozen one is packed once, for each of the two passes."""
        if len(rows) > _FEW_ROWS or weight.requires_grad or not torch.backends.mkldnn.is_available():
            return super().linear(rows, weight)
        if weight not in self._packed:
            if 2 * sum(other.nbytes for other in (weight, *self._packed)) > _MOST_PACKED_BYTES:
                return super().linear(rows, weight)
            sides = (weight, weight.T.contiguous())
            self._packed[weight] = [torch.ops.mkldnn._reorder_linear_weight(side, len(rows)) for side in sides]
        return _PackedLinear.apply(rows, *self._packed[weight])

    def dropout(self, values: Tensor, rate: float) -> Tensor:
        """torch draws one number for each element, on one core. Here one draw serves four, with 16 bits each."""
        if not rate:
            return values
        words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(rate * 2**16), 2**16 - 1)
        kept = words.view(torch.int16)[: values.numel()].view(values.shape) >= dropped - 2**15
        return values * kept.view(torch.uint8).to(values.dtype).mul_(2**16 / (2**16 - dropped))


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, packed: Tensor, packed_transpose: Tensor) -> Tensor:
        context.packed_transpose = packed_transpose
        return _multiply(rows, packed)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(upstream[0], context.packed_transpose), None, None


def _multiply(rows: Tensor, packed: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")
