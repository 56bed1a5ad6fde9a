"""Every Triton kernel compiles for Hopper and Blackwell, within their memory limits. Compiling needs no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mlperf_train.data.images.views import CenterCrop, RandomCrop
from mlperf_train.engine.explain import explained
from mlperf_train.errors import InputError
from mlperf_train.ops import fp8
from tests.support.helpers import settings_of

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

GPUS = (90, 100, 103)
SHARED_BYTES = 227 * 1024  # All three GPUs allow a block this much shared memory.
TENSOR_MEMORY_COLUMNS = 512


@pytest.fixture(params=GPUS, ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path):
    """Make each launch compile for that GPU and run nothing, with the real types, alignments, warps and stages."""
    target, kernels = triton.backends.compiler.GPUTarget("cuda", request.param, 32), []
    gpu = SimpleNamespace(
        get_current_device=lambda: request.param, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)

    def names():
        for kernel in kernels:
            assert kernel.asm["cubin"].startswith(b"\x7fELF") and f".target sm_{request.param}" in kernel.asm["ptx"]
            assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
            assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
        return [kernel.name for kernel in kernels]

    return names


@pytest.mark.parametrize(
    ("compiled", "widest"), [*((each, False) for each in GPUS), (100, True)], indirect=["compiled"]
)
def test_attention(compiled, widest):
    """Compile BERT's head size for each GPU, and the largest head size for the GPU where it takes the most memory."""
    from mlperf_train.backends.cuda.triton_attention import HEAD_SIZES, packed_attention

    qkv = torch.zeros(512, 3, 16, max(HEAD_SIZES) if widest else 64, dtype=torch.bfloat16, requires_grad=True)
    output = packed_attention(qkv, torch.tensor([0, 512], dtype=torch.int32), 512, 0.1)
    output.backward(torch.zeros_like(output))
    assert compiled() == ["_forward", "_query_gradient", "_key_value_gradient"]


def test_the_cast(compiled):
    from mlperf_train.backends.cuda.triton_fp8 import cast_both_ways

    matrix, scale = torch.zeros(1024, 1024), torch.tensor(1.0)
    cast_both_ways(matrix, scale, fp8.E4M3, True)  # A master weight.
    cast_both_ways(matrix.bfloat16(), scale, fp8.E5M2, True)  # A gradient.
    cast_both_ways(matrix.to(fp8.E4M3), scale, fp8.E4M3, False)  # A frozen weight, which is only transposed.
    cast_both_ways(matrix.to(fp8.E5M2), scale, fp8.E5M2, False)  # The logits' gradient, likewise.
    assert compiled() == ["_cast"] * 4


def test_the_embedding_tables(compiled):
    from mlperf_train.backends.cuda.triton_tables import TritonTableKernels
    from mlperf_train.ops.adagrad import Bags

    kernels, bags, keys = TritonTableKernels(), Bags.of_sizes([3, 4], "cpu"), torch.zeros(64, 7, dtype=torch.int32)
    for weights, dtype in (torch.zeros(9, 32), torch.bfloat16), (torch.zeros(9, 8), torch.float32):
        sums = kernels.pool(weights, keys, bags, dtype)
        kernels.update(weights, weights, keys, bags, sums, 0.125, torch.tensor(0.1), 1e-8)
    assert compiled() == ["_pool", "_update_chunks", "_update_long_rows"] * 2


def test_the_gather_from_host_memory_reads_16_bytes_at_once_and_is_compiled_once(compiled):
    from mlperf_train.backends.cuda.triton_rows import _take_rows, take_rows

    _take_rows.device_caches.clear()
    for count in (1, 256, 1001):
        take_rows(torch.zeros(9, 1024, dtype=torch.uint8), torch.zeros(count, dtype=torch.int32))
    assert compiled() == ["_take_rows"] * 3
    [[kernel]] = (cache[0].values() for cache in _take_rows.device_caches.values())
    assert "ld.global.v4.b32" in kernel.asm["ptx"] and "ld.global.b8" not in kernel.asm["ptx"]


def test_the_resize(compiled):
    from mlperf_train.backends.cuda.triton_resize import resize_into

    for view in (RandomCrop(224, "bilinear", 0.05, True), CenterCrop(294, "bicubic", 294)):
        pixels = torch.zeros(1, view.size, view.size, 3, dtype=torch.uint8)
        resize_into(pixels, np.arange(1), [torch.zeros(3, 8, 8, dtype=torch.uint8)], np.zeros((1, 5)), view)
    assert compiled() == ["_resize"] * 2


def test_a_launcher_that_cannot_be_built_names_what_triton_needs(monkeypatch, tmp_path):
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    benchmark = SimpleNamespace(settings=settings_of("resnet", {}))
    with pytest.raises(InputError, match=r"Python\.h"), explained(benchmark, None, None):
        compile_module_from_src("#include <absent/Python.h>\n", "launcher")
