"""Check a small model of each benchmark, built, compiled and stepped by the code that a run uses."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.doctor.checks import LOW_PRECISIONS, Check, Machine, NotOffered, Texts
from mlperf_train.commands.doctor.compare import Measured, largest_error, normal
from mlperf_train.config.registry import estimator_class, families, settings_class
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.estimator import SmallModel
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World
from mlperf_train.weights.checkpoint import Checkpoint, Part

# The settings of each variant that a `SmallModel` may name.
_VARIANTS: dict[str, Texts] = {"plain": {}, **LOW_PRECISIONS, "FP8_ACT": {"FP8": 1, "FP8_ACT": 1, "RECOMPUTE": 0}}
_STEP_TOLERANCES = {"fp32": 1e-3, "bfloat16": 0.15}
_OPTIMIZER_TOLERANCE = 1e-3
_EAGER: Texts = {"COMPILE": 0}


def model_checks(machine: Machine) -> Iterator[Check]:
    def name(variant: str, family: str) -> str:
        return family if variant == "plain" else f"{variant}: {family}"

    for (variant, asked), (family, small) in product(_VARIANTS.items(), _small_models().items()):
        low_precision = variant in LOW_PRECISIONS and settings_class(family).takes_fp8
        if low_precision or variant in ("plain", *small.compiled):
            yield Check("model", name(variant, family), partial(_model, machine, family, {**asked, **_EAGER}))
    for family, small in _small_models().items():
        for variant in small.compiled:  # Each of these takes seconds, so a benchmark names only a few.
            yield Check("compiled", name(variant, family), partial(_compiled, machine, family, _VARIANTS[variant]))


def step_checks(machine: Machine) -> Iterator[Check]:
    for family, small in _small_models().items():
        if small.optimizer:
            yield Check("optimizer", small.optimizer, partial(_optimizer, machine, family))
    for family in (family for family, small in _small_models().items() if small.checks_steps):
        yield Check("step", family, partial(_steps, machine, family, _EAGER))
        yield Check("step", f"CUDA graph: {family}", partial(_steps, machine, family, {"CUDA_GRAPHS": 1, **_EAGER}))


def _small_models() -> dict[str, SmallModel]:
    return {family: estimator_class(family).small_model for family in families()}


class _SeededWeights(Checkpoint):
    """Weights that are the same on every device."""

    @torch.no_grad()
    def load_parts(self, parts: Iterable[Part]) -> None:
        for name, _, destination in parts:
            values = normal(*destination.shape, seed=zlib.crc32(name.encode())) / 32
            destination.copy_(values + name.lower().endswith("norm.weight"))


def _small(machine: Machine, family: str, asked: Texts) -> Benchmark:
    small = estimator_class(family).small_model
    settings = machine.settings(settings_class(family), {**small.settings, **asked})
    benchmark = synthetic_benchmark(settings, replicas=1)[0]
    return benchmark.variant(settings, **small.inputs, checkpoint=_SeededWeights(Path(), []))


def _stepper(benchmark: Benchmark, backend: Backend) -> DataParallelStepper:
    return cast(DataParallelStepper, build_stepper(benchmark, backend, World(), Mesh()))


def _compiled(machine: Machine, family: str, asked: Texts) -> Measured:
    if not machine.backend(asked).compiles:
        raise NotOffered("a run would not compile here; COMPILE=1 asks for it")
    return _model(machine, family, asked)


def _model(machine: Machine, family: str, asked: Texts) -> Measured:
    backend = machine.backend(asked)
    found = _loss_and_gradients(_small(machine, family, asked), backend)
    expected = _loss_and_gradients(_small(machine, family, {}), machine.reference())
    tolerances = estimator_class(family).small_model.tolerances
    return largest_error(found, expected, tolerances[backend.matmul_precision])


def _loss_and_gradients(benchmark: Benchmark, backend: Backend) -> dict[str, Tensor]:
    model = _stepper(benchmark, backend).model
    # Only matrices are compared: the gradient of a vector such as the key bias is pure rounding error.
    matrices = {name: each for name, each in model.named_parameters() if each.requires_grad and each.ndim > 1}
    for matrix in matrices.values():
        if not matrix.any():  # A matrix of zeros would hide the gradient of the layer before it.
            matrix.detach().copy_(normal(*matrix.shape) / 32)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):  # This keeps values away from 0, where rounding would flip a ReLU.
            nn.init.constant_(norm.bias, 2)
    batch = backend.upload(benchmark.synthetic_batch(benchmark.batching.micro, torch.Generator().manual_seed(0)))
    for _ in range(2 if backend.kernels.matmuls.precision else 1):  # Delayed scaling learns from the first pass.
        model.zero_grad()
        with backend.autocast():
            loss = benchmark.loss(model, batch)
        loss.backward()
        backend.synchronize()
    gradients = {name: torch.zeros(()) if each.grad is None else each.grad for name, each in matrices.items()}
    return {"the loss": loss} | {f"the gradient of {name}": gradient for name, gradient in gradients.items()}


def _optimizer(machine: Machine, family: str) -> Measured:
    benchmark, sizes = _small(machine, family, {}), {"a matrix": (64, 32), "a vector": (64,)}

    def changes(backend: Backend) -> dict[str, Tensor]:
        weights = {name: nn.Parameter(normal(*size).to(backend.device)) for name, size in sizes.items()}
        optimizer = backend.fuse_optimizer(benchmark.build_optimizer(list(weights.values())))
        for step in (1, 2, 3):
            for weight in weights.values():
                weight.grad = normal(*weight.shape, seed=step).to(backend.device)
            for group in optimizer.param_groups:
                group["lr"] = step / 4
            optimizer.step()
            backend.synchronize()
        return {name: weight.detach().cpu() - normal(*sizes[name]) for name, weight in weights.items()}

    return largest_error(changes(machine.backend({})), changes(machine.reference()), _OPTIMIZER_TOLERANCE)


def _steps(machine: Machine, family: str, asked: Texts) -> Measured:
    """Each step has a new batch and learning rate, to catch a CUDA graph that replays stale ones."""
    backend, reference = machine.backend(asked), machine.reference()
    rates = [0.0] * backend.min_warm_up_steps + [1e-4, 3e-4, 2e-4]

    def changes(benchmark: Benchmark, backend: Backend) -> dict[str, Tensor]:
        stepper, generator = _stepper(benchmark, backend), torch.Generator().manual_seed(0)
        before = {name: each.detach().to("cpu", copy=True) for name, each in stepper.model.named_parameters()}
        for rate in rates:
            stepper.step([benchmark.synthetic_batch(benchmark.batching.micro, generator)], rate)
        backend.synchronize()
        after = stepper.model.named_parameters()
        return {f"the change of {name}": each.detach().cpu() - before[name] for name, each in after if each.ndim > 1}

    found = changes(_small(machine, family, asked), backend)
    expected = changes(_small(machine, family, {}), reference)
    return largest_error(found, expected, _STEP_TOLERANCES[backend.precision])
