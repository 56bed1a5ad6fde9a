"""Faster CPU versions of some portable kernels. They do not work under torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mlperf_train.backends.cpu import native, winograd
from mlperf_train.ops.kernels import FOCAL_ALPHA, IGNORED, Kernels
from mlperf_train.ops.matmuls import Matmul, Matmuls

_FEW_ROWS = 512  # With more rows, packing the weight is a small part of a matmul, and torch's own is faster.
_SHORT_ROW = 512
_LOGITS_IN_CACHE = 1 << 16
MAX_PACKED_BYTES = 2 << 30


def onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class CpuKernels(Kernels):
    whole_rows = False
    keeps_scores = True
    fixed_shapes = False

    def __init__(self, matmuls: Matmuls | None = None, native: bool = False, may_build: bool = False) -> None:
        """`native` says that native.c is built. With `may_build`, the first wide convolution builds winograd.c."""
        self._packing, self._native, self._may_build = _PackingMatmul(), native, may_build
        super().__init__(matmuls or _PackingMatmuls(self._packing))

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._packing(rows, weight)

    def biased_convolution(
        self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor, stride: int = 1, groups: int = 1
    ) -> list[Tensor]:
        filters, direct = weight.permute(0, 2, 3, 1), super().biased_convolution

        def convolve(x: Tensor) -> Tensor:
            pixels = x.permute(0, 2, 3, 1)
            if stride == groups == 1 and winograd.is_wide(pixels, filters):
                return self.pixel_convolution(pixels, filters, bias, stride).permute(0, 3, 1, 2)
            return direct([x], weight, bias, stride, groups)[0]

        return list(map(convolve, inputs))

    def focal_loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        return _FocalLoss.apply(logits, classes)

    def batch_norm(self, x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None = None, relu: bool = True) -> Tensor:
        fused = self._native and norm.training
        return (native.batch_norm if fused else super().batch_norm)(x, norm, shortcut, relu)

    def pixel_convolution(self, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        if stride == 1 and winograd.is_wide(x, weight):
            if self._may_build and (step := winograd.best_step(x)):
                return winograd.Convolution.apply(x, weight, bias, step)
            if x.shape[:3].numel() < _FEW_ROWS:  # oneDNN would take longer to reorder the weight than to multiply.
                patches = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3)
                return F.linear(patches.flatten(3), weight.flatten(1), bias)
        return super().pixel_convolution(x, weight, bias, stride)

    def packed_attention(self, qkv: Tensor, boundaries: Tensor, longest: int, dropout: float) -> Tensor:
        """Attend to one sequence at a time, to avoid computing scores that a mask would hide."""
        outputs = []
        for sequence in qkv.split([length for length in boundaries.diff().tolist() if length]):
            query, key, value = sequence.permute(1, 2, 0, 3)
            probabilities = torch.softmax(query * query.shape[-1] ** -0.5 @ key.mT, dim=-1)
            outputs.append((self.dropout(probabilities, dropout) @ value).transpose(0, 1))
        return torch.cat(outputs)

    def dropout(self, values: Tensor, rate: float) -> Tensor:
        """Use each 64-bit random number for four elements. torch draws one number per element, on one core."""
        if not rate:
            return values
        words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        dropped = min(round(rate * 2**16), 2**16 - 1)
        kept = words.view(torch.int16)[: values.numel()].view(values.shape) >= dropped - 2**15
        return values * kept.view(torch.uint8).to(values.dtype).mul_(2**16 / (2**16 - dropped))


class CpuBf16Kernels(CpuKernels):
    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Pack only parameters. A trained head arrives as a new bf16 copy in each call, which is not worth packing."""
        return super().linear(rows, weight) if isinstance(weight, nn.Parameter) else F.linear(rows, weight)

    def causal_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Use fp32 for short rows, where torch's backward pass takes twice as long in bf16."""
        if query.shape[2] > _SHORT_ROW:
            return super().causal_attention(query, key, value)
        with torch.autocast("cpu", enabled=False):
            return super().causal_attention(query.float(), key.float(), value.float()).to(query.dtype)

    def convolution(self, x: Tensor, layer: nn.Conv2d) -> Tensor:
        """Run a 1 x 1 convolution as a channels-last matmul, which takes a third less time in oneDNN."""
        if layer.kernel_size != (1, 1):
            return layer(x)
        pixels = x if layer.stride == (1, 1) else F.avg_pool2d(x, 1, layer.stride)
        return F.linear(pixels.permute(0, 2, 3, 1), layer.weight.flatten(1)).permute(0, 3, 1, 2)


class _FocalLoss(torch.autograd.Function):
    """Computes the loss and its gradient together, on as many logits at a time as the cache holds."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        rows, labels, step = logits.flatten(0, 1), classes.reshape(-1, 1), 1 + _LOGITS_IN_CACHE // logits.shape[2]
        losses, slopes = rows.new_empty(labels.shape, dtype=torch.float32), torch.empty_like(rows)
        for part, loss, slope in zip(rows.split(step), losses.split(step), slopes.split(step), strict=True):
            terms, derivatives = _focal_terms(part.float())
            torch.sum(terms, 1, keepdim=True, out=loss)
            slope.copy_(derivatives)
        # So far every class counts as a wrong one.
        right, has_object = labels.clamp(min=0), labels >= 0
        as_wrong, as_right = (_focal_terms(sign * rows.gather(1, right).float()) for sign in (1, -1))
        ratio = FOCAL_ALPHA / (1 - FOCAL_ALPHA)
        losses += (ratio * as_right[0] - as_wrong[0]).where(has_object, 0)
        slopes.scatter_(1, right, (-ratio * as_right[1]).where(has_object, as_wrong[1]).to(slopes.dtype))
        weights = (1 - FOCAL_ALPHA) * (classes != IGNORED)
        ctx.save_for_backward(slopes.view(logits.shape), weights)
        return (losses.view_as(weights) * weights).sum(1)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        slopes, weights = ctx.saved_tensors
        return slopes.mul_((upstream[0][:, None] * weights)[..., None]), None


def _focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unweighted focal loss of a wrong class, and its derivative."""
    probabilities, surprise = logits.sigmoid(), F.softplus(logits)
    squares = probabilities.square()
    terms = surprise.mul_(squares)
    return terms, torch.lerp(terms + terms, squares, probabilities)


class _PackingMatmul(Matmul):
    """Caches the tiled layout of a frozen weight and its transpose, which oneDNN would rebuild in every matmul."""

    def __init__(self) -> None:
        super().__init__()
        self.packed = WeakIdKeyDictionary()

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(rows) > _FEW_ROWS or weight.requires_grad or weight.dtype != rows.dtype or bias is not None:
            return F.linear(rows, weight, bias)
        if not (onednn_has_bf16() if weight.dtype == torch.bfloat16 else torch.backends.mkldnn.is_available()):
            return F.linear(rows, weight)
        if weight not in self.packed:
            if 2 * sum(other.nbytes for other in (weight, *self.packed)) > MAX_PACKED_BYTES:
                return F.linear(rows, weight)
            sides = (weight, weight.T.contiguous())
            self.packed[weight] = [torch.ops.mkldnn._reorder_linear_weight(side, len(rows)) for side in sides]
        return _PackedLinear.apply(rows, *self.packed[weight])


class _PackingMatmuls(Matmuls):
    def __init__(self, shared: _PackingMatmul) -> None:
        self._shared = shared  # All matrices share one cache, so MAX_PACKED_BYTES limits their total.

    def new(self, inputs: int, outputs: int) -> Matmul:
        return self._shared


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, packed_transpose: Tensor) -> Tensor:
        ctx.packed_transpose = packed_transpose
        return _multiply(rows, packed)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(upstream[0], ctx.packed_transpose), None, None


def _multiply(rows: Tensor, packed: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")
