"""Our training step, exactly as the engine takes it, on random weights."""

from collections.abc import Callable, Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from cases import BATCHES, Case, half_filled_samples

from mlperf_train.backends import open_backend
from mlperf_train.benchmark import Benchmark
from mlperf_train.benchmarks.bert.benchmark import BertBenchmark, BertInputs
from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.benchmarks.llama_lora.benchmark import LlamaLoraBenchmark, LlamaLoraInputs
from mlperf_train.benchmarks.llama_lora.settings import LlamaLoraSettings
from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark, ResNetInputs
from mlperf_train.benchmarks.resnet.settings import ResNetSettings
from mlperf_train.data.split import Split
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.steppers.torch_stepper import TorchStepper
from mlperf_train.weights.checkpoint import Checkpoint, Part


class RandomWeights(Checkpoint):
    @torch.no_grad()
    def load_parts(self, parts: Iterable[Part]) -> None:
        for name, _, tensor in parts:
            tensor.normal_(mean=float(name.lower().endswith("norm.weight")), std=0.02)


def build_step(case: Case, device: str) -> Callable[[], torch.Tensor]:
    backend, benchmark = open_backend(device, Placement()), _benchmark(case)
    benchmark.fit_to(backend.kernels)
    stepper = TorchStepper(benchmark, backend, World())
    if case.benchmark == "bert":
        batches = [benchmark.collate(half_filled_samples(case, seed), None) for seed in range(BATCHES)]
    else:
        batches = [benchmark.synthetic_batch(case.batch, torch.Generator().manual_seed(s)) for s in range(BATCHES)]
    if backend.pins_memory:
        batches = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
    stream = cycle(batches)
    return lambda: stepper.step([next(stream)], 1e-4)


def _benchmark(case: Case) -> Benchmark[Any, Any]:
    no_data, weights = (Split([]), Split([])), RandomWeights(Path(), [])
    if case.benchmark == "resnet":
        return ResNetBenchmark(ResNetSettings(batchsize=case.batch), ResNetInputs(*no_data, [""] * 1000), 1)
    if case.benchmark == "bert":
        return BertBenchmark(BertSettings(batchsize=case.batch), BertInputs(*no_data, weights, case.shape), 1)
    settings = LlamaLoraSettings(minibs=case.batch, mbs=case.batch, recompute=case.recompute)
    return LlamaLoraBenchmark(settings, LlamaLoraInputs(*no_data, case.length, weights, case.shape), 1)
