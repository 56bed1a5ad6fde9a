"""FP8 and FP4 from NVIDIA's Transformer Engine, which is imported only when a run asks for it.

Its `Linear` is built on the meta device, is not a submodule of the model, and gets the model's weight in each call.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mlperf_train.backends.cuda.parked import Parked
from mlperf_train.backends.cuda.te_attention import TeAttentions, attention_layer_of
from mlperf_train.errors import InputError, first_line
from mlperf_train.ops.matmuls import Attention, Matmul, Matmuls
from mlperf_train.parallel.awaited import awaited, with_awaited_gradient

OLDEST_RELEASE = (2, 9)  # This release introduced `autocast`.
_INSTALL = (
    "Shipped configs train without it with FP8_PROVIDER=torch. To get it, use NVIDIA's PyTorch container, or: "
    'pip install --no-build-isolation ".[transformer-engine]"'
)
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


class Switch(NamedTuple):
    """A change to `recipe` after `step` optimizer steps."""

    step: int
    recipe: Recipe


class TeMatmuls(Matmuls):
    traceable = False  # The code between the matmuls compiles as separate graphs, unless it is recomputed.

    def __init__(self, recipe: Recipe, switch: Switch | None = None, fp8_attention: bool = False) -> None:
        self.te, version = _load()
        self.recipes = [recipe, switch.recipe] if switch else [recipe]
        self.active = recipe
        self.precision, self.alignment = recipe.precision, max(each.alignment for each in self.recipes)
        self.switch_step = switch.step if switch else None
        self.description = f"Transformer Engine {version}, {' then '.join(each.description for each in self.recipes)}"
        self._scalings = {each: self._new_scaling(each) for each in self.recipes}
        self._attentions = TeAttentions(self.te) if fp8_attention else None
        self.attention_precision = "fp8" if fp8_attention else None
        self._products: weakref.WeakSet[_Product] = weakref.WeakSet()
        # One code fragment is recompiled for each matrix, in training and evaluation. Past the limit it runs eagerly.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_COMPILATIONS)

    def new(self, inputs: int, outputs: int) -> Matmul:
        self.require_aligned_sides(inputs, outputs)
        self._products.add(product := _Product(self))
        return _TeMatmul(product)

    def new_attention(self, head_size: int) -> Attention | None:
        return self._attentions.new(head_size) if self._attentions else None

    def verify(self, device: torch.device) -> None:
        if self._attentions:
            self._attentions.verify(device)

    def forward_pass(self) -> AbstractContextManager[object]:
        return self.te.autocast(recipe=self._scalings[self.active])

    def checkpoint(self, function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """Use Transformer Engine's activation checkpointing, since torch's would recompute outside FP8.

        It disables torch.compile, and that is necessary: the fragments of a graph with breaks can compile differently
        in the two passes, which then disagree on the saved tensors.
        """
        return self.te.checkpoint(function, *arguments, use_reentrant=False)

    def reset(self) -> None:
        self.active = self.recipes[0]
        for product in self._products:
            if DELAYED in product.linears:
                product.linears[DELAYED].reset_fp8_meta_tensors()
        if self._attentions:
            self._attentions.reset()

    def scales(self, modules: dict[str, nn.Module]) -> dict[str, Any]:
        return {name: layer.get_fp8_meta_tensors() for name, layer in _with_delayed_scaling(modules)}

    def set_scales(self, modules: dict[str, nn.Module], scales: dict[str, Any]) -> None:
        for name, layer in _with_delayed_scaling(modules):
            layer.reset_fp8_meta_tensors(scales.get(name))

    def switch(self) -> str:
        self.active = self.recipes[1]
        for product in self._products:
            product.load(self.active)
        self._products.clear()  # They have dropped their first form, so a later run's warm-up must leave them alone.
        return self.active.precision

    @contextmanager
    def rehearsing_switch(self) -> Iterator[None]:
        first, self.active = self.recipes
        for product in self._products:
            product.park(first)
            product.load(self.active)
        yield
        self.active = first
        for product in self._products:
            product.load(first)
            product.parked.pop(first, None)

    def quantize(self, weight: Tensor, recipe: Recipe) -> Tensor:
        """Quantize a frozen weight. With a per-tensor scale both passes share a copy; block scales need one each."""
        te, e4m3 = self.te, import_module("transformer_engine_torch").DType.kFloat8E4M3
        if recipe is DELAYED:  # `quantized_model_init` would use a scale of 1, and lose the small weights.
            amax = weight.abs().amax().float().reshape(1)
            scale = (torch.finfo(torch.float8_e4m3fn).max / amax).where(amax > 0, 1.0)
            quantizer = te.Float8Quantizer(scale=scale, amax=amax, fp8_dtype=e4m3, columnwise=False)
        elif recipe is CURRENT:
            quantizer = te.Float8CurrentScalingQuantizer(fp8_dtype=e4m3, device=weight.device, columnwise=False)
        elif recipe is MXFP8:
            quantizer = te.MXFP8Quantizer(fp8_dtype=e4m3)
        else:
            quantizer = te.NVFP4Quantizer(with_2d_quantization=not self._scalings[recipe].disable_2d_quantization)
        return quantizer(weight)

    def _new_scaling(self, recipe: Recipe) -> Any:
        available, reason = getattr(self.te, recipe.check)(return_reason=True)
        if not available:
            raise InputError(f"{self.description}, cannot run here: {reason}")
        # No FP8 tensor leaves its rank, so each rank keeps its own scales. Reducing them would wait for all ranks, and
        # would hang if pipeline stages ran different numbers of passes.
        options = {"reduce_amax": False} if recipe is DELAYED else {}
        return getattr(import_module("transformer_engine.common.recipe"), recipe.kind)(**options)


class _TeMatmul(Matmul):
    accumulates = True

    def __init__(self, product: "_Product") -> None:
        super().__init__()
        self._product = product

    def forward(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.is_autocast_enabled(rows.device.type):  # TE quantizes its input as it is, and NVFP4 takes only bf16.
            rows = rows.to(torch.get_autocast_dtype(rows.device.type))
        return self._product.multiply(rows, weight, bias)

    def begin_step(self, micro_batches: int, total: Tensor | None) -> None:
        self._product.is_first, self._product.total = True if micro_batches > 1 else None, total

    def store(self, weight: nn.Parameter) -> nn.Parameter:
        """Return a placeholder of the weight's shape, so that the compiler and DDP never see a quantized tensor."""
        self._product.store(weight.detach())
        return nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)


class _Product:
    """This is not an nn.Module, so that state dicts, FSDP and DeepSpeed do not see its `Linear`s."""

    def __init__(self, provider: TeMatmuls) -> None:
        self._provider = provider
        self.linears: dict[Recipe, Any] = {}  # With one for each recipe, the switch initializes nothing on the clock.
        self._stored: Tensor | None = None  # A frozen weight, in the active recipe's format.
        self.parked: dict[Recipe, Parked] = {}
        self.is_first: bool | None = None  # True quantizes a trained weight and keeps it, False reuses that.
        self.total: Tensor | None = None

    def store(self, weight: Tensor) -> None:
        """Quantize from the original for each recipe, since FP8 made from FP4 would keep FP4's error.

        The later form waits on the host: both together take more of the device than bf16 would.
        """
        first, *later = self._provider.recipes
        self.parked = {recipe: Parked(self._provider.quantize(weight, recipe), pinned=True) for recipe in later}
        self._stored = self._provider.quantize(weight, first)

    def park(self, recipe: Recipe) -> None:
        if self._stored is not None:
            self.parked[recipe] = Parked(self._stored, pinned=False)

    def load(self, recipe: Recipe) -> None:
        if recipe in self.parked:
            self._stored = self.parked[recipe].on_device()

    @torch.compiler.disable
    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (recipe := self._provider.active) not in self.linears:
            outputs, inputs = weight.shape
            self.linears[recipe] = self._provider.te.Linear(inputs, outputs, bias=bias is not None, device="meta")
        # On Hopper the backward pass caches a transpose on the tensor. A detached alias frees it after each step.
        parameters = {"weight": weight if self._stored is None else self._stored.detach()}
        if bias is not None:
            parameters["bias"] = bias
        linear, is_first = self.linears[recipe], self.is_first
        # The library would let the first product overwrite the total, though its backward pass need not come first.
        linear.fuse_wgrad_accumulation = self.total is not None and not is_first
        if self.total is not None:
            weight.main_grad = self.total  # type: ignore[attr-defined]
        self.is_first = None if is_first is None else False
        product = functional_call(linear, parameters, (awaited(rows), is_first), tie_weights=False)
        return with_awaited_gradient(product)


def _with_delayed_scaling(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """Yield the library's layers that keep a history of scales. They exist only after their first pass."""
    for name, module in modules.items():
        if isinstance(module, _TeMatmul) and DELAYED in module._product.linears:
            yield name, module._product.linears[DELAYED]
        elif (layer := attention_layer_of(module)) is not None:
            yield name, layer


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
