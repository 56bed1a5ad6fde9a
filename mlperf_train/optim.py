"""LARS and LAMB as the MLPerf references define them, on many tensors at once and with no host reads.

Both treat vectors (biases and normalisation weights) apart: no weight decay and no trust ratio.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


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

    def _update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        if group["adaptive"]:
            weight_norms, gradient_norms = _norms(weights), _norms(gradients)
            ratios = group["eta"] * weight_norms / (gradient_norms + group["weight_decay"] * weight_norms)
            torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(gradients, ratios.where((weight_norms > 0) & (gradient_norms > 0), 1.0).unbind())
        velocities = self._buffers("velocity", weights)
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, gradients, alpha=group["lr"])  # Unlike torch's SGD, the rate goes inside.
        torch._foreach_sub_(weights, velocities)


class Lamb(_LayerwiseOptimizer):
    def __init__(
        self, parameters: Iterable[Tensor], betas: tuple[float, float], epsilon: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, betas=betas, epsilon=epsilon, weight_decay=weight_decay)

    def _update(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        means, squares = self._buffers("mean", weights), self._buffers("square", weights)
        counter = self.state[weights[0]]
        counter["updates"] = counter.get("updates", 0) + 1
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)

        # Both bias corrections are folded into scalars, which saves two passes over the model.
        root_correction = (1 - beta2 ** counter["updates"]) ** 0.5
        scale = root_correction / (1 - beta1 ** counter["updates"])
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["epsilon"] * root_correction)
        if not group["adaptive"]:
            torch._foreach_addcdiv_(weights, means, roots, -group["lr"] * scale)
            return
        updates = torch._foreach_mul(weights, group["weight_decay"])
        torch._foreach_addcdiv_(updates, means, roots, scale)
        weight_norms, update_norms = _norms(weights), _norms(updates)
        ratios = (weight_norms / update_norms).where((weight_norms > 0) & (update_norms > 0), 1.0)
        torch._foreach_addcmul_(weights, updates, ratios.unbind(), -group["lr"])


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tuple(tensors)))
