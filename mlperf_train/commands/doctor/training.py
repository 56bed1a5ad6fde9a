"""Small models of each benchmark, built, compiled, optimized and replayed by the code that a run uses."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.doctor.checks import (
    LOW_PRECISIONS,
    Check,
    Machine,
    Measured,
    NotOffered,
    Texts,
    largest_error,
    normal,
    precision_of,
)
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.world import World
from mlperf_train.weights.checkpoint import Checkpoint, Part

# Sizes are multiples of 128, which every recipe takes.
_LLAMA = LlamaShape(layers=2, hidden=256, heads=2, kv_heads=1, head_size=128, intermediate=512, vocabulary=512)
_BERT = BertShape(layers=2, hidden=128, heads=2, intermediate=256, vocabulary=500, positions=128)
_SMALL: dict[str, tuple[Texts, dict[str, Any]]] = {  # Settings, and changes to the inputs.
    "resnet": ({"RESNET_DEPTH": 14, "RESNET_WIDTH": 16, "IMAGE_SIZE": 64, "BATCHSIZE": 8}, {"classes": [""] * 16}),
    "bert": ({"BATCHSIZE": 8, "DROPOUT": 0}, {"shape": _BERT}),
    "llama_lora": ({"LORA_DROPOUT": 0, "RECOMPUTE": 1}, {"shape": _LLAMA, "length": 256}),
    "llama31": ({"MINIBS": 1, "SEQ_LENGTH": 256}, {"shape": _LLAMA}),
}
_TOLERANCES = {"fp32": 1e-3, "bfloat16": 0.05, "fp8": 0.3, "nvfp4": 0.7}
_RESNET_TOLERANCES = {"fp32": 0.02, "bfloat16": 0.3}  # Rounding flips ReLUs, and the winners of the pooling.
_STEP_TOLERANCES = {"fp32": 1e-3, "bfloat16": 0.15}
_OPTIMIZER_TOLERANCE = 1e-3
_EAGER: Texts = {"COMPILE": 0}


def model_checks(machine: Machine) -> Iterator[Check]:
    for family in _SMALL:
        yield Check("model", family, partial(_model, machine, family, _EAGER))
    for name, asked in LOW_PRECISIONS.items():
        for family in ("bert", "llama_lora", "llama31"):
            yield Check("model", f"{name}: {family}", partial(_model, machine, family, {**asked, **_EAGER}))
    narrow_activations = {"FP8": 1, "FP8_ACT": 1, "RECOMPUTE": 0}
    narrow_name = "FP8_ACT: llama_lora"
    yield Check("model", narrow_name, partial(_model, machine, "llama_lora", {**narrow_activations, **_EAGER}))
    # Each of these takes seconds, so they are few.
    for family in ("bert", "llama_lora"):
        yield Check("compiled", family, partial(_compiled, machine, family, {}))
    yield Check("compiled", narrow_name, partial(_compiled, machine, "llama_lora", narrow_activations))
    for name in ("FP8 torch", "FP8 te current"):
        yield Check("compiled", f"{name}: llama31", partial(_compiled, machine, "llama31", LOW_PRECISIONS[name]))


def step_checks(machine: Machine) -> Iterator[Check]:
    for name, family in {"LARS": "resnet", "LAMB": "bert", "AdamW": "llama31"}.items():
        yield Check("optimizer", name, partial(_optimizer, machine, family))
    yield Check("step", "llama31", partial(_steps, machine, _EAGER))
    yield Check("step", "CUDA graph: llama31", partial(_steps, machine, {"CUDA_GRAPHS": 1, **_EAGER}))


class _SeededWeights(Checkpoint):
    """The same on every device."""

    @torch.no_grad()
    def load_parts(self, parts: Iterable[Part]) -> None:
        for name, _, destination in parts:
            values = normal(*destination.shape, seed=zlib.crc32(name.encode())) / 32
            destination.copy_(values + name.lower().endswith("norm.weight"))


def _small(machine: Machine, family: str, asked: Texts) -> Benchmark[Any, Any]:
    texts, inputs = _SMALL[family]
    settings = machine.settings(family, {**texts, **asked})
    weights = {} if family == "resnet" else {"checkpoint": _SeededWeights(Path(), [])}
    return synthetic_benchmark(settings, replicas=1)[0].variant(settings, **inputs, **weights)


def _stepper(benchmark: Benchmark[Any, Any], backend: Backend) -> DataParallelStepper:
    benchmark.adapt_to_kernels(backend.kernels)
    torch.manual_seed(0)
    return DataParallelStepper(benchmark, backend, World())


def _compiled(machine: Machine, family: str, asked: Texts) -> Measured:
    if not machine.backend(asked).compiles:
        raise NotOffered("a run would not compile here; COMPILE=1 asks for it")
    return _model(machine, family, asked)


def _model(machine: Machine, family: str, asked: Texts) -> Measured:
    backend = machine.backend(asked)
    found = _loss_and_gradients(_small(machine, family, asked), backend)
    expected = _loss_and_gradients(_small(machine, family, {}), machine.reference())
    tolerances = _RESNET_TOLERANCES if family == "resnet" else _TOLERANCES
    return largest_error(found, expected, tolerances[precision_of(backend)])


def _loss_and_gradients(benchmark: Benchmark[Any, Any], backend: Backend) -> dict[str, Tensor]:
    model = _stepper(benchmark, backend).model
    # Some vectors, such as the keys' bias, have a gradient of nothing but rounding.
    matrices = {name: each for name, each in model.named_parameters() if each.requires_grad and each.ndim > 1}
    for name, matrix in matrices.items():
        if name.endswith("lora_b"):  # At zero it would hide A's gradient.
            matrix.detach().copy_(normal(*matrix.shape) / 32)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):  # Few values then lie where rounding flips a ReLU.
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
        optimizer = backend.fused(benchmark.build_optimizer(list(weights.values())))
        for step in (1, 2, 3):
            for weight in weights.values():
                weight.grad = normal(*weight.shape, seed=step).to(backend.device)
            for group in optimizer.param_groups:
                group["lr"] = step / 4
            optimizer.step()
            backend.synchronize()
        return {name: weight.detach().cpu() - normal(*sizes[name]) for name, weight in weights.items()}

    return largest_error(changes(machine.backend({})), changes(machine.reference()), _OPTIMIZER_TOLERANCE)


def _steps(machine: Machine, asked: Texts) -> Measured:
    """Each step has a new batch and a new rate, which a graph that replayed old ones would miss."""
    backend, reference = machine.backend(asked), machine.reference()
    rates = [0.0] * backend.least_warm_up_steps + [1e-4, 3e-4, 2e-4]

    def changes(benchmark: Benchmark[Any, Any], backend: Backend) -> dict[str, Tensor]:
        stepper, generator = _stepper(benchmark, backend), torch.Generator().manual_seed(0)
        before = {name: each.detach().to("cpu", copy=True) for name, each in stepper.model.named_parameters()}
        for rate in rates:
            stepper.step([benchmark.synthetic_batch(benchmark.batching.micro, generator)], rate)
        backend.synchronize()
        after = stepper.model.named_parameters()
        return {f"the change of {name}": each.detach().cpu() - before[name] for name, each in after if each.ndim > 1}

    found = changes(_small(machine, "llama31", asked), backend)
    expected = changes(_small(machine, "llama31", {}), reference)
    return largest_error(found, expected, _STEP_TOLERANCES[backend.precision])
