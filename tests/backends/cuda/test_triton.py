"""Compare our Triton kernels with plain torch: on a GPU, and on a CPU through Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from mlperf_train.ops import fp8

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
BOUNDARIES = [0, 5, 5, 130, 131, 200]  # It has an empty sequence, a single token, and ends inside a tile.


def kept_scores(keys, rate):
    return keys[0][:, :, None] * keys[1][:, None, :] >= round(rate * 2**32) - 2**31


def attention_errors(device, dtype, size, rate):
    """Return the relative errors of the output and of the query, key and value gradients."""
    from mlperf_train.backends.cuda.triton_attention import attend, draw_keys

    torch.manual_seed(0)
    qkv = torch.randn(200, 3, 2, size, device=device, dtype=dtype, requires_grad=True)
    boundaries, keys = torch.tensor(BOUNDARIES, dtype=torch.int32, device=device), draw_keys(qkv) if rate else None
    found = attend(qkv, boundaries, keys, 128, rate)[0]
    query, key, value = qkv.float().permute(1, 2, 0, 3)
    owners = torch.bucketize(torch.arange(200, device=device), boundaries, right=True)
    weights = (query @ key.mT * size**-0.5).masked_fill(owners[:, None] != owners, -torch.inf).softmax(-1)
    expected = ((weights * kept_scores(keys, rate) / (1 - rate) if rate else weights) @ value).transpose(0, 1)
    upstream = torch.randn_like(found)
    results = [
        [y.float(), *torch.autograd.grad(y, qkv, upstream.to(y))[0].float().unbind(1)] for y in (found, expected)
    ]
    return [((ours - right).norm() / right.norm()).item() for ours, right in zip(*results, strict=True)]


def cast_mismatches(device):
    """Use powers of two, since the interpreter rounds differently from a GPU. The sizes end inside a tile."""
    from mlperf_train.backends.cuda import triton_fp8

    matrix, scale = 2.0 ** torch.randint(-2, 9, (80, 144), device=device), torch.tensor(4.0, device=device)
    calls = [
        (matrix, scale, fp8.E4M3, True),
        (-matrix, scale, fp8.E5M2, False),
        (matrix.to(fp8.E4M3), scale, fp8.E4M3, False),
    ]
    if device == "cuda":  # These cases test rounding and saturation.
        wide = 1000 * torch.randn(80, 144, device=device).bfloat16()
        calls += product((wide, wide.float()), [scale], (fp8.E4M3, fp8.E5M2), (True, False))
    pairs = (zip(triton_fp8.cast_both_ways(*call), fp8.cast_both_ways(*call), strict=True) for call in calls)
    return sum((ours.float() != right.float()).sum().item() for pair in pairs for ours, right in pair)


def row_mismatches(device):
    """Some programs take two turns, and the last row and column end inside a tile."""
    from mlperf_train.backends.cuda.triton_rows import take_rows

    table = torch.randint(256, (50, 1000), dtype=torch.uint8, device=device)
    indices = torch.randint(50, (1100,), dtype=torch.int32, device=device)
    return (take_rows(table, indices) != table[indices]).sum().item()


@pytest.mark.slow
def test_kernels_in_the_interpreter():
    """This uses a new process, since Triton reads TRITON_INTERPRET on import."""
    pytest.importorskip("triton", "3.8")  # Older interpreters do not run with current NumPy.
    output = subprocess.check_output([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, text=True)
    errors = list(map(float, output.split()))
    assert len(errors) == 10 and all(error < 1e-5 for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "rate"), [(64, 0.0), (64, 0.25), (128, 0.25)])
def test_attention_on_a_gpu(size, rate):
    errors = attention_errors("cuda", torch.bfloat16, size, rate)
    assert all(error < 0.01 for error in errors), errors


@pytest.mark.gpu
def test_casts_on_a_gpu():
    assert cast_mismatches("cuda") == 0


def test_dropped_scores_look_independent():
    from mlperf_train.backends.cuda.triton_attention import draw_keys

    torch.manual_seed(0)
    dropped = 1 - kept_scores(draw_keys(torch.empty(512, 3, 16, 1)), 0.1).double()
    assert dropped.mean().item() == pytest.approx(0.1, abs=0.001)
    for counts in (dropped.sum(1), dropped.sum(2)):
        assert counts.var().item() == pytest.approx(512 * 0.1 * 0.9, rel=0.06)
    # Any pattern across rows and columns would stand out from the spectrum of independent draws.
    assert torch.linalg.svdvals(dropped - 0.1).max() < 1.03 * 2 * 0.3 * 512**0.5


if __name__ == "__main__":
    print(
        *(error for rate in (0.0, 0.25) for error in attention_errors("cpu", torch.float32, 16, rate)),
        cast_mismatches("cpu"),
        row_mismatches("cpu"),
    )
