import copy

import numpy as np
import pytest
import timm.optim
import torch

from mlperf_train.ops.optim import Lamb, Lars
from tests.support.helpers import relative_error

RATES = (0.5, 0.1, 0.9, 0.3)  # A changing rate shows whether it is applied before or after momentum.


@pytest.fixture
def parameters():
    torch.manual_seed(0)
    tensors = [torch.randn(4, 3, 2, 2), 30 * torch.randn(5, 6), torch.zeros(3, 3), torch.randn(7)]
    return [torch.nn.Parameter(tensor.double()) for tensor in tensors]


def take_step(optimizer, parameters, gradients, rate):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()


def test_lars_follows_the_references_formula(parameters):
    optimizer = Lars(parameters, momentum=0.9, weight_decay=0.1, eta=0.001)
    weights = [parameter.detach().numpy().copy() for parameter in parameters]
    velocities = [np.zeros_like(weight) for weight in weights]
    for step, rate in enumerate(RATES):
        gradients = [torch.randn_like(parameter) * (step != 2) for parameter in parameters]
        take_step(optimizer, parameters, gradients, rate)
        for w, v, g in zip(weights, velocities, (gradient.numpy() for gradient in gradients), strict=True):
            w_norm, g_norm = np.linalg.norm(w), np.linalg.norm(g)
            trust = 0.001 * w_norm / (g_norm + 0.1 * w_norm) if w_norm and g_norm else 1
            v[...] = 0.9 * v + rate * (g if w.ndim == 1 else trust * (g + 0.1 * w))
            w -= v
        for parameter, weight in zip(parameters, weights, strict=True):
            np.testing.assert_allclose(parameter.detach(), weight, rtol=1e-12)


def test_lamb_matches_timm(parameters):
    theirs = copy.deepcopy(parameters)
    groups = [{"params": theirs[:3], "weight_decay": 0.1}, {"params": theirs[3:], "weight_decay": 0}]
    stock = timm.optim.Lamb(groups, betas=(0.6, 0.85), eps=1e-6, max_grad_norm=None)
    optimizer = Lamb(parameters, betas=(0.6, 0.85), epsilon=1e-6, weight_decay=0.1)
    for rate in RATES:
        gradients = [torch.randn_like(parameter) * 1e-5 for parameter in parameters]  # Epsilon matters here.
        take_step(optimizer, parameters, gradients, rate)
        take_step(stock, theirs, gradients, rate)
        assert max(map(relative_error, parameters, theirs)) < 1e-10
