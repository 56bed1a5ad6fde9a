"""Every version of the tables' kernels against torch's dense Adagrad."""

import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlperf_train.backends.cpu.tables import NativeTableKernels
from mlperf_train.ops.adagrad import Bags, TableKernels

SIZES = [3, 1, 8]


def errors(kernels, device="cpu", dtype=torch.float32, width=24, samples=150, steps=2):
    """One row has most of the uses, so that it spans dozens of chunks. The gradients are near epsilon."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(5000, width, generator=generator)
    weights, squares, dense = start.to(device, copy=True), torch.zeros_like(start, device=device), start.clone()
    optimizer, bags = torch.optim.Adagrad([dense.requires_grad_()], 0.5, eps=1e-8), Bags.of_sizes(SIZES, device)
    for _ in range(steps):
        draws = torch.rand(samples, sum(SIZES), generator=generator)
        keys = (4999 * draws**16).int().where(draws < 0.99, 4999).clamp(min=7)
        keys[0, :3] = torch.tensor([0, 0, 1])
        gradients = (1e-8 * torch.randn(samples, len(SIZES), width, generator=generator)).to(dtype)
        sums = kernels.pool(weights, keys.to(device), bags, dtype)
        rate = torch.tensor(0.5, device=device)
        kernels.update(weights, squares, keys.to(device), bags, gradients.to(device), 0.25, rate, 1e-8)
        expected = torch.stack([F.embedding_bag(bag, dense, mode="sum") for bag in keys.split(SIZES, 1)], 1)
        optimizer.zero_grad()
        expected.backward(0.25 * gradients.float())
        optimizer.step()
    pairs = (
        (sums, expected),
        (weights.cpu() - start, dense - start),
        (1e16 * squares, 1e16 * optimizer.state[dense]["sum"]),
    )
    return [((ours.cpu().float() - right).abs().max() / right.abs().max()).item() for ours, right in pairs]


def assert_small(found, dtype=torch.float32):
    sums, *updates = found
    assert sums < (2**-7 if dtype == torch.bfloat16 else 1e-5) and all(error < 1e-5 for error in updates), found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernels", [TableKernels, NativeTableKernels])
def test_on_the_cpu(kernels, dtype):
    assert_small(errors(kernels(), dtype=dtype), dtype)


def test_on_several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        found = errors(NativeTableKernels(), samples=1500)
    finally:
        torch.set_num_threads(threads)
    assert max(found) < 1e-4


def moves_a_row_beyond_32_bits(kernels, folder):
    """The tables are sparse files, so only the touched pages exist."""
    rows, width, tensors = 2**25 + 9, 128, []
    for name in ("weights", "squares"):
        with (folder / name).open("w+b") as file:
            file.truncate(4 * rows * width)
            tensors.append(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32).view(rows, width))
        (folder / name).unlink()
    keys, bags = torch.tensor([[rows - 1]] * 40 + [[rows - 2]], dtype=torch.int32), Bags.of_sizes([1], "cpu")
    kernels.update(*tensors, keys, bags, torch.ones(41, 1, width), 1.0, torch.tensor(0.5), 1e-8)
    sums = kernels.pool(tensors[0], keys, bags, torch.float32)
    return bool((sums == -0.5).all() and (tensors[0][-2:] == -0.5).all() and not tensors[0][:16].any())


@pytest.mark.parametrize("kernels", [TableKernels, NativeTableKernels])
def test_a_table_of_more_than_four_billion_values(kernels, tmp_path):
    assert moves_a_row_beyond_32_bits(kernels(), tmp_path)


@pytest.mark.slow
def test_triton_in_the_interpreter(tmp_path):
    pytest.importorskip("triton", "3.8")
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 24, 128])
def test_dlrms_tables_on_a_gpu(dtype, width):
    from mlperf_train.backends.cuda.triton_tables import TritonTableKernels

    for kernels in (TritonTableKernels(), TableKernels()):
        assert_small(errors(kernels, "cuda", dtype, width), dtype)


def interpret(folder):
    """The interpreter's `tl.dot` would multiply the bits of bf16 numbers as integers, so it gets them as fp32."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from mlperf_train.backends.cuda.triton_tables import TritonTableKernels

    def widened(each):
        is_bf16 = each.dtype.scalar == tl.bfloat16
        return TensorHandle((each.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bf16 else each

    kernels, dot = TritonTableKernels(), InterpreterBuilder.create_dot
    InterpreterBuilder.create_dot = lambda self, left, right, *rest: dot(self, widened(left), widened(right), *rest)
    assert_small(errors(kernels, steps=1))
    for width in (8, 32, 128):  # A rank's columns on 72 devices, on eight and on one.
        assert_small(errors(kernels, dtype=torch.bfloat16, width=width, samples=16), torch.bfloat16)
    assert moves_a_row_beyond_32_bits(kernels, folder)


if __name__ == "__main__":
    interpret(Path(sys.argv[1]))
