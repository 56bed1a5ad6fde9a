"""The default AdamW, and LARS and LAMB as the MLPerf references define them, without any device-to-host read.

For CUDA graphs, the learning rate may be a device tensor, and zeroing the state resets an optimizer fully.
Vectors (biases and normalisation weights) get no weight decay and no trust ratio.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

RATE_FACTOR = "rate_factor"  # A group with this key trains at that multiple of the scheduled rate.


@dataclass(frozen=True)
class AdamWOptions:
    weight_decay: float = 0.0  # It applies to matrices, and not to biases or norms.
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.AdamW:
        matrices = {"params": [each for each in parameters if each.ndim > 1], "weight_decay": self.weight_decay}
        others = {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0}
        groups = [group for group in (matrices, others) if group["params"]]
        return torch.optim.AdamW(groups, betas=self.betas, eps=self.epsilon, fused=True)

    def log_values(self) -> dict[str, Any]:
        return {
            "opt_name": "adamw",
            "opt_adamw_beta_1": self.betas[0],
            "opt_adamw_beta_2": self.betas[1],
            "opt_adamw_epsilon": self.epsilon,
            "opt_adamw_weight_decay": self.weight_decay,
        }


class _LayerwiseOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], **defaults: Any) -> None:
        parameters = list(parameters)
        matrices = {"params": [parameter for parameter in parameters if parameter.ndim > 1], "adaptive": True}
        vectors = {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "adaptive": False}
        super().__init__([group for group in (matrices, vectors) if group["params"]], {"lr": 0.0, **defaults})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            self._update(group["params"], [weight.grad for weight in group["params"]], group)

    def _update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _buffers(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        if name not in self.state[weights[0]]:
            for weight in weights:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


class Lars(_LayerwiseOptimizer):
    def __init__(self, parameters: Iterable[Tensor], momentum: float, weight_decay: float, eta: float) -> None:
        super().__init__(parameters, momentum=momentum, weight_decay=weight_decay, eta=eta)
        self.update_matrix: Callable[..., None] | None = None  # A back end may supply a fused two-pass update.

    def _update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        velocities = self._buffers("velocity", weights)
        if group["adaptive"] and self.update_matrix:
            for tensors in zip(weights, gradients, velocities, strict=True):
                self.update_matrix(*tensors, group["momentum"], group["weight_decay"], group["eta"], group["lr"])
            return
        if group["adaptive"]:
            weight_norms, gradient_norms = _norms(weights), _norms(gradients)
            ratios = group["eta"] * weight_norms / (gradient_norms + group["weight_decay"] * weight_norms)
            torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(gradients, ratios.where((weight_norms > 0) & (gradient_norms > 0), 1.0).unbind())
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_mul_(gradients, group["lr"])  # Unlike in torch's SGD, the rate is applied before momentum.
        torch._foreach_add_(velocities, gradients)
        torch._foreach_sub_(weights, velocities)


class Lamb(_LayerwiseOptimizer):
    def __init__(
        self, parameters: Iterable[Tensor], betas: tuple[float, float], epsilon: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, betas=betas, epsilon=epsilon, weight_decay=weight_decay)
        self.update_matrix: Callable[..., None] = _update_matrix  # A back end may fuse it into two passes.

    def _update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        means, squares = self._buffers("mean", weights), self._buffers("square", weights)
        counter = self.state[weights[0]]
        if "updates" not in counter:
            counter["updates"] = weights[0].new_zeros(())
        updates = counter["updates"].add_(1)
        scale, epsilon = bias_corrections(updates, group["betas"], group["epsilon"])
        if group["adaptive"]:
            rate = updates.new_ones(()) * group["lr"]
            for tensors in zip(weights, gradients, means, squares, strict=True):
                self.update_matrix(*tensors, beta1, beta2, group["weight_decay"], scale, epsilon, rate)
            return
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        steps = scale * group["lr"] * torch.cat(means) / (torch.cat(squares).sqrt() + epsilon)
        torch._foreach_sub_(weights, steps.split([len(weight) for weight in weights]))


def _update_matrix(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    beta1: float,
    beta2: float,
    decay: float,
    scale: Tensor,
    epsilon: Tensor,
    rate: Tensor,
) -> None:
    """Apply LAMB to one matrix. Both bias corrections are folded into `scale` and `epsilon`."""
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    update = (mean / square.sqrt().add_(epsilon)).mul_(scale).add_(weight, alpha=decay)
    weight.sub_(update.mul_(rate * trust_ratio(torch.linalg.vector_norm(weight), torch.linalg.vector_norm(update))))


def trust_ratio(weight_norm: Tensor, update_norm: Tensor) -> Tensor:
    return (weight_norm / update_norm).where((weight_norm > 0) & (update_norm > 0), 1.0)


def bias_corrections(updates: Tensor, betas: tuple[float, float], epsilon: float) -> tuple[Tensor, Tensor]:
    """Return s and e such that s * mean / (sqrt(square) + e) is Adam's corrected update."""
    # This is 1 - beta ** updates. expm1 avoids the cancellation that beta = 0.999 would cause in fp32.
    first, second = (-torch.expm1(updates * (math.log(beta) if beta else -math.inf)) for beta in betas)
    root = second.sqrt()
    return root / first, epsilon * root


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tuple(tensors)))
