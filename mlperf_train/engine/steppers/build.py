"""Build the model and the stepper that a layout needs. `run`, `bench` and `doctor` all start here."""

import torch

from mlperf_train.backends.base import Backend
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.bucketed import ShardedAdamWStepper, ShardedLambStepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.engine.steppers.deepspeed import DeepSpeedStepper
from mlperf_train.engine.steppers.fsdp import FsdpStepper
from mlperf_train.engine.steppers.local_modules import LocalModulesStepper
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.engine.steppers.sharded_optimizer import ShardedOptimizerStepper
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.splittable import Splittable
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World


def build_stepper(benchmark: Benchmark, backend: Backend, world: World, mesh: Mesh, seed: int = 0) -> Stepper:
    """Every rank passes the same `seed`, so that all draw the same starting weights."""
    layout = mesh.layout
    benchmark.adapt_to_kernels(backend.kernels)
    torch.manual_seed(seed)
    if benchmark.has_local_modules:
        return LocalModulesStepper(benchmark, backend, world)
    if not (layout.zero_stage or layout.divides_model):
        return DataParallelStepper(benchmark, backend, world)
    if not isinstance(benchmark, Splittable):  # Its settings allow no layout but SHARDING=optimizer.
        kind = ShardedLambStepper if benchmark.settings.trains_with_lamb else ShardedAdamWStepper
        return kind(benchmark, backend, world, mesh)
    if errors := benchmark.layout_errors(layout):
        raise InputError("; ".join(errors))
    if layout.zero_stage:
        return DeepSpeedStepper(benchmark, backend, world, mesh)
    if layout.sharding == "optimizer":
        return ShardedOptimizerStepper(benchmark, backend, world, mesh)
    return (FsdpStepper if layout.uses_fsdp else MeshStepper)(benchmark, backend, world, mesh)
