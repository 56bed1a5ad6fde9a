"""Compile, tune and allocate on synthetic batches, and then restore all training state."""

import torch

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch, all_real
from mlperf_train.data.order import evaluation_size
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.interface.benchmark import Benchmark


def warm_up(benchmark: Benchmark, stepper: Stepper, backend: Backend, evaluates: bool = True) -> None:
    matmuls = backend.kernels.matmuls
    matmuls.verify(backend.device)
    if not benchmark.settings.warmup_train_steps:
        return
    with stepper.discard_updates():
        if matmuls.switch_step:
            with matmuls.rehearsing_switch():
                _run_each_shape(benchmark, stepper, backend, evaluates)
        _run_each_shape(benchmark, stepper, backend, evaluates)
    matmuls.reset()


def _run_each_shape(benchmark: Benchmark, stepper: Stepper, backend: Backend, evaluates: bool) -> None:
    settings, batching, generator = benchmark.settings, benchmark.batching, torch.Generator().manual_seed(0)

    def each_shape(size: int, training: bool = True) -> list[Batch]:
        return [all_real(batch, size) for batch in benchmark.warm_up_batches(size, generator, training)]

    # A CUDA or Gaudi graph holds a whole step. Otherwise a first and a last micro-batch cover every code path.
    whole = settings.cuda_graphs or backend.compiles_every_shape
    micro_batches = batching.accumulation if whole else min(2, batching.accumulation)
    for step in range(max(settings.warmup_train_steps, backend.min_warm_up_steps if whole else 0)):
        for batch in each_shape(batching.micro):
            stepper.step([batch] * micro_batches, benchmark.learning_rate(step))
    if evaluates:
        size = evaluation_size(len(benchmark.inputs.evaluation), batching)
        batches = each_shape(size, training=False)
        if backend.compiles_every_shape:
            count = -(-len(benchmark.inputs.evaluation) // (size * batching.replicas))
            batches += batches[:1] * (count - len(batches))
        stepper.evaluate(iter(batches))
