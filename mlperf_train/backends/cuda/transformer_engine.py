"""FP8 and FP4 from NVIDIA's Transformer Engine, which is imported only when a run asks for it.

Its `Linear` is built on the meta device, is not a submodule of the model, and gets the model's weight in each call.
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

OLDEST_RELEASE = (2, 9)  # This release introduced `autocast`.
_INSTALL = 'Use NVIDIA\'s PyTorch container, or: pip install --no-build-isolation ".[transformer-engine]"'
_MAX_COMPILATIONS = 64


@dataclass(frozen=True)
class Recipe:
    description: str
    precision: str  # The rules' name for it. They have no name for MXFP8.
    alignment: int
    kind: str  # The class in transformer_engine.common.recipe.
    check: str  # The function that reports whether the GPU supports it.


DELAYED = Recipe("delayed scaling", "fp8", 16, "DelayedScaling", "is_fp8_available")
CURRENT = Recipe("current scaling", "fp8", 16, "Float8CurrentScaling", "is_fp8_available")
MXFP8 = Recipe("MXFP8", "fp8", 32, "MXFP8BlockScaling", "is_mxfp8_available")
NVFP4 = Recipe("NVFP4", "nvfp4", 128, "NVFP4BlockScaling", "is_nvfp4_available")


class TeMatmuls(Matmuls):
    traceable = False  # The code between the matmuls compiles as separate graphs, unless it is recomputed.

    def __init__(self, recipe: Recipe) -> None:
        self.te, version = _load()
        self.precision, self.alignment = recipe.precision, recipe.alignment
        self.description = f"Transformer Engine {version}, {recipe.description}"
        available, reason = getattr(self.te, recipe.check)(return_reason=True)
        if not available:
            raise InputError(f"{self.description}, cannot run here: {reason}")
        # No FP8 tensor leaves its rank, so each rank keeps its own scales. Reducing them would wait for all ranks, and
        # would hang if pipeline stages ran different numbers of passes.
        options = {"reduce_amax": False} if recipe is DELAYED else {}
        self._recipe = recipe
        self._scaling = getattr(import_module("transformer_engine.common.recipe"), recipe.kind)(**options)
        self.linears: weakref.WeakSet[Any] = weakref.WeakSet()
        # One code fragment is recompiled for each matrix, in training and evaluation. Past the limit it runs eagerly.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_COMPILATIONS)

    def new(self, inputs: int, outputs: int) -> Matmul:
        self.require_aligned_sides(inputs, outputs)
        return _TeMatmul(self)

    def forward_pass(self) -> AbstractContextManager[object]:
        return self.te.autocast(recipe=self._scaling)

    def checkpoint(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """Use Transformer Engine's activation checkpointing, since torch's would recompute outside FP8.

        It disables torch.compile, and that is necessary: the fragments of a graph with breaks can compile differently
        in the two passes, which then disagree on the saved tensors.
        """
        return self.te.checkpoint(function, *arguments, use_reentrant=False)

    def reset(self) -> None:
        if self._recipe is DELAYED:
            for linear in self.linears:
                linear.reset_fp8_meta_tensors()

    def quantize(self, weight: Tensor) -> Tensor:
        """Quantize a frozen weight. With a per-tensor scale both passes share a copy; block scales need one each."""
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
        if torch.is_autocast_enabled(rows.device.type):  # TE quantizes its input as it is, and NVFP4 takes only bf16.
            rows = rows.to(torch.get_autocast_dtype(rows.device.type))
        return self._product.multiply(rows, weight, bias)

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        """Return a placeholder of the weight's shape, so that the compiler and DDP never see a quantized tensor."""
        self._product.stored = self._product.provider.quantize(weight.detach())
        return nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)


class _Product:
    """This is not an nn.Module, so that state dicts, FSDP and DeepSpeed do not see its `Linear`."""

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
        # On Hopper the backward pass caches a transpose on the tensor. A detached alias frees it after each step.
        parameters = {"weight": weight if self.stored is None else self.stored.detach()}
        if bias is not None:
            parameters["bias"] = bias
        if isinstance(rows, AsyncCollectiveTensor):
            rows = _Await.apply(rows)
        product = functional_call(self._linear, parameters, rows, tie_weights=False)
        if product.requires_grad:
            product.register_hook(_awaited)
        return product


def _awaited(tensor: Tensor) -> Tensor:
    """Wait for an async TP collective. torch's operators wait implicitly, but another library's kernels do not."""
    return tensor.wait().detach() if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Await(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return _awaited(rows)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Tensor:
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
