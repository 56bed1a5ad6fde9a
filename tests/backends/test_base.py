import pytest
import torch

from mlperf_train.backends.base import accelerator_dtype
from mlperf_train.errors import InputError
from tests.support.helpers import settings_of


def test_an_accelerator_takes_bf16_unless_fp32_is_asked_for():
    assert accelerator_dtype(settings_of("bert", {})) == torch.bfloat16
    assert accelerator_dtype(settings_of("bert", {"PRECISION": "fp32"})) == torch.float32
    with pytest.raises(InputError, match="PRECISION=fp32 needs FP8=0"):
        accelerator_dtype(settings_of("bert/DGXH100", {"PRECISION": "fp32"}))
