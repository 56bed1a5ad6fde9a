"""Compare each matmul and kernel with its formula, forward and backward."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.commands.doctor.checks import LOW_PRECISIONS, Check, Machine, Texts
from mlperf_train.commands.doctor.compare import Measured, WrongResult, largest_error, normal
from mlperf_train.ops.chunked_loss import chunked_cross_entropy
from mlperf_train.ops.fp8_head import new_token_losses

_TOLERANCES = {"fp32": 1e-4, "bfloat16": 0.02, "fp8": 0.1, "nvfp4": 0.3}
_MIN_FP8_ERROR = 0.01  # Rounding to FP8 costs about 0.04, and to bf16 about 0.002.
_FP8_ATTENTION_TOLERANCE = 0.25  # It rounds eight tensors, and a matmul three.
_DROPOUT = 0.25

_Operation = Callable[..., Tensor]
_Tensors = dict[str, Tensor]


def precision_checks(machine: Machine) -> Iterator[Check]:
    own: dict[str, Texts] = {machine.backend({}).precision: {}}
    for name, asked in (own | LOW_PRECISIONS).items():
        yield Check("precision", f"{name}: matmul", partial(_matmul, machine, asked, frozen=False))
        yield Check("precision", f"{name}: frozen matmul", partial(_matmul, machine, asked, frozen=True))
    yield Check("precision", "FP8_HEAD: head and loss", partial(_fp8_head, machine))
    yield Check("precision", "FP8_ATTENTION: attention", partial(_fp8_attention, machine))
    yield Check("precision", "FP4_STEPS: frozen matmul", partial(_switch, machine))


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
    }.items():
        yield Check("kernel", name, partial(check, backend))
    if backend.compiles:  # A back end may use other kernels for these when it does not compile.
        uncompiled = machine.backend({"COMPILE": 0})
        yield Check("kernel", "COMPILE=0: packed attention", partial(_packed_attention, uncompiled))
        yield Check("kernel", "COMPILE=0: with dropout", partial(_attention_dropout, uncompiled))


def _matmul(machine: Machine, asked: Texts, frozen: bool) -> Measured:
    backend = machine.backend(asked)
    matmuls, rows, weight = backend.kernels.matmuls, normal(256, 512), normal(384, 512) / 32
    with torch.device("meta"):
        matmul = matmuls.new(512, 384)
    inputs: _Tensors = {"rows": rows, "weight": weight, "bias": normal(384)}
    operation: _Operation = matmul
    formula: _Operation = F.linear
    if frozen:
        stored = matmul.store(nn.Parameter(weight.to(backend.device, backend.compute_dtype), requires_grad=False))
        inputs, operation, formula = {"rows": rows}, lambda x: matmul(x, stored), lambda x: x @ weight.T
    for _ in range(3):  # Delayed scaling takes its scales from earlier passes.
        found = _on_device(backend, operation, inputs)
    measured = largest_error(found, _both_passes(formula, inputs), _TOLERANCES[backend.matmul_precision])
    if matmuls.precision:
        _require_rounding(measured, matmuls.precision)
    return measured._replace(remark=measured.remark or matmuls.description)


def _require_rounding(measured: Measured, precision: str, least: float = _MIN_FP8_ERROR) -> Measured:
    if (measured.error or 0) < least:
        raise WrongResult(f"an error of {measured.error:.1e} is too small for {precision}, so it was not used")
    return measured


def _fp8_head(machine: Machine) -> Measured:
    """The gradient of a word that is no token's target consists only of small probabilities, which may underflow."""
    backend, words, tokens = machine.backend({"FP8": 1, "FP8_HEAD": 1}), 16384, 128
    losses, targets, weights = new_token_losses(backend.kernels, words, 64), torch.arange(tokens), torch.ones(tokens)
    if backend.compiles:
        backend.compile(losses, one_shape=True)
    uploaded = targets.to(backend.device), weights.to(backend.device) / tokens

    def operation(rows: Tensor, weight: Tensor) -> Tensor:
        return chunked_cross_entropy(rows, weight, *uploaded, backend.kernels, losses)[0]

    inputs = {"rows": normal(tokens, 64), "weight": normal(words, 64) / 16}
    inputs["rows"][:, 0], inputs["weight"][:tokens, 0] = 4, 2  # The other words get probabilities near 2e-6.
    found = _on_device(backend, operation, inputs)
    expected = _both_passes(lambda rows, weight: F.cross_entropy(rows @ weight.T, targets), inputs)
    for results in (found, expected):
        results["the gradient of rare words"] = results["the gradient of weight"][tokens:]
    return _require_rounding(largest_error(found, expected, 2 * _TOLERANCES["fp8"]), "fp8")


def _fp8_attention(machine: Machine) -> Measured:
    """The gradients are as small as a model's. They need the scales that the matmul's backward pass updates."""
    backend = machine.backend({"FP8": 1, "FP8_ATTENTION": 1})
    matmuls = backend.kernels.matmuls
    matmul, attention = matmuls.new(512, 1024), matmuls.new_attention(128)
    assert attention
    matmuls.verify(backend.device)

    def block(project: _Operation, attend: _Operation, rows: Tensor, weight: Tensor) -> Tensor:
        return attend(*project(rows, weight).view(2, 256, 8, 128).split([4, 2, 2], dim=2)) / 2**20

    def formula(*parts: Tensor) -> Tensor:
        return _causal_formula(*(part.transpose(1, 2) for part in parts)).transpose(1, 2)

    inputs = {"rows": normal(512, 512), "weight": normal(1024, 512) / 32}
    for _ in range(4):  # Each pass finds the scale of one more tensor of the backward pass.
        found = _on_device(backend, partial(block, matmul, attention), inputs)
    return largest_error(found, _both_passes(partial(block, F.linear, formula), inputs), _FP8_ATTENTION_TOLERANCE)


def _switch(machine: Machine) -> Measured:
    """Take a frozen weight through the precisions of a run: FP8 in the warm-up, then FP4, then FP8 again."""
    backend = machine.backend({"FP4": 1, "FP4_STEPS": 1, "FP8_RECIPE": "current"})
    matmuls, inputs, weight = backend.kernels.matmuls, {"rows": normal(256, 512)}, normal(384, 512) / 32
    matmul, expected = matmuls.new(512, 384), _both_passes(lambda x: x @ weight.T, inputs)
    stored = matmul.store(nn.Parameter(weight.to(backend.device, backend.compute_dtype), requires_grad=False))

    def measure(precision: str) -> Measured:
        return largest_error(_on_device(backend, lambda x: matmul(x, stored), inputs), expected, _TOLERANCES[precision])

    with matmuls.rehearsing_switch():
        rehearsed = measure("fp8")
    before = _require_rounding(measure("nvfp4"), "nvfp4", least=_TOLERANCES["fp8"])
    after = _require_rounding(measure(matmuls.switch()), "fp8")
    return max(rehearsed, before, after, key=lambda each: (each.error or 0) / (each.tolerance or 1))


def _head(backend: Backend) -> Measured:
    inputs = {"rows": normal(256, 512), "weight": normal(1000, 512)}
    return _compare(backend, backend.kernels.linear, lambda rows, weight: rows @ weight.T, inputs)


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
    return _compare(backend, backend.kernels.causal_attention, _causal_formula, inputs)


def _causal_formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
    return _probabilities(query, key, torch.full((256, 256), -torch.inf).triu(1)) @ value


def _packed_attention(backend: Backend) -> Measured:
    # Rows have 256 tokens. One sequence has one token, and one is empty.
    boundaries = [0, 5, 130, 131, 256, 512, 512, 700, 768]

    def formula(qkv: Tensor) -> Tensor:
        sequences = (qkv[first:end].permute(1, 2, 0, 3) for first, end in pairwise(boundaries) if first < end)
        return torch.cat([(_probabilities(query, key) @ value).transpose(0, 1) for query, key, value in sequences])

    return _compare(backend, _packed(backend, boundaries, 0.0), formula, {"qkv": normal(768, 3, 4, 64)})


def _attention_dropout(backend: Backend) -> Measured:
    """With an identity matrix as V, the output shows the dropout mask. The backward pass must use the same mask."""
    qkv = normal(512, 3, 4, 64)
    qkv[:, 2] = torch.eye(64).repeat(8, 1)[:, None]
    found = _on_device(backend, _packed(backend, list(range(0, 513, 64)), _DROPOUT), {"qkv": qkv})
    factors = _dropout_factors(found["output"])

    def formula(qkv: Tensor) -> Tensor:
        query, key, value = qkv.view(8, 64, 3, 4, 64).permute(2, 0, 3, 1, 4)
        kept = _probabilities(query, key) * factors.view(8, 64, 4, 64).transpose(1, 2)
        return (kept @ value).transpose(1, 2).flatten(0, 1)

    return largest_error(found, _both_passes(formula, {"qkv": qkv}), _TOLERANCES[backend.precision])


def _dropout(backend: Backend) -> Measured:
    inputs = {"values": normal(256, 512).abs() + 1}
    found = _on_device(backend, lambda values: backend.kernels.dropout(values, _DROPOUT), inputs)
    expected = _both_passes(_dropout_factors(found["output"]).mul, inputs)
    return largest_error(found, expected, _TOLERANCES[backend.precision])


def _dropout_factors(output: Tensor) -> Tensor:
    kept = (output.cpu() != 0).float()
    if abs((dropped := 1 - float(kept.mean())) - _DROPOUT) > 0.01:  # Eight standard deviations.
        raise WrongResult(f"it drops {dropped:.1%} of the values, not {_DROPOUT:.0%}")
    return kept / (1 - _DROPOUT)


def _packed(backend: Backend, boundaries: list[int], dropout: float) -> _Operation:
    uploaded = torch.tensor(boundaries, dtype=torch.int32).to(backend.device)
    return lambda qkv: backend.kernels.packed_attention(qkv, uploaded, 256, dropout)


def _probabilities(query: Tensor, key: Tensor, mask: Tensor | float = 0.0) -> Tensor:
    return (query @ key.mT / query.shape[-1] ** 0.5 + mask).softmax(-1)


def _compare(backend: Backend, operation: _Operation, formula: _Operation, inputs: _Tensors) -> Measured:
    found = _on_device(backend, operation, inputs)
    return largest_error(found, _both_passes(formula, inputs), _TOLERANCES[backend.precision])


def _on_device(backend: Backend, operation: _Operation, inputs: _Tensors) -> _Tensors:
    """As in a model, parameters are fp32 and activations have the device's compute dtype."""
    uploaded = {
        name: tensor.to(backend.device, torch.float32 if name in ("weight", "bias") else backend.compute_dtype)
        for name, tensor in inputs.items()
    }
    results = _both_passes(operation, uploaded, backend.autocast)
    backend.synchronize()
    return results


def _both_passes(operation: _Operation, inputs: _Tensors, autocast: Callable[[], Any] = nullcontext) -> _Tensors:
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
