"""The Gaudi back end, in eager mode with Intel's compiler or in lazy mode."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend, accelerator_dtype
from mlperf_train.backends.health import Health
from mlperf_train.backends.hpu.environment import GAUDI_PLUGIN, MODULE_VARIABLE, has_gaudi_software
from mlperf_train.backends.hpu.fp8 import IntelMatmuls
from mlperf_train.backends.hpu.health import read_health
from mlperf_train.backends.hpu.kernels import HpuKernels
from mlperf_train.backends.hpu.optimizers import for_gaudi, stateful
from mlperf_train.data.images.device_decoder import HOST_ADVICE, DeviceDecoder
from mlperf_train.data.images.views import View
from mlperf_train.errors import InputError, first_line
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

CARDS = Path("/sys/class/accel")
_MAX_COMPILED_SHAPES = 64  # Past torch's default limit of 8, a block would run uncompiled.


class HpuBackend(Backend):
    name = "hpu"
    collectives = "hccl"
    widest_float = torch.float32
    pins_memory = False  # The plugin stages each copy on its own thread.
    has_avg_reduce = False
    compiles_every_shape = True
    zero_options: ClassVar[dict[str, Any]] = {"overlap_comm": False, "contiguous_gradients": False}  # Intel's values.
    device = torch.device("hpu")  # A process holds one card, so the device has no index.

    def __init__(self, settings: Settings, placement: Placement) -> None:
        if refused := unsupported_settings(settings):
            raise InputError(" ".join(refused))
        self.compute_dtype = accelerator_dtype(settings)
        plugin = _load_plugin()
        self._hpu, self._core, self._lazy = plugin.hpu, plugin.core, settings.hpu_mode == "lazy"
        if (found := self._hpu.device_count()) < placement.local_size:
            raise InputError(
                f"DEVICE=hpu with DGXNGPU={placement.local_size} needs {placement.local_size} Gaudi card(s), "
                f"and the driver finds {found}"
            )
        try:
            self._hpu.init()
        except RuntimeError as error:
            raise InputError(f"rank {placement.rank} cannot claim a Gaudi card: {first_line(error)}") from error
        self.compiles = not (self._lazy or settings.fp8) and settings.compile is not False
        self.kernels = HpuKernels(IntelMatmuls(settings) if settings.fp8 else None)

    @staticmethod
    def present() -> bool:
        return has_gaudi_software() and _load_plugin().hpu.is_available()

    @staticmethod
    def count() -> int:
        return _load_plugin().hpu.device_count()

    def describe(self) -> str:
        return f"{self._hpu.get_device_name()} ({'lazy' if self._lazy else 'eager'})"

    def versions(self) -> dict[str, str]:
        found = {}
        for package in ("habana-torch-plugin", "intel-transformer-engine", "habana-media-loader", "habana-pyhlml"):
            with suppress(metadata.PackageNotFoundError):
                found[package] = metadata.version(package)
        return found

    def pci_address(self) -> str | None:
        for card in CARDS.glob("accel*/device"):
            with suppress(OSError):
                if (card / "module_id").read_text().strip() == os.environ.get(MODULE_VARIABLE):
                    return (card / "pci_addr").read_text().strip()
        return None

    def compile(self, region: nn.Module, one_shape: bool) -> None:
        torch._dynamo.config.recompile_limit = _MAX_COMPILED_SHAPES
        torch._dynamo.config.optimize_ddp = False
        region.compile(backend="hpu_backend", dynamic=False)

    def fuse_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        return for_gaudi(optimizer)

    def stateful_optimizers(self, fused: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
        return stateful(fused)

    def random_state(self) -> Tensor:
        return self._hpu.random.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        self._hpu.random.set_rng_state(state)

    def mark_step(self) -> None:
        if self._lazy:
            self._core.mark_step()

    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def open_decoder(self, view: View, batch_size: int) -> DeviceDecoder:
        try:
            from mlperf_train.backends.hpu.decoder import HpuDecoder

            return HpuDecoder(view, batch_size, self.device, self.mark_step)
        except (ImportError, OSError, RuntimeError) as error:
            raise InputError(
                f"DECODER=device needs Intel's media pipe (habana-media-loader): {first_line(error)}. {HOST_ADVICE}"
            ) from error

    def read_async(self, scalar: Tensor) -> Callable[[], float]:
        self.mark_step()  # Otherwise the rest of this step would join the next step's graph and recompile it.
        return scalar.item

    def synchronize(self) -> None:
        self.mark_step()
        self._hpu.synchronize()

    def timestamp(self) -> Any:
        event = self._hpu.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, earlier: Any, later: Any) -> float:
        later.synchronize()
        return earlier.elapsed_time(later) / 1000

    def peak_memory(self) -> int:
        return self._hpu.max_memory_allocated()

    @contextmanager
    def open_power_meter(self) -> Iterator[Callable[[], float]]:
        with self._hlml() as (hlml, card):
            yield lambda: hlml.hlmlDeviceGetPowerUsage(card) / 1000

    def health(self) -> Health:
        with self._hlml() as (hlml, card):
            return read_health(hlml, card)

    @contextmanager
    def _hlml(self) -> Iterator[tuple[Any, Any]]:
        try:
            import pyhlml
        except ImportError:
            raise InputError("HLML's binding is missing: pip install habana-pyhlml") from None
        try:
            with redirect_stdout(sys.stderr):  # It prints its errors, and standard output is reserved for results.
                pyhlml.hlmlInit()
            card = _own_card(pyhlml)
            pyhlml.hlmlDeviceGetPowerUsage(card)
        except pyhlml.HLMLError as error:
            raise InputError(f"HLML cannot read {self.describe()}: {type(error).__name__}") from error
        try:
            yield pyhlml, card
        finally:
            pyhlml.hlmlShutdown()


def unsupported_settings(settings: Settings) -> list[str]:
    """Return a message for each setting that Gaudi does not support."""
    lazy, fp8, recipe = settings.hpu_mode == "lazy", settings.fp8, settings.fp8_recipe
    splits = [f"{name.upper()}={getattr(settings, name)}" for name in ("tp", "pp", "cp") if getattr(settings, name) > 1]
    on_a_mesh = " and ".join(splits + ["SHARDING=fsdp"] * (settings.sharding == "fsdp"))
    instead = "Use ZeRO" if settings.splits_model else "Set SHARDING=none"
    checks = [
        (settings.cuda_graphs, "CUDA_GRAPHS=1 needs DEVICE=cuda. On Gaudi, HPU_MODE=lazy runs whole graphs."),
        (settings.sharding == "optimizer", f"SHARDING=optimizer is not available on Gaudi. {instead}."),
        (settings.gradient_reduction == "bf16", "GRADIENT_REDUCTION=bf16 is not available on Gaudi."),
        (settings.fp4, "FP4=1 is not available on Gaudi, which has FP8."),
        (settings.fp8_activations, "FP8_ACT=1 is not available on Gaudi. RECOMPUTE=1 saves more memory."),
        (fp8 and settings.fp8_head, "FP8_HEAD=1 is not available on Gaudi. Set FP8_HEAD=0."),
        (fp8 and settings.fp8_attention, "FP8_ATTENTION=1 is not available on Gaudi. Set FP8_ATTENTION=0."),
        (fp8 and settings.fp8_provider == "torch", "FP8_PROVIDER=torch is not available on Gaudi, only te."),
        (fp8 and recipe not in ("auto", "delayed"), f"FP8_RECIPE={recipe} is not available on Gaudi, only delayed."),
        (settings.compile and lazy, "COMPILE=1 needs HPU_MODE=eager, since lazy mode builds its own graphs."),
        (settings.compile and fp8 and not lazy, "COMPILE=1 does not combine with FP8=1 on Gaudi; HPU_MODE=lazy does."),
        (lazy and on_a_mesh, f"HPU_MODE=lazy does not combine with {on_a_mesh}. Set HPU_MODE=eager, or use ZeRO."),
    ]
    return [message for broken, message in checks if broken]


def _load_plugin() -> Any:
    if not has_gaudi_software():
        raise InputError(
            f"DEVICE=hpu needs Intel's Gaudi software, and {sys.executable} lacks {GAUDI_PLUGIN}. "
            "Install mlperf-train in one of Intel's PyTorch images."
        )
    try:
        return import_module(GAUDI_PLUGIN)
    except Exception as error:  # The causes are a mismatched torch, lazy mode on stock torch, or a missing library.
        raise InputError(f"Intel's Gaudi software does not load: {first_line(error)}") from error


def _own_card(hlml: Any) -> Any:
    """Find this rank's card by module ID, since HLML's indices follow another order."""
    cards = [hlml.hlmlDeviceGetHandleByIndex(index) for index in range(hlml.hlmlDeviceGetCount())]
    if len(cards) > 1:
        cards = [card for card in cards if str(hlml.hlmlDeviceGetModuleID(card)) == os.environ.get(MODULE_VARIABLE)]
    if not cards:
        raise InputError("cannot tell which Gaudi card this rank uses: export HABANA_VISIBLE_MODULES")
    return cards[0]
