"""Choose the library that computes a transformer block's matmuls on an NVIDIA GPU."""

import torch

from mlperf_train.backends.cuda.transformer_engine import CURRENT, DELAYED, MXFP8, NVFP4, Recipe, TeMatmuls
from mlperf_train.errors import InputError
from mlperf_train.ops.fp8 import TorchMatmuls
from mlperf_train.ops.matmuls import Matmuls
from mlperf_train.settings import Settings


def choose_matmuls(settings: Settings, capability: tuple[int, int]) -> Matmuls:
    if recipe := choose_recipe(settings, capability):
        return TeMatmuls(recipe)
    if not settings.fp8:
        return Matmuls()
    if settings.compile is False:  # COMPILE=0 must work without a C compiler, which Triton needs.
        return TorchMatmuls(settings, torch.bfloat16)
    from mlperf_train.backends.cuda.triton_fp8 import cast_both_ways

    return TorchMatmuls(settings, torch.bfloat16, cast_both_ways)


def choose_recipe(settings: Settings, capability: tuple[int, int]) -> Recipe | None:
    """Return the Transformer Engine recipe, or None if none is needed. It loads no library, so `plan` can call it."""
    found = "and this GPU has {}.{}".format(*capability)
    if settings.fp4 and capability < (10, 0):
        raise InputError(f"FP4=1 needs compute capability 10.0 (Blackwell), {found}. Set FP4=0.")
    if settings.fp8 and capability < (8, 9):
        raise InputError(f"FP8=1 needs compute capability 8.9, {found}. Set FP8=0.")
    if not (asked := settings.needs_transformer_engine()):
        return None
    if settings.fp8_provider == "torch":
        raise InputError(f"{asked} needs Transformer Engine, and FP8_PROVIDER=torch has only FP8 with current scaling")
    if settings.cuda_graphs:
        raise InputError(f"CUDA_GRAPHS=1 does not combine with Transformer Engine, which {asked} needs")
    if settings.fp4:
        return NVFP4
    has_mxfp8 = (10, 0) <= capability < (12, 0)
    if settings.fp8_recipe == "auto":  # MXFP8 stores frozen weights twice, which takes as much memory as bf16.
        return MXFP8 if has_mxfp8 and not settings.freezes_weights else CURRENT
    if settings.fp8_recipe == "mxfp8" and not has_mxfp8:
        raise InputError(f"FP8_RECIPE=mxfp8 needs compute capability 10 or 11, {found}. Set FP8_RECIPE=current.")
    return {"delayed": DELAYED, "current": CURRENT, "mxfp8": MXFP8}[settings.fp8_recipe]
