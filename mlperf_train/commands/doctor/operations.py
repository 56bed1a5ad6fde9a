"""Compare each kernel with its formula, forward and backward."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.commands.doctor.checks import Check, Machine
from mlperf_train.commands.doctor.compare import Measured, WrongResult, largest_error, normal
from mlperf_train.commands.doctor.passes import (
    TOLERANCES,
    Operation,
    Tensors,
    both_passes,
    causal_formula,
    on_device,
    probabilities,
)
from mlperf_train.ops.adagrad import Bags

_DROPOUT = 0.25


def kernel_checks(machine: Machine, backend: Backend) -> Iterator[Check]:
    for name, check in {
        "language model's head": _head,
        "stem convolution": _stem_convolution,
        "1 x 1 convolution": _convolution,
        "batch norm": _batch_norm,
        "RMSNorm": _rms_norm,
        "RoPE": _rotation,
        "causal attention": _causal_attention,
        "packed attention": _packed_attention,
        "packed attention with dropout": _attention_dropout,
        "dropout": _dropout,
        "embedding tables": _tables,
    }.items():
        yield Check("kernel", name, partial(check, backend))
    if backend.compiles:  # A back end may use other kernels for these when it does not compile.
        uncompiled = machine.backend({"COMPILE": 0})
        yield Check("kernel", "COMPILE=0: packed attention", partial(_packed_attention, uncompiled))
        yield Check("kernel", "COMPILE=0: with dropout", partial(_attention_dropout, uncompiled))


def _head(backend: Backend) -> Measured:
    inputs = {"rows": normal(256, 512), "weight": normal(1000, 512)}
    return _compare(backend, backend.kernels.linear, lambda rows, weight: rows @ weight.T, inputs)


def _tables(backend: Backend) -> Measured:
    """Look rows up and update them twice. Some have hundreds of uses, and some have none."""
    kernels, device, sizes = backend.table_kernels(), backend.device, [1, 5, 2]
    keys = (normal(300, sum(sizes)).square() * 200).int().clamp(max=999)
    start, gradients = normal(1000, 32), normal(300, len(sizes), 32, seed=2).to(backend.compute_dtype)
    weights, squares, dense = start.to(device, copy=True), torch.zeros(1000, 32, device=device), start.clone()
    lookups, optimizer = (keys.to(device), Bags.of_sizes(sizes, device)), torch.optim.Adagrad([dense], 0.5, eps=1.0)
    for _ in range(2):
        found = kernels.pool(weights, *lookups, backend.compute_dtype)
        kernels.update(weights, squares, *lookups, gradients.to(device), 0.25, torch.tensor(0.5, device=device), 1.0)
        expected = torch.stack([F.embedding(bag, dense.requires_grad_()).sum(1) for bag in keys.split(sizes, 1)], 1)
        optimizer.zero_grad()
        expected.backward(0.25 * gradients.float())
        optimizer.step()
    backend.synchronize()
    return largest_error(
        {"the sums": found, "the change of the rows": weights.cpu() - start},
        {"the sums": expected.detach(), "the change of the rows": dense.detach() - start},
        TOLERANCES[backend.precision],
    )


def _stem_convolution(backend: Backend) -> Measured:
    inputs = {"images": normal(4, 3, 64, 64), "weight": normal(64, 3, 7, 7)}
    return _compare(backend, backend.kernels.stem_convolution, partial(F.conv2d, stride=2, padding=3), inputs)


def _convolution(backend: Backend) -> Measured:
    layer = nn.Conv2d(64, 32, 1, stride=2, bias=False, device="meta")
    del layer.weight  # It becomes a plain attribute.

    def operation(images: Tensor, weight: Tensor) -> Tensor:
        layer.weight = weight
        return backend.kernels.convolution(images, layer)

    inputs = {"images": normal(4, 64, 9, 9), "weight": normal(32, 64, 1, 1)}
    return _compare(backend, operation, partial(F.conv2d, stride=2), inputs)


def _batch_norm(backend: Backend) -> Measured:
    norm = nn.BatchNorm2d(32, device=backend.device)
    del norm.weight, norm.bias  # They become plain attributes.

    def operation(x: Tensor, shortcut: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        norm.weight, norm.bias = weight, bias  # type: ignore[assignment]
        return backend.kernels.batch_norm(x, norm, shortcut)

    def formula(x: Tensor, shortcut: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        centred = x - x.mean((0, 2, 3), keepdim=True)
        normalized = centred / (centred.square().mean((0, 2, 3), keepdim=True) + norm.eps).sqrt()
        return (normalized * weight[:, None, None] + bias[:, None, None] + shortcut).relu()

    far_from_zero = normal(4, 32, 9, 9, seed=1).sign() * 4  # Rounding must not change the sign of a ReLU's input.
    inputs = {"x": normal(4, 32, 9, 9), "shortcut": far_from_zero, "weight": normal(32) / 4, "bias": normal(32) / 4}
    return _compare(backend, operation, formula, inputs)


def _rms_norm(backend: Backend) -> Measured:
    epsilon = 0.5  # A kernel that ignored so large an epsilon would fail.
    return _compare(
        backend,
        lambda x, weight: backend.kernels.rms_norm(x, weight, epsilon),
        lambda x, weight: x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight,
        {"x": normal(256, 512), "weight": normal(512)},
    )


def _rotation(backend: Backend) -> Measured:
    angles = normal(128, 1, 64)
    cos, sin = angles.cos().to(backend.device), angles.sin().to(backend.device)

    def formula(x: Tensor) -> Tensor:
        turned = torch.cat([-x[..., 64:], x[..., :64]], dim=-1)
        return x * angles.cos().repeat(1, 1, 2) + turned * angles.sin().repeat(1, 1, 2)

    return _compare(backend, lambda x: backend.kernels.rotate(x, cos, sin), formula, {"x": normal(2, 128, 4, 128)})


def _causal_attention(backend: Backend) -> Measured:
    inputs = {"query": normal(2, 4, 256, 128), "key": normal(2, 2, 256, 128), "value": normal(2, 2, 256, 128, seed=1)}
    return _compare(backend, backend.kernels.causal_attention, causal_formula, inputs)


def _packed_attention(backend: Backend) -> Measured:
    # Rows have 256 tokens. One sequence has one token, and one is empty.
    boundaries = [0, 5, 130, 131, 256, 512, 512, 700, 768]

    def formula(qkv: Tensor) -> Tensor:
        sequences = (qkv[first:end].permute(1, 2, 0, 3) for first, end in pairwise(boundaries) if first < end)
        return torch.cat([(probabilities(query, key) @ value).transpose(0, 1) for query, key, value in sequences])

    return _compare(backend, _packed(backend, boundaries, 0.0), formula, {"qkv": normal(768, 3, 4, 64)})


def _attention_dropout(backend: Backend) -> Measured:
    """With an identity matrix as V, the output shows the dropout mask. The backward pass must use the same mask."""
    qkv = normal(512, 3, 4, 64)
    qkv[:, 2] = torch.eye(64).repeat(8, 1)[:, None]
    found = on_device(backend, _packed(backend, list(range(0, 513, 64)), _DROPOUT), {"qkv": qkv})
    factors = _dropout_factors(found["output"])

    def formula(qkv: Tensor) -> Tensor:
        query, key, value = qkv.view(8, 64, 3, 4, 64).permute(2, 0, 3, 1, 4)
        kept = probabilities(query, key) * factors.view(8, 64, 4, 64).transpose(1, 2)
        return (kept @ value).transpose(1, 2).flatten(0, 1)

    return largest_error(found, both_passes(formula, {"qkv": qkv}), TOLERANCES[backend.precision])


def _dropout(backend: Backend) -> Measured:
    inputs = {"values": normal(256, 512).abs() + 1}
    found = on_device(backend, lambda values: backend.kernels.dropout(values, _DROPOUT), inputs)
    expected = both_passes(_dropout_factors(found["output"]).mul, inputs)
    return largest_error(found, expected, TOLERANCES[backend.precision])


def _dropout_factors(output: Tensor) -> Tensor:
    kept = (output.cpu() != 0).float()
    if abs((dropped := 1 - float(kept.mean())) - _DROPOUT) > 0.01:  # Eight standard deviations.
        raise WrongResult(f"it drops {dropped:.1%} of the values, not {_DROPOUT:.0%}")
    return kept / (1 - _DROPOUT)


def _packed(backend: Backend, boundaries: list[int], dropout: float) -> Operation:
    uploaded = torch.tensor(boundaries, dtype=torch.int32).to(backend.device)
    return lambda qkv: backend.kernels.packed_attention(qkv, uploaded, 256, dropout)


def _compare(backend: Backend, operation: Operation, formula: Operation, inputs: Tensors) -> Measured:
    found = on_device(backend, operation, inputs)
    return largest_error(found, both_passes(formula, inputs), TOLERANCES[backend.precision])
