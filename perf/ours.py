"""Our training step, exactly as the engine runs it, on random weights."""

from collections.abc import Callable
from itertools import cycle

import torch
from cases import BATCHES, Case, half_filled_samples

from mlperf_train.backends.select import open_backend
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.config.load import load_config
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World


def build_step(case: Case, device: str, variant: str) -> tuple[Callable[[], torch.Tensor], float]:
    """Return the step function and the FLOPs per sample."""
    size = [f"{'MINIBS' if 'llama' in case.benchmark else 'BATCHSIZE'}={case.batch}"] * (case.config == case.benchmark)
    parsed = load_config(case.config, None, [f"DEVICE={device}", *size]).settings.on_one_device()
    inputs = {"shape": case.shape} if case.shape else {}
    inputs |= {"length": case.length} if case.benchmark == "llama_lora" else {}
    backend, benchmark = open_backend(parsed, Placement()), synthetic_benchmark(parsed, 1)[0].variant(parsed, **inputs)
    stepper, batching = build_stepper(benchmark, backend, World(), Mesh(parsed.layout(1))), benchmark.batching
    assert batching.global_size == case.batch, "the peers must get the config's batch"
    if case.benchmark == "bert" and not benchmark.inputs.rows:
        batches = [benchmark.collate(half_filled_samples(case, seed), None) for seed in range(BATCHES)]
    else:
        batches = [benchmark.synthetic_batch(batching.micro, torch.Generator().manual_seed(s)) for s in range(BATCHES)]
    if backend.pins_memory:
        batches = [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
    stream = cycle(batches)

    def step() -> torch.Tensor:
        return stepper.step([next(stream) for _ in range(batching.accumulation)], 1e-4)

    return step, estimator_of(benchmark).flops_per_sample(batches)
