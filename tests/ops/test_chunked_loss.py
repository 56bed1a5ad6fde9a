import pytest
import torch

from mlperf_train.ops.chunked_loss import TokenLosses
from tests.support.helpers import relative_error


@pytest.mark.slow
def test_inductor_compiles_the_token_losses():
    logits, targets = torch.randn(6, 50).bfloat16().requires_grad_(), torch.randint(50, (6,))
    expected = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    with torch.no_grad():
        losses, gradient = torch.compile(TokenLosses(), fullgraph=True)(logits, targets, True)
    assert relative_error(losses, expected) < 1e-6
    assert relative_error(gradient, torch.autograd.grad(expected.sum(), logits)[0]) < 0.01
