"""AdamW and LAMB for a rank's shards of the weights, with as few passes over memory as each allows.

Gradients arrive in the precision in which they were summed, and are clipped inside the update. The passes are modules
so that each compiles into one kernel. The rules of `ops/optim.py` for CUDA graphs apply.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.ops.optim import bias_corrections, trust_ratio


class _ShardOptimizer(torch.optim.Optimizer):
    passes: list[nn.Module]

    def _moments(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if not (state := self.state[weight]):
            state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        return state["mean"], state["square"]

    def set_updates(self, count: int) -> None:
        for group in self.param_groups:
            self._count_update(group).fill_(count)

    def _count_update(self, group: dict[str, Any]) -> Tensor:
        first = group["params"][0]
        self._moments(first)
        return self.state[first].setdefault("updates", first.new_zeros(())).add_(1)


def _update_moments(gradient: Tensor, factor: Tensor, mean: Tensor, square: Tensor, betas: tuple[float, float]) -> None:
    clipped = gradient.float() * factor
    mean.lerp_(clipped, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(clipped, clipped, value=1 - betas[1])


def _direction(mean: Tensor, square: Tensor, scale: Tensor, epsilon: Tensor) -> Tensor:
    return (mean / square.sqrt().add_(epsilon)).mul_(scale)


class ShardAdamW(_ShardOptimizer):
    def __init__(self, reference: torch.optim.Optimizer) -> None:
        assert isinstance(reference, torch.optim.AdamW)
        super().__init__(reference.param_groups, {})
        self.passes = [_AdamWPass()]

    @torch.no_grad()
    def update(self, gradients: Mapping[Tensor, Tensor], factor: Tensor) -> dict[Tensor, Tensor]:
        """Step with `factor` times the gradients. Return each weight's largest absolute value, for its FP8 scale."""
        largest = {}
        for group in self.param_groups:
            updates = self._count_update(group)
            scale, epsilon = bias_corrections(updates, group["betas"], group["eps"])
            rate = updates.new_ones(()) * group["lr"]
            scalars = group["betas"], rate * scale, epsilon, 1 - rate * group["weight_decay"]
            for weight in group["params"]:
                tensors = weight.detach(), gradients[weight], factor, *self._moments(weight)
                largest[weight] = self.passes[0](*tensors, *scalars)
        return largest


class _AdamWPass(nn.Module):
    def forward(
        self,
        weight: Tensor,
        gradient: Tensor,
        factor: Tensor,
        mean: Tensor,
        square: Tensor,
        betas: tuple[float, float],
        scale: Tensor,
        epsilon: Tensor,
        shrink: Tensor,
    ) -> Tensor:
        _update_moments(gradient, factor, mean, square, betas)
        weight.mul_(shrink).sub_(_direction(mean, square, scale, epsilon))
        return weight.abs().amax(-1).amax()  # The compiler fuses a reduction by rows with the update.


class ShardLamb(_ShardOptimizer):
    """A shard is a matrix of rows from many tensors. A trust ratio needs sums over all ranks' rows of its tensor."""

    def __init__(
        self, reference: torch.optim.Optimizer, matrices: list[Tensor], vectors: Tensor, owners: Tensor, count: int
    ) -> None:
        """`owners` says which of `count` tensors each row of the concatenated `matrices` belongs to."""
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": [vectors], "weight_decay": 0.0}]
        super().__init__(groups, reference.defaults)
        self._owners, self._count, self.passes = owners, count, [_LambMoments(), _LambStep()]

    @torch.no_grad()
    def update(
        self, gradients: Mapping[Tensor, Tensor], factor: Tensor, all_reduce: Callable[[Tensor], Tensor]
    ) -> None:
        """`all_reduce` may count each shard several times, as long as it counts all equally often."""
        moments, step = self.passes
        for group in self.param_groups:
            weights, updates = group["params"], self._count_update(group)
            scalars = *bias_corrections(updates, group["betas"], group["epsilon"]), group["weight_decay"]
            states = [(weight.detach(), *self._moments(weight)) for weight in weights]
            squares = torch.cat(
                [
                    moments(gradients[weight], factor, group["betas"], *state, *scalars)
                    for weight, state in zip(weights, states, strict=True)
                ]
            )
            ratios = squares.new_ones(len(squares))
            if group is self.param_groups[0]:
                totals = all_reduce(squares.new_zeros(self._count, 2).index_add_(0, self._owners, squares))
                ratios = trust_ratio(*totals.sqrt().unbind(1))[self._owners]
            for state, own in zip(states, ratios.split([len(weight) for weight in weights]), strict=True):
                step(own * group["lr"], *state, *scalars)


class _LambMoments(nn.Module):
    def forward(
        self,
        gradient: Tensor,
        factor: Tensor,
        betas: tuple[float, float],
        weight: Tensor,
        mean: Tensor,
        square: Tensor,
        scale: Tensor,
        epsilon: Tensor,
        decay: float,
    ) -> Tensor:
        """Return, for each row, the sums of the squares of the weight and of its update."""
        _update_moments(gradient, factor, mean, square, betas)
        update = _direction(mean, square, scale, epsilon).add_(weight, alpha=decay)
        return torch.stack([weight.square().sum(1), update.square_().sum(1)], dim=1)


class _LambStep(nn.Module):
    def forward(
        self, rates: Tensor, weight: Tensor, mean: Tensor, square: Tensor, scale: Tensor, epsilon: Tensor, decay: float
    ) -> None:
        weight.sub_(_direction(mean, square, scale, epsilon).add_(weight, alpha=decay).mul_(rates[:, None]))
