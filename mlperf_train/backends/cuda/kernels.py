"""Faster CUDA versions of some portable kernels."""

from collections.abc import Sequence
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.matmuls import Matmuls


class CudaKernels(Kernels):
    whole_rows = False
    max_logits = 2**30

    def __init__(self, matmuls: Matmuls | None = None, uses_triton: bool = False) -> None:
        """`uses_triton` is optional because Triton, like torch.compile, needs a C compiler."""
        super().__init__(matmuls)
        self._triton = import_module("mlperf_train.backends.cuda.triton_attention") if uses_triton else None

    def stem_convolution(self, images: Tensor, weight: Tensor) -> Tensor:
        """Fold 2 x 2 pixels into 16 channels, which suits tensor cores. The filter becomes 4 x 4 with stride 1."""
        height, width = images.shape[2:]
        images = F.pixel_unshuffle(F.pad(images, (4, 2 + width % 2, 4, 2 + height % 2, 0, 1)), 2)
        weight = F.pixel_unshuffle(F.pad(weight, (1, 0, 1, 0, 0, 1)), 2)
        layout = torch.channels_last
        return F.conv2d(images.contiguous(memory_format=layout), weight.contiguous(memory_format=layout))

    def biased_convolution(
        self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor, stride: int = 1, groups: int = 1
    ) -> list[Tensor]:
        """Pad the output channels to a multiple of 8, which tensor cores need."""
        channels, extra = len(weight), -len(weight) % 8
        if groups > 1 or not extra:
            return super().biased_convolution(inputs, weight, bias, stride, groups)
        weight, bias = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, extra)), F.pad(bias, (0, extra))
        # The copy lets the caller work in place.
        return [y[:, :channels].clone() for y in super().biased_convolution(inputs, weight, bias, stride)]

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None, dropout: float = 0.0
    ) -> Tensor:
        """Use the fastest kernel that applies. Flash attention takes no mask, and MATH covers unusual head sizes."""
        kinds = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        if key_mask is None and not dropout and query.shape == key.shape:
            kinds = [SDPBackend.CUDNN_ATTENTION, *kinds]
        with sdpa_kernel(kinds, set_priority=True):
            return super().attention(query, key, value, key_mask, dropout)

    def causal_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Prefer cuDNN, which an H100 runs 1.8 times as fast as flash. MATH would store length x length scores."""
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return super().causal_attention(query, key, value)

    def packed_attention(self, qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
        if self._triton and qkv.shape[-1] in self._triton.HEAD_SIZES:
            return self._triton.packed_attention(qkv, boundaries, longest, dropout)
        # torch's public varlen_attn calls this operator too, but offers no dropout.
        query, key, value = qkv.unbind(1)
        causal = debug_mask = False
        return torch.ops.aten._flash_attention_forward(
            query, key, value, boundaries, boundaries, longest, longest, dropout, causal, debug_mask
        )[0]


class CudaFp32Kernels(Kernels):
    """Flash attention and cuDNN attention support only 16-bit types, so fp32 uses the portable kernels."""

    max_logits = 2**29

    def causal_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Repeat the keys and values for each query head, or torch would store length x length scores for each."""
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
