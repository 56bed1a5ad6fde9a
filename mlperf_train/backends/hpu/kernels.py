"""Intel's fused attention, RMSNorm and RoPE. They are autograd functions, so they take only positional arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlperf_train.ops.kernels import Kernels, block_mask
from mlperf_train.ops.matmuls import Matmuls

_MASKED = -1e9  # Intel's own tests of the kernel use a finite value too.
_EXACT_SOFTMAX = "None"


class HpuKernels(Kernels):
    max_logits = 2**28
    image_layout = torch.contiguous_format  # The graph compiler picks the layout on the card itself.

    def __init__(self, matmuls: Matmuls | None = None) -> None:
        from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingHelperV1
        from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

        super().__init__(matmuls)
        self._attention, self._rope, self._norm = FusedSDPA, RotaryPosEmbeddingHelperV1, FusedRMSNorm

    def stem_convolution(self, images: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(images.contiguous(), weight, stride=2, padding=3)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """The kernel needs one dtype for both tensors, and Intel calls it with three or more dimensions."""
        return self._norm.apply(x.to(weight.dtype).unsqueeze(0), weight, epsilon).squeeze(0).to(x.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The kernel needs the length dimension first, and the angles repeated for both halves."""
        cos, sin = (torch.cat([half, half], dim=-1).to(x.dtype).unsqueeze(1) for half in (cos, sin))
        return self._rope.apply(x.transpose(0, 1), cos, sin, 0).transpose(0, 1)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None = None, dropout: float = 0.0
    ) -> Tensor:
        mask = None
        if key_mask is not None:  # The mask gets a row for each query, as in Intel's own tests of the kernel.
            mask = (~key_mask[:, None, None].expand(-1, 1, query.shape[2], -1)).to(query.dtype) * _MASKED
        causal = recomputes = False
        return self._attention.apply(query, key, value, mask, float(dropout), causal, None, _EXACT_SOFTMAX, recomputes)

    def causal_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        causal = recomputes = True  # Storing length x length probabilities would take 8 GiB per row of a 70B model.
        return self._attention.apply(query, key, value, None, 0.0, causal, None, _EXACT_SOFTMAX, recomputes)

    def packed_attention(self, qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
        """The kernel trains only on whole rows, so a mask separates the sequences within a row."""
        query, key, value = qkv.unflatten(0, (-1, longest)).permute(2, 0, 3, 1, 4)
        mask = (~block_mask(boundaries, len(qkv), longest)).to(qkv.dtype) * _MASKED
        causal = recomputes = False
        attended = self._attention.apply(query, key, value, mask, dropout, causal, None, _EXACT_SOFTMAX, recomputes)
        return attended.transpose(1, 2).flatten(0, 1)
