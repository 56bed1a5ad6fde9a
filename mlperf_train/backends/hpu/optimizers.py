"""Optimizers for Gaudi, where a Python number that changes in every step can trigger a compilation in every step.

Intel's fused LARS and LAMB match the references when they are configured as here. Its AdamW does not.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from mlperf_train.ops.optim import Lamb, Lars

_Group = dict[str, Any]


def for_gaudi(optimizer: Optimizer) -> Optimizer:
    if isinstance(optimizer, Lars):
        return _Fused(optimizer, _fused_lars)
    if isinstance(optimizer, Lamb):
        return _Fused(optimizer, _fused_lamb)
    if isinstance(optimizer, torch.optim.AdamW):
        return _AdamW(optimizer.param_groups, {})
    return optimizer


def stateful(optimizer: Optimizer) -> list[Optimizer]:
    """Intel's LARS keeps its momentum in the optimizer that it wraps."""
    if not isinstance(optimizer, _Fused):
        return [optimizer]
    return [getattr(each, "optim", each) for each in optimizer.started()]


class _Fused(Optimizer):
    """Wraps one of Intel's optimizers per group. They count steps outside their state, so a reset rebuilds them."""

    def __init__(self, reference: Optimizer, build: Callable[[_Group], Optimizer]) -> None:
        super().__init__(reference.param_groups, {})
        self._build = build
        self._fused: list[Optimizer] = []

    def started(self) -> list[Optimizer]:
        started = self.state[self.param_groups[0]["params"][0]].setdefault("started", torch.zeros((), device="cpu"))
        if not started:
            self._fused = [self._build(group) for group in self.param_groups]
            started.fill_(1)
        return self._fused

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group, fused in zip(self.param_groups, self.started(), strict=True):
            fused.param_groups[0]["lr"] = float(group["lr"])
            fused.step()


def _fused_lars(group: _Group) -> Optimizer:
    from habana_frameworks.torch.hpex.optimizers import FusedLars, FusedResourceApplyMomentum

    weights = group["params"]
    momentum = FusedResourceApplyMomentum(
        weights, lr=0.0, momentum=group["momentum"], weight_decay=group["weight_decay"]
    )
    for weight in weights:  # Without a buffer, the first step has the wrong sign.
        momentum.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    # In spite of its name, the mask is true where LARS applies.
    return FusedLars(momentum, skip_mask=[group["adaptive"]] * len(weights), eeta=group["eta"], eps=0.0)


def _fused_lamb(group: _Group) -> Optimizer:
    from habana_frameworks.torch.hpex.optimizers import FusedLamb

    return FusedLamb(
        group["params"],
        betas=group["betas"],
        eps=group["epsilon"],
        weight_decay=group["weight_decay"] if group["adaptive"] else 0.0,
        use_lamb=group["adaptive"],  # Otherwise matrices would lose their trust ratio when the decay is 0.
        max_grad_norm=None,  # The stepper has already clipped, over both groups.
    )


class _AdamW(Optimizer):
    """Computes torch's AdamW, with every number that changes between steps held in a tensor.

    Intel's adds epsilon before the bias correction, which makes it 32 times as large in step 1 if beta2 is 0.999.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if trained := [weight for weight in group["params"] if weight.grad is not None]:  # ZeRO empties groups.
                self._update(trained, group)

    def set_updates(self, count: int) -> None:
        for group in self.param_groups:
            if state := self.state.get(group["params"][0]):
                state["updates"] = _local(state["mean"]).new_full((), count)

    def _update(self, trained: list[Any], group: _Group) -> None:
        weights, gradients = [_local(each) for each in trained], [_local(each.grad) for each in trained]
        states, (beta1, beta2) = [self.state[each] for each in trained], group["betas"]
        for state, weight in zip(states, weights, strict=True):
            if not state:
                state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        means, squares = ([_local(state[name]) for state in states] for name in ("mean", "square"))
        if "updates" not in states[0]:
            states[0]["updates"] = weights[0].new_zeros(())
        updates = states[0]["updates"].add_(1)
        corrections = [-torch.expm1(updates * math.log(beta)) for beta in (beta1, beta2)]
        rate = torch.tensor(float(group["lr"])).to(updates.device, non_blocking=True)

        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        steps = torch._foreach_sqrt(squares)
        torch._foreach_mul_(steps, corrections[1].rsqrt())
        torch._foreach_add_(steps, group["eps"])
        torch._foreach_reciprocal_(steps)
        torch._foreach_mul_(steps, means)
        torch._foreach_mul_(steps, rate / corrections[0])
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(weights, steps)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
