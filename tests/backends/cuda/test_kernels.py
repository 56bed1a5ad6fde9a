"""Test the CUDA kernels that are plain torch, and so also run on a CPU."""

import pytest
import torch

from mlperf_train.backends.cuda.kernels import CudaFp32Kernels, CudaKernels
from mlperf_train.ops.kernels import Kernels
from tests.support.helpers import relative_error


@pytest.mark.parametrize("size", [(32, 32), (17, 22)])
def test_the_rearranged_stem_is_the_same_convolution(size):
    images, weight = torch.randn(2, 3, *size), torch.randn(5, 3, 7, 7, requires_grad=True)
    outputs = [kernels.stem_convolution(images, weight) for kernels in (CudaKernels(), Kernels())]
    assert relative_error(*outputs) < 1e-5
    assert relative_error(*(torch.autograd.grad(output.square().sum(), weight)[0] for output in outputs)) < 1e-5


def test_attention_in_fp32_shares_keys_among_the_right_heads():
    query, key, value = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    assert relative_error(CudaFp32Kernels().causal_attention(query, key, value), expected) < 1e-5
