"""Compare each low precision with fp32, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.commands.doctor.checks import LOW_PRECISIONS, Check, Machine, Texts
from mlperf_train.commands.doctor.compare import Measured, WrongResult, largest_error, normal
from mlperf_train.commands.doctor.passes import (
    TOLERANCES,
    Operation,
    Tensors,
    both_passes,
    causal_formula,
    on_device,
)
from mlperf_train.ops.chunked_loss import chunked_cross_entropy
from mlperf_train.ops.fp8_head import new_token_losses
from mlperf_train.settings import Settings

_MIN_FP8_ERROR = 0.01  # Rounding to FP8 costs about 0.04, and to bf16 about 0.002.
_FP8_ATTENTION_TOLERANCE = 0.25  # It rounds eight tensors, and a matmul three.


def precision_checks(machine: Machine) -> Iterator[Check]:
    own: dict[str, Texts] = {machine.backend({}).precision: {}}
    for name, asked in (own | LOW_PRECISIONS).items():
        yield Check("precision", f"{name}: matmul", partial(_matmul, machine, asked, frozen=False))
        yield Check("precision", f"{name}: frozen matmul", partial(_matmul, machine, asked, frozen=True))
    yield Check("precision", "FP8_HEAD: head and loss", partial(_fp8_head, machine))
    yield Check("precision", "FP8_ATTENTION: attention", partial(_fp8_attention, machine))
    yield Check("precision", "FP4_STEPS: frozen matmul", partial(_switch, machine))


def checks_of(settings: Settings, machine: Machine) -> Iterator[Check]:
    """Yield the checks of `settings.checked_precisions`, each under the name of its setting."""
    checks: dict[str, list[Callable[[Machine], Measured]]] = {
        "FP4": [partial(_matmul, asked={"FP4": 1}, frozen=settings.freezes_weights)],
        "FP8_HEAD": [_fp8_head],
        "FP8_ATTENTION": [_fp8_attention],
    }
    checks["FP4"] += [_switch] * bool(settings.fp4_steps)
    for name in settings.checked_precisions():
        yield from (Check("precision", name, partial(check, machine)) for check in checks[name])


def _matmul(machine: Machine, asked: Texts, frozen: bool) -> Measured:
    backend = machine.backend(asked)
    matmuls, rows, weight = backend.kernels.matmuls, normal(256, 512), normal(384, 512) / 32
    with torch.device("meta"):
        matmul = matmuls.new(512, 384)
    inputs: Tensors = {"rows": rows, "weight": weight, "bias": normal(384)}
    operation: Operation = matmul
    formula: Operation = F.linear
    if frozen:
        stored = matmul.store(nn.Parameter(weight.to(backend.device, backend.compute_dtype), requires_grad=False))
        inputs, operation, formula = {"rows": rows}, lambda x: matmul(x, stored), lambda x: x @ weight.T
    for _ in range(3):  # Delayed scaling takes its scales from earlier passes.
        found = on_device(backend, operation, inputs)
    measured = largest_error(found, both_passes(formula, inputs), TOLERANCES[backend.matmul_precision])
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
    found = on_device(backend, operation, inputs)
    expected = both_passes(lambda rows, weight: F.cross_entropy(rows @ weight.T, targets), inputs)
    for results in (found, expected):
        results["the gradient of rare words"] = results["the gradient of weight"][tokens:]
    return _require_rounding(largest_error(found, expected, 2 * TOLERANCES["fp8"]), "fp8")


def _fp8_attention(machine: Machine) -> Measured:
    """The gradients are as small as a model's. They need the scales that the matmul's backward pass updates."""
    backend = machine.backend({"FP8": 1, "FP8_ATTENTION": 1})
    matmuls = backend.kernels.matmuls
    matmul, attention = matmuls.new(512, 1024), matmuls.new_attention(128)
    assert attention
    matmuls.verify(backend.device)

    def block(project: Operation, attend: Operation, rows: Tensor, weight: Tensor) -> Tensor:
        return attend(*project(rows, weight).view(2, 256, 8, 128).split([4, 2, 2], dim=2)) / 2**20

    def formula(*parts: Tensor) -> Tensor:
        return causal_formula(*(part.transpose(1, 2) for part in parts)).transpose(1, 2)

    inputs = {"rows": normal(512, 512), "weight": normal(1024, 512) / 32}
    for _ in range(4):  # Each pass finds the scale of one more tensor of the backward pass.
        found = on_device(backend, partial(block, matmul, attention), inputs)
    return largest_error(found, both_passes(partial(block, F.linear, formula), inputs), _FP8_ATTENTION_TOLERANCE)


def _switch(machine: Machine) -> Measured:
    """Take a frozen weight through the precisions of a run: FP8 in the warm-up, then FP4, then FP8 again."""
    backend = machine.backend({"FP4": 1, "FP4_STEPS": 1, "FP8_RECIPE": "current"})
    matmuls, inputs, weight = backend.kernels.matmuls, {"rows": normal(256, 512)}, normal(384, 512) / 32
    matmul, expected = matmuls.new(512, 384), both_passes(lambda x: x @ weight.T, inputs)
    stored = matmul.store(nn.Parameter(weight.to(backend.device, backend.compute_dtype), requires_grad=False))

    def measure(precision: str) -> Measured:
        return largest_error(on_device(backend, lambda x: matmul(x, stored), inputs), expected, TOLERANCES[precision])

    with matmuls.rehearsing_switch():
        rehearsed = measure("fp8")
    before = _require_rounding(measure("nvfp4"), "nvfp4", least=TOLERANCES["fp8"])
    after = _require_rounding(measure(matmuls.switch()), "fp8")
    return max(rehearsed, before, after, key=lambda each: (each.error or 0) / (each.tolerance or 1))
