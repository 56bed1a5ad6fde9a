"""FP8 and FP4 from NVIDIA's Transformer Engine, which is imported only when a run asks for it.

Its `Linear` is built without values, stays outside the model, and is lent the model's weight for each call.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.func import functional_call

from mlperf_train.errors import InputError, first_line
from mlperf_train.ops.matmuls import Matmul, Matmuls

OLDEST_RELEASE = (2, 9)  # The first with `autocast`.
_INSTALL = 'Use NVIDIA\'s PyTorch container, or: pip install --no-build-isolation ".[transformer-engine]"'
_MOST_COMPILATIONS = 64


@dataclass(frozen=True)
class Recipe:
    description: str
    precision: str  # As the rules spell it. They have no name for MXFP8.
    alignment: int
    kind: str  # The class in transformer_engine.common.recipe.
    check: str  # The function that says whether it can run here.


DELAYED = Recipe("delayed scaling", "fp8", 16, "DelayedScaling", "is_fp8_available")
CURRENT = Recipe("current scaling", "fp8", 16, "Float8CurrentScaling", "is_fp8_available")
MXFP8 = Recipe("MXFP8", "fp8", 32, "MXFP8BlockScaling", "is_mxfp8_available")
NVFP4 = Recipe("NVFP4", "nvfp4", 128, "NVFP4BlockScaling", "is_nvfp4_available")


class TeMatmuls(Matmuls):
    traceable = False  # What lies between the matmuls is compiled in pieces, unless it is recomputed.

    def __init__(self, recipe: Recipe) -> None:
        self.te, version = _load()
        self.precision, self.alignment = recipe.precision, recipe.alignment
        self.description = f"Transformer Engine {version}, {recipe.description}"
        available, reason = getattr(self.te, recipe.check)(return_reason=True)
        if not available:
            raise InputError(f"{self.description}, cannot run here: {reason}")
        # Ranks exchange nothing in FP8, so each keeps its own scales. A reduction would wait for all ranks, and hang
        # where pipeline stages make different numbers of passes.
        options = {"reduce_amax": False} if recipe is DELAYED else {}
        self._recipe = recipe
        self._scaling = getattr(import_module("transformer_engine.common.recipe"), recipe.kind)(**options)
        self.linears: weakref.WeakSet[Any] = weakref.WeakSet()
        # One piece serves all of a block's matrices, in training and evaluation. Past the limit it would run eagerly.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILATIONS)

    def new(self, inputs: int, outputs: int) -> Matmul:
        self.require_aligned_sides(inputs, outputs)
        return _TeMatmul(self)

    def forward_pass(self) -> AbstractContextManager[object]:
        return self.te.autocast(recipe=self._scaling)

    def checkpoint(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """torch's would recompute outside FP8.

        This one turns the compiler off, and it must stay off: the pieces of a broken graph can be compiled
        differently in the two passes, which then disagree on what was saved.
        """
        return self.te.checkpoint(function, *arguments, use_reentrant=False)

    def reset(self) -> None:
        if self._recipe is DELAYED:
            for linear in self.linears:
                linear.reset_fp8_meta_tensors()

    def quantize(self, weight: Tensor) -> Tensor:
        """With one scale for the tensor, one copy serves both passes. Scales for blocks need a copy for each."""
        te, e4m3 = self.te, import_module("transformer_engine_torch").DType.kFloat8E4M3
        if self._recipe is DELAYED:  # `quantized_model_init` would use a scale of 1, and lose the small weights.
            amax = weight.abs().amax().float().reshape(1)
            scale = (torch.finfo(torch.float8_e4m3fn).max / amax).where(amax > 0, 1.0)
            quantizer = te.Float8Quantizer(scale=scale, amax=amax, fp8_dtype=e4m3, columnwise=False)
        elif self._recipe is CURRENT:
            quantizer = te.Float8CurrentScalingQuantizer(fp8_dtype=e4m3, device=weight.device, columnwise=False)
        elif self._recipe is MXFP8:
            quantizer = te.MXFP8Quantizer(fp8_dtype=e4m3)
        else:
            quantizer = te.NVFP4Quantizer(with_2d_quantization=not self._scaling.disable_2d_quantization)
        return quantizer(weight)


class _TeMatmul(Matmul):
    def __init__(self, provider: TeMatmuls) -> None:
        super().__init__()
        self._product = _Product(provider)

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.is_autocast_enabled(rows.device.type):  # It quantizes what it is given, and NVFP4 takes only bf16.
            rows = rows.to(torch.get_autocast_dtype(rows.device.type))
        return self._product.multiply(rows, weight, bias)

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        """The model keeps only the shape, so that the compiler and DDP never meet a quantized tensor."""
        self._product.stored = self._product.provider.quantize(weight.detach())
        return nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)


class _Product:
    """Not a module, which hides its `Linear` from state dicts, FSDP and DeepSpeed."""

    def __init__(self, provider: TeMatmuls) -> None:
        self.provider = provider
        self.stored: Tensor | None = None
        self._linear: nn.Module | None = None

    @torch.compiler.disable
    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._linear is None:
            outputs, inputs = weight.shape
            self._linear = self.provider.te.Linear(inputs, outputs, bias=bias is not None, device="meta")
            self.provider.linears.add(self._linear)
        # Hopper's backward pass needs a transpose, which the tensor then keeps for good. An alias takes it along.
        lent = {"weight": weight if self.stored is None else self.stored.detach()}
        if bias is not None:
            lent["bias"] = bias
        if isinstance(rows, AsyncCollectiveTensor):
            rows = _Arrived.apply(rows)
        product = functional_call(self._linear, lent, rows, tie_weights=False)
        if product.requires_grad:
            product.register_hook(_arrived)
        return product


def _arrived(tensor: Tensor) -> Tensor:
    """TP's exchanges give tensors that wait when torch uses them. Another library's kernel would find no data."""
    return tensor.wait().detach() if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        return _arrived(rows)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> Tensor:
        return upstream[0]


def _load() -> tuple[Any, str]:
    try:
        version = import_module("transformer_engine").__version__
        te = import_module("transformer_engine.pytorch")
    except Exception as error:  # Without its compiled parts it raises RuntimeError, OSError or AssertionError.
        if isinstance(error, ModuleNotFoundError) and error.name == "transformer_engine":
            raise InputError(f"Transformer Engine is not installed. {_INSTALL}") from None
        cause = first_line(error).rstrip(".")
        raise InputError(f"Transformer Engine is installed but does not load: {cause}. {_INSTALL}") from None
    if tuple(map(int, version.split(".")[:2])) < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise InputError(f"Transformer Engine {version} is too old: {oldest} or later is needed. {_INSTALL}")
    return te, version
