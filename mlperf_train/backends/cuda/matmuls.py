"""Choose the library that computes a transformer block's matmuls on an NVIDIA GPU."""

import torch

from mlperf_train.backends.cuda.transformer_engine import CURRENT, DELAYED, MXFP8, NVFP4, Recipe, Switch, TeMatmuls
from mlperf_train.errors import InputError
from mlperf_train.ops.fp8 import BothWays, TorchMatmuls, cast_both_ways
from mlperf_train.ops.matmuls import Matmuls
from mlperf_train.settings import Settings


def choose_matmuls(settings: Settings, capability: tuple[int, int]) -> Matmuls:
    if recipe := choose_recipe(settings, capability):
        return TeMatmuls(recipe, choose_switch(settings, capability), settings.fp8_attention)
    return TorchMatmuls(settings, torch.bfloat16, choose_cast(settings)) if settings.fp8 else Matmuls()


def choose_cast(settings: Settings) -> BothWays:
    if settings.compile is False:  # COMPILE=0 must work without a C compiler, which Triton needs.
        return cast_both_ways
    from mlperf_train.backends.cuda import triton_fp8

    return triton_fp8.cast_both_ways


def choose_recipe(settings: Settings, capability: tuple[int, int]) -> Recipe | None:
    """Return the Transformer Engine recipe, or None if none is needed. It loads no library, so `plan` can call it."""
    found = _found(capability)
    if settings.fp4 and capability < (10, 0):
        raise InputError(f"FP4=1 needs compute capability 10.0 (Blackwell), {found}. Set FP4=0.")
    if settings.fp8 and capability < (8, 9):
        raise InputError(f"FP8=1 needs compute capability 8.9, {found}. Set FP8=0.")
    if settings.fp8_attention and (settings.fp8 or settings.fp4) and not (9, 0) <= capability < (12, 0):
        raise InputError(f"FP8_ATTENTION=1 needs compute capability 9 to 11, {found}. Set FP8_ATTENTION=0.")
    if not (asked := settings.needs_transformer_engine()):
        return None
    if settings.fp8_provider == "torch":
        raise InputError(f"{asked} needs Transformer Engine, and FP8_PROVIDER=torch has only FP8 with current scaling")
    if settings.cuda_graphs:
        raise InputError(f"CUDA_GRAPHS=1 does not combine with Transformer Engine, which {asked} needs")
    return NVFP4 if settings.fp4 else _fp8_recipe(settings, capability)


def choose_switch(settings: Settings, capability: tuple[int, int]) -> Switch | None:
    """Return the change from FP4 to FP8 that FP4_STEPS asks for. FP8_RECIPE chooses the recipe after it."""
    if not (settings.fp4 and settings.fp4_steps):
        return None
    return Switch(settings.fp4_steps, _fp8_recipe(settings, capability))


def _fp8_recipe(settings: Settings, capability: tuple[int, int]) -> Recipe:
    has_mxfp8 = (10, 0) <= capability < (12, 0)
    if settings.fp8_recipe == "auto":  # MXFP8 stores frozen weights twice, which takes as much memory as bf16.
        return MXFP8 if has_mxfp8 and not settings.freezes_weights else CURRENT
    if settings.fp8_recipe == "mxfp8" and not has_mxfp8:
        found = _found(capability)
        raise InputError(f"FP8_RECIPE=mxfp8 needs compute capability 10 or 11, {found}. Set FP8_RECIPE=current.")
    return {"delayed": DELAYED, "current": CURRENT, "mxfp8": MXFP8}[settings.fp8_recipe]


def _found(capability: tuple[int, int]) -> str:
    return "and this GPU has {}.{}".format(*capability)
