"""The stepper that a layout needs."""

from typing import Any

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.engine.steppers.deepspeed import DeepSpeedStepper
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World


def build_stepper(benchmark: Benchmark[Any, Any], backend: Backend, world: World, mesh: Mesh) -> Stepper:
    layout = mesh.layout
    if not (layout.zero_stage or layout.divides_model):
        return DataParallelStepper(benchmark, backend, world)
    assert isinstance(benchmark, LlamaBenchmark)  # The settings of the others refuse such a layout.
    if layout.zero_stage:
        return DeepSpeedStepper(benchmark, backend, world, layout.zero_stage)
    return MeshStepper(benchmark, backend, world, mesh)
