"""Causal attention with both passes in FP8, by cuDNN through Transformer Engine's `DotProductAttention`.

It has a recipe of its own, whatever the matmuls use: delayed scaling, the only one that Hopper and Blackwell both run.
"""

import os
import weakref
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mlperf_train.errors import InputError, first_line
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.matmuls import Attention
from mlperf_train.parallel.awaited import awaited, with_awaited_gradient

# Any other value makes the library change the recipe, compute a pass in bf16, or only emulate FP8.
_VARIABLES = {
    "NVTE_DPA_FP8_RECIPE": ("", "DelayedScaling"),
    "NVTE_FP8_DPA_BWD": ("1",),
    "NVTE_UnfusedDPA_Emulate_FP8": ("0",),
}
_TRIAL_LENGTH = 256
_ERRORS_OF_FP8 = (0.02, 0.25)  # Rounding to FP8 costs 0.05 to 0.12, and to bf16 under 0.01.
_REMEDY = "Set FP8_ATTENTION=0."


class TeAttentions:
    """The attention layers of one rank."""

    def __init__(self, te: Any) -> None:
        for name, allowed in _VARIABLES.items():
            if os.environ.get(name, allowed[0]) not in allowed:
                raise InputError(f"FP8_ATTENTION=1 does not combine with {name}={os.environ[name]}. Unset it.")
        self.te = te
        # After CP's all-to-all a rank attends alone, so it keeps its own scales, as it does for the matmuls.
        self.scaling = import_module("transformer_engine.common.recipe").DelayedScaling(reduce_amax=False, fp8_dpa=True)
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unverified: set[int] = set()

    def new(self, head_size: int) -> Attention:
        self._unverified.add(head_size)
        return _Attention(self)

    def reset(self) -> None:
        for layer in self.layers:
            layer.reset_fp8_meta_tensors()

    def verify(self, device: torch.device) -> None:
        """Run each head size against fp32, since only the library knows what this GPU and this cuDNN support."""
        while self._unverified:
            size = self._unverified.pop()
            try:
                errors = self._errors(size, device)
            except (ValueError, RuntimeError, AssertionError) as error:
                raise InputError(
                    f"Transformer Engine cannot run attention in FP8 here, with heads of size {size}: "
                    f"{first_line(error).rstrip('.')}. {_REMEDY}"
                ) from error
            least, most = _ERRORS_OF_FP8
            if not all(least < error < most for error in errors):
                raise InputError(
                    f"Transformer Engine's attention differs from fp32 by {', '.join(f'{e:.2g}' for e in errors)} in "
                    f"its output and gradients, and FP8 would differ by {least} to {most}. {_REMEDY}"
                )

    def _errors(self, head_size: int, device: torch.device) -> list[float]:
        generator, attention = torch.Generator().manual_seed(0), _Attention(self)
        *exact, upstream = (
            torch.randn(1, _TRIAL_LENGTH, heads, head_size, generator=generator).bfloat16().float()
            for heads in (4, 2, 2, 4)
        )
        inputs = [part.to(device, torch.bfloat16).requires_grad_() for part in exact]
        for _ in range(2):  # The first pass sets the forward scales. These gradients suit the initial backward scales.
            output = attention(*inputs)
            found = output, *torch.autograd.grad(output, inputs, upstream.to(output))
        output = Kernels().causal_attention(*(part.requires_grad_().transpose(1, 2) for part in exact)).transpose(1, 2)
        expected = output, *torch.autograd.grad(output, exact, upstream)
        pairs = zip(found, expected, strict=True)
        return [((got.cpu() - wanted).norm() / wanted.norm()).item() for got, wanted in pairs]


def attention_layer_of(block: object) -> Any:
    """Return the library's layer, if `block` attends in FP8 and has done so once."""
    return next((each._layer for each in vars(block).values() if isinstance(each, _Attention)), None)


class _Attention:
    """This is not an nn.Module, so that state dicts, FSDP and DeepSpeed do not see the library's layer.

    That layer also stays in training mode. It has no dropout, and evaluation then uses the kernel that was verified.
    """

    def __init__(self, provider: TeAttentions) -> None:
        self._provider = provider
        self._layer: Any = None

    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        te = self._provider.te
        if self._layer is None:  # The layout decides how many heads a call has.
            heads, size = query.shape[2:]
            self._layer = te.DotProductAttention(
                heads, size, num_gqa_groups=key.shape[2], qkv_format="bshd", attn_mask_type="causal"
            )
            self._provider.layers.add(self._layer)
        with te.autocast(recipe=self._provider.scaling):
            attended = self._layer(*(awaited(part).contiguous() for part in (query, key, value)))
        return with_awaited_gradient(attended).view(query.shape)
