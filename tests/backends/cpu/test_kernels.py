"""Compare the CPU's own kernels and optimizers with torch's and with the portable ones."""

import copy

import pytest
import torch

from mlperf_train.backends.cpu import native
from mlperf_train.backends.cpu.kernels import CpuBf16Kernels, CpuKernels
from mlperf_train.ops.optim import Lamb, Lars
from tests.support.helpers import relative_error


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 5, 1, 7), (4, 64, 9, 9), (2, 200, 3, 3)])
@pytest.mark.parametrize(("has_shortcut", "relu"), [(False, False), (False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.004), (torch.float32, 2e-5)])
def test_our_batch_norm_matches_torchs(shape, has_shortcut, relu, dtype, tolerance):
    torch.manual_seed(0)
    ours = torch.nn.BatchNorm2d(shape[1])
    torch.nn.init.normal_(ours.weight), torch.nn.init.normal_(ours.bias)
    theirs = copy.deepcopy(ours).double()
    x, shortcut, upstream = (torch.randn(shape).add(mean).bfloat16() for mean in (3, 0, 0))

    def passes(norm, kind, forward):
        inputs = [x.to(kind).clone().requires_grad_(), shortcut.to(kind).clone().requires_grad_()]
        output = forward(inputs[0], inputs[1] if has_shortcut else None)
        grad = upstream.to(kind).clone()
        gradients = torch.autograd.grad(output, [*inputs[: 1 + has_shortcut], norm.weight, norm.bias], grad)
        assert torch.equal(grad, upstream.to(kind))  # Another branch may still need it.
        return output, *gradients

    def stock(x, shortcut):
        output = theirs(x) if shortcut is None else theirs(x) + shortcut
        return output.relu() if relu else output

    found = passes(ours, dtype, lambda x, shortcut: native.batch_norm(x, ours, shortcut, relu))
    assert max(map(relative_error, found, passes(theirs, torch.float64, stock))) < tolerance
    assert max(map(relative_error, ours.buffers(), theirs.buffers())) < 1e-5


@pytest.mark.parametrize(
    ("make", "update"),
    [
        (lambda parameters: Lars(parameters, 0.9, 0.1, 0.01), native.lars_matrix),
        (lambda parameters: Lamb(parameters, (0.6, 0.85), 1e-6, 0.1), native.lamb_matrix),
    ],
    ids=["LARS", "LAMB"],
)
def test_our_loops_match_the_portable_optimizers(make, update):
    torch.manual_seed(0)
    filters = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    ours = list(map(torch.nn.Parameter, [filters, 30 * torch.randn(300, 1001), torch.zeros(3, 3), torch.randn(7)]))
    theirs, start = [torch.nn.Parameter(each.detach().double()) for each in ours], copy.deepcopy(ours)
    optimizers, calls = [make(ours), make(theirs)], []
    optimizers[0].update_matrix = lambda *arguments: calls.append(update(*arguments))
    for rate, size in (0.5, 1), (0.1, 1e-6), (0.9, 0), (0.3, 1):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one) * size
            other.grad = one.grad.double()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
    changes = ([after - before for after, before in zip(each, start, strict=True)] for each in (ours, theirs))
    assert len(calls) == 12 and max(map(relative_error, *changes)) < 1e-4


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 2)])
def test_a_convolution_is_the_same_as_a_matmul(size, stride):
    layer = torch.nn.Conv2d(6, 4, size, stride, size // 2, bias=False)
    x = torch.randn(2, 6, 7, 8, requires_grad=True)
    outputs = CpuBf16Kernels().convolution(x, layer), layer(x)
    gradients = (torch.autograd.grad(output.square().sum(), [x, layer.weight]) for output in outputs)
    assert relative_error(*outputs) < 1e-5 and max(map(relative_error, *gradients)) < 1e-5


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_in_each_of_the_four_parts_of_a_draw(rate):
    torch.manual_seed(0)
    values = torch.ones(100_001, 4, requires_grad=True)
    dropped = CpuKernels().dropout(values, rate)
    dropped.sum().backward()
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert dropped.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.corrcoef(dropped.detach().T).triu(1).abs().max() < 0.015
    assert torch.equal(values.grad, dropped)


def test_packed_weights_give_the_same_product_and_are_freed_with_their_model():
    kernels, rows, weight = CpuKernels(), torch.randn(7, 33, requires_grad=True), torch.randn(50, 33)
    outputs = [kernels.linear(rows, weight), kernels.linear(rows[:3], weight), rows @ weight.T]
    assert relative_error(outputs[0], outputs[2]) < 1e-6 and relative_error(outputs[1], outputs[2][:3]) < 1e-6
    assert relative_error(*(torch.autograd.grad(outputs[index].square().sum(), rows)[0] for index in (0, 2))) < 1e-6
    del weight, outputs
    assert not len(kernels._packing.packed)
