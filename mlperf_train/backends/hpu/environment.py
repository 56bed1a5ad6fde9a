"""Set the environment variables that Intel's plugin reads once, on import. This file must not import torch."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

GAUDI_PLUGIN = "habana_frameworks.torch"
MODULE_VARIABLE = "HLS_MODULE_ID"  # It selects the card that this process claims.
_AUTOCAST_LISTS = Path(__file__).parent / "autocast"


def has_gaudi_software() -> bool:
    """Look for the plugin itself, since Intel's media loader also installs the parent package."""
    return bool(find_spec("habana_frameworks") and find_spec(GAUDI_PLUGIN))


def defer_gaudi_plugin() -> None:
    """Keep `import torch` from loading the plugin. The back end does that, so that it can explain a failure."""
    if has_gaudi_software():
        os.environ["PT_HPU_AUTOLOAD"] = "0"


def prepare_environment(settings: Settings, placement: Placement) -> None:
    """Set the plugin's variables, if it is installed. Each rank must call this before it imports torch."""
    if not has_gaudi_software():
        return
    defer_gaudi_plugin()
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
        **placement.as_variables(),  # The plugin picks its card from these, and does not read Slurm's.
        **_own_module(placement),
        # Intel's default lists run every multiplication in bf16, even RoPE's angles and the loss. Ours follow CUDA's.
        "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": str(_AUTOCAST_LISTS / "bf16.txt"),
        "PT_HPU_AUTOCAST_FP32_OPS_LIST": str(_AUTOCAST_LISTS / "fp32.txt"),
        # Weight sharing changes each parameter's class to keep ties across `Module.to`. We build on the device instead.
        "PT_HPU_WEIGHT_SHARING": "0",
        "PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES": "0",
    }


def _own_module(placement: Placement) -> dict[str, str]:
    """Choose this rank's module. The plugin would keep an inherited one, and ignores the list for a single rank."""
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    if listed is None:
        return {MODULE_VARIABLE: str(placement.local_rank)} if placement.local_size > 1 else {}
    modules = [module.strip() for module in listed.split(",")]
    if not all(module.isdecimal() for module in modules) or len(set(modules)) < placement.local_size:
        raise InputError(
            f"HABANA_VISIBLE_MODULES={listed} must list a module for each of {placement.local_size} rank(s), as in 0,1"
        )
    return {MODULE_VARIABLE: modules[placement.local_rank]}
