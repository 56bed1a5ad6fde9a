"""The fused optimizers, with the arithmetic that Intel's tests expect of each kernel, including its pitfalls."""

from stand_in import require
from stand_in.watch import used

import torch
from torch.optim import Optimizer


def _with_gradients(optimizer):
    used.add(type(optimizer).__name__)
    for group in optimizer.param_groups:
        require(isinstance(group["lr"], float), "the rate must be a float")
        group["step"] = group.get("step", 0) + 1  # This is outside the state, so clearing the state does not reset it.
        for index, weight in enumerate(group["params"]):
            if weight.grad is not None:
                yield group, index, weight


def _move_moments(state, weight, gradient, betas):
    if not state:
        state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    return state["exp_avg"].lerp_(gradient, 1 - betas[0]), state["exp_avg_sq"].lerp_(gradient.square(), 1 - betas[1])


def _corrections(group):
    return [torch.tensor(1 - beta ** group["step"] if group["bias_correction"] else 1.0) for beta in group["betas"]]


class FusedResourceApplyMomentum(Optimizer):
    def __init__(self, params, lr, momentum=0, weight_decay=0, nesterov=False):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group, _, weight in _with_gradients(self):
            state = self.state[weight]
            if "momentum_buffer" in state:
                state["momentum_buffer"].mul_(group["momentum"]).sub_(weight.grad)
            else:
                state["momentum_buffer"] = weight.grad.clone()
            weight.add_(state["momentum_buffer"])


class FusedLars(Optimizer):
    def __init__(self, optimizer, skip_mask, eeta=0.001, eps=1e-8):
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.optim, self.skip_mask, self.eeta, self.eps = optimizer, skip_mask, eeta, eps

    @torch.no_grad()
    def step(self):
        for group, index, weight in _with_gradients(self):
            if self.skip_mask[index]:
                norm, grad_norm, decay = weight.norm(), weight.grad.norm(), group["weight_decay"]
                trust = (self.eeta * norm / (grad_norm + decay * norm + self.eps)).where(
                    (norm > 0) & (grad_norm > 0), 1.0
                )
                weight.grad.add_(weight, alpha=decay).mul_(trust)
            weight.grad.mul_(torch.tensor(group["lr"]))
        self.optim.step()


class FusedLamb(Optimizer):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0.01,
        amsgrad=False,
        adam_w_mode=True,
        grad_averaging=True,
        set_grad_none=True,
        max_grad_norm=1.0,
        use_lamb=False,
        fused=False,
        dtype=None,
    ):
        require(adam_w_mode and grad_averaging and not amsgrad, "this is not the reference's LAMB")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.max_grad_norm, self.use_lamb = max_grad_norm, use_lamb

    @torch.no_grad()
    def step(self, closure=None):
        trained, divisor = list(_with_gradients(self)), 1.0
        if self.max_grad_norm is not None:
            divisor = (torch.stack([each.grad.norm() for *_, each in trained]).norm() / self.max_grad_norm).clamp(min=1)
        for group, _, weight in trained:
            mean, square = _move_moments(self.state[weight], weight, weight.grad / divisor, group["betas"])
            first, second = _corrections(group)
            update = mean / first / ((square / second).sqrt() + group["eps"]) + group["weight_decay"] * weight
            if group["weight_decay"] or self.use_lamb:
                update *= (weight.norm() / update.norm()).where((weight.norm() > 0) & (update.norm() > 0), 1.0)
            weight.sub_(update * torch.tensor(group["lr"]))
