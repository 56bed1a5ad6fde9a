"""Run an operation forward and backward, on the device or as a formula in fp32."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.commands.doctor.compare import WrongResult, normal

TOLERANCES = {"fp32": 1e-4, "bfloat16": 0.02, "fp8": 0.1, "nvfp4": 0.3}

Operation = Callable[..., Tensor]
Tensors = dict[str, Tensor]


def on_device(backend: Backend, operation: Operation, inputs: Tensors) -> Tensors:
    """As in a model, parameters are fp32 and activations have the device's compute dtype."""
    uploaded = {
        name: tensor.to(backend.device, torch.float32 if name in ("weight", "bias") else backend.compute_dtype)
        for name, tensor in inputs.items()
    }
    results = both_passes(operation, uploaded, backend.autocast)
    backend.synchronize()
    return results


def both_passes(operation: Operation, inputs: Tensors, autocast: Callable[[], Any] = nullcontext) -> Tensors:
    """Run the forward and the backward pass, and return the output and each input's gradient."""
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    with autocast():
        output = operation(*leaves.values())
    output.backward(normal(*output.shape, seed=2).to(output))
    results = {"output": output.detach()}
    for name, leaf in leaves.items():
        if leaf.grad is None:
            raise WrongResult(f"{name} gets no gradient")
        results[f"the gradient of {name}"] = leaf.grad
    return results


def causal_formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
    return probabilities(query, key, torch.full((256, 256), -torch.inf).triu(1)) @ value


def probabilities(query: Tensor, key: Tensor, mask: Tensor | float = 0.0) -> Tensor:
    return (query @ key.mT / query.shape[-1] ** 0.5 + mask).softmax(-1)
