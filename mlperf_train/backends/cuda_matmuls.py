"""Which provider multiplies a block's matrices on an NVIDIA GPU."""

import torch

from mlperf_train.errors import InputError
from mlperf_train.fp8 import TorchMatmuls
from mlperf_train.matmuls import Matmuls
from mlperf_train.settings import Settings


def choose_matmuls(settings: Settings, capability: tuple[int, int]) -> Matmuls:
    if not (settings.fp8 or settings.fp4):
        return Matmuls()
    if capability < (8, 9):
        raise InputError("FP8 needs compute capability 8.9, and this GPU has {}.{}. Set FP8=0.".format(*capability))
    return TorchMatmuls(settings, torch.bfloat16)
