"""One rank of a job of any size, whose collectives do nothing and whose tensors have no values."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401  torch 2.9 fakes none without it.
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.benchmarks.llm.weights import StartingWeights
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.commands.plan.precision import planned_precision
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.mesh import build_mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.weights.checkpoint import Checkpoint
from tests.support.helpers import settings_of


@contextmanager
def fake_rank(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield World(Placement(rank=rank, size=size))
    finally:
        dist.destroy_process_group()


class Bf16Backend(CpuBackend):
    """An accelerator's precision on the host, since fake CUDA tensors cannot run backward without a GPU."""

    compute_dtype = torch.bfloat16
    compiles = False

    def __init__(self, precision):
        self.device, self.kernels = torch.device("cpu"), Kernels(precision.kernels.matmuls)
        self.kernels.max_logits = precision.kernels.max_logits

    def fuse_optimizer(self, optimizer):
        return optimizer

    def autocast(self):
        return torch.autocast("cpu", self.compute_dtype)


def assumed(name, settings, layers=None):
    """Return the uncompiled benchmark that `plan` assumes, cut to any `layers`, and its layout."""
    settings = settings_of(name, settings | {"COMPILE": 0})
    layout = settings.layout(settings.dgxnnodes * settings.dgxngpu)
    whole = Assumed(settings, layout.dp).benchmark
    return whole.variant(shape=replace(whole.inputs.shape, layers=layers or whole.inputs.shape.layers)), layout


class _KeepsBuckets:
    """Wraps DDP's reducer, which would read the values of a fake tensor to rebuild its buckets."""

    def __init__(self, reducer):
        self._reducer = reducer

    def __getattr__(self, name):
        return bool if name == "_rebuild_buckets" else getattr(self._reducer, name)


def _all_reduce_in_python(_, bucket):
    """DDP's own all-reduce needs a future, which a fake collective does not return."""
    dist.all_reduce(bucket.buffer())
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


@contextmanager
def fake_steps(benchmark, layout, rank, watcher):
    """Build the real stepper of one rank, and yield a function that takes a step. `watcher` sees every operator."""
    with (
        fake_rank(rank, layout.world_size) as world,
        patch.object(StartingWeights, "_fill", lambda *_: None),
        patch.object(Checkpoint, "load", lambda *_: None),
        # Module.to swaps fake parameters in place, and would refuse because the fake mode remembers them.
        patch.object(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda _: [])),
    ):
        mesh, backend = build_mesh(layout, rank, "cpu"), Bf16Backend(planned_precision(benchmark.settings, None))
        benchmark.adapt_to_kernels(backend.kernels)
        batch = next(benchmark.warm_up_batches(benchmark.batching.micro, torch.Generator()))
        with FakeTensorMode(allow_non_fake_inputs=True), watcher:
            stepper = build_stepper(benchmark, backend, world, mesh)
            if ddp := getattr(stepper, "_replicated", None):
                ddp.register_comm_hook(None, _all_reduce_in_python)
                ddp.reducer = _KeepsBuckets(ddp.reducer)
            yield lambda count=benchmark.batching.accumulation: stepper.step([batch] * count, 1e-4)
