import pytest
import torch

from mlperf_train.backends.cpu import CpuKernels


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
