import pytest
import torch

from mlperf_train.backends.cpu.kernels import CpuKernels
from mlperf_train.backends.cuda.kernels import CudaKernels
from mlperf_train.ops.chunked_loss import TokenLosses
from mlperf_train.ops.kernels import Kernels
from tests.support.helpers import relative_error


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


@pytest.mark.parametrize("size", [(32, 32), (17, 22)])
def test_the_rearranged_stem_is_the_same_convolution(size):
    images, weight = torch.randn(2, 3, *size), torch.randn(5, 3, 7, 7, requires_grad=True)
    outputs = [kernels.stem_convolution(images, weight) for kernels in (CudaKernels(), Kernels())]
    assert relative_error(*outputs) < 1e-5
    assert relative_error(*(torch.autograd.grad(output.square().sum(), weight)[0] for output in outputs)) < 1e-5


def test_packed_weights_give_the_same_product_and_go_with_their_model():
    kernels, rows, weight = CpuKernels(), torch.randn(7, 33, requires_grad=True), torch.randn(50, 33)
    outputs = [kernels.linear(rows, weight), kernels.linear(rows[:3], weight), rows @ weight.T]
    assert relative_error(outputs[0], outputs[2]) < 1e-6 and relative_error(outputs[1], outputs[2][:3]) < 1e-6
    assert relative_error(*(torch.autograd.grad(outputs[index].square().sum(), rows)[0] for index in (0, 2))) < 1e-6
    del weight, outputs
    assert not len(kernels._packing.packed)


def test_inductor_compiles_the_token_losses():
    logits, targets = torch.randn(6, 50).bfloat16().requires_grad_(), torch.randint(50, (6,))
    expected = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    with torch.no_grad():
        losses, errors = torch.compile(TokenLosses(), fullgraph=True)(logits, targets, True)
    assert relative_error(losses, expected) < 1e-6
    assert relative_error(errors, torch.autograd.grad(expected.sum(), logits)[0]) < 0.01
