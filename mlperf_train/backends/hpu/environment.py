"""Variables that a vendor's library reads once, as it loads. This file must not import torch."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

GAUDI_PLUGIN = "habana_frameworks.torch"
MODULE_VARIABLE = "HLS_MODULE_ID"  # The card that this process claims.
_AUTOCAST_LISTS = Path(__file__).parent / "autocast"


def has_gaudi_software() -> bool:
    """Intel's media loader installs the outer package too, so that alone proves nothing."""
    return bool(find_spec("habana_frameworks") and find_spec(GAUDI_PLUGIN))


def export_variables(exports: Mapping[str, str | None]) -> None:
    """A config's `exports`. Call it in each rank and not in their launcher, since each reads the config itself."""
    for name, value in exports.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def prepare_environment(settings: Settings, placement: Placement) -> None:
    """Call it in each rank, before torch is imported."""
    if not has_gaudi_software():
        return
    os.environ["PT_HPU_AUTOLOAD"] = "0"  # The back end loads the plugin, and can then explain a failure.
    if settings.device not in ("auto", "hpu"):
        return
    wanted = _gaudi_variables(settings, placement)
    late = [name for name, value in wanted.items() if os.environ.get(name) != value]
    if late and GAUDI_PLUGIN in sys.modules:
        raise InputError(f"{GAUDI_PLUGIN} was imported before {late[0]} could be set: start a new process")
    os.environ.update(wanted)


def _gaudi_variables(settings: Settings, placement: Placement) -> dict[str, str]:
    return {
        "PT_HPU_LAZY_MODE": str(int(settings.hpu_mode == "lazy")),
        **placement.as_variables(),  # They choose the card. The plugin does not read Slurm's.
        **_own_module(placement),
        # Intel's lists run every product in bf16, RoPE's angles and the loss included. Ours follow CUDA's.
        "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": str(_AUTOCAST_LISTS / "bf16.txt"),
        "PT_HPU_AUTOCAST_FP32_OPS_LIST": str(_AUTOCAST_LISTS / "fp32.txt"),
        # It changes each parameter's class, to keep weights tied across `Module.to`. We build them on the device.
        "PT_HPU_WEIGHT_SHARING": "0",
        "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES": "0",
    }


def _own_module(placement: Placement) -> dict[str, str]:
    """The plugin keeps an inherited module, which all ranks would share, and for a lone rank it ignores the list."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    if listed is None:
        return {MODULE_VARIABLE: str(placement.local_rank)} if placement.local_size > 1 else {}
    modules = [module.strip() for module in listed.split(",")]
    if not all(module.isdecimal() for module in modules) or len(set(modules)) < placement.local_size:
        raise InputError(
            f"HABANA_VISIBLE_MODULES={listed} must list a module for each of {placement.local_size} rank(s), as in 0,1"
        )
    return {MODULE_VARIABLE: modules[placement.local_rank]}
