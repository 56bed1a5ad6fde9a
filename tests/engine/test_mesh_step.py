"""A step on a mesh never makes the host wait for its device."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.benchmarks.llm.weights import StartingWeights
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.interface.metric import RatioOfSums
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.mesh import build_mesh
from mlperf_train.parallel.placement import Placement
from tests.support.fake_ranks import fake_rank
from tests.support.helpers import make_benchmark


class Crossings(TorchDispatchMode):
    """Notes each operator that has tensors both on the host and on the device, or reads a value from the device."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        devices = {each.device.type for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)}
        reads = operator is torch.ops.aten._local_scalar_dense.default and devices != {"cpu"}
        if reads or len(devices) > 1:
            self.found.append(operator)
        return result


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_a_rank_that_owns_no_weights_copies_nothing_from_the_host(tiny, monkeypatch, device, counted):
    """Without a GPU, fake CUDA tensors have no backward pass. Meta tensors have one, but no fused Adam or autocast."""
    benchmark = make_benchmark("llama_lora", tiny["llama_lora"] | {"CP": 2, "DGXNGPU": 4}, replicas=2)
    backend, crossings = CpuBackend(benchmark.settings, Placement()), Crossings()
    backend.device, backend.kernels = torch.device(device), Kernels()
    monkeypatch.setattr(StartingWeights, "_fill", lambda *_: None)
    monkeypatch.setattr(RatioOfSums, "compute", lambda metric, _: metric._totals)  # It ends by reading the result.
    # Module.to swaps fake parameters in place, and would refuse because the fake mode remembers them.
    monkeypatch.setattr(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda _: []))
    if device == "cuda":
        monkeypatch.setattr(torch.Tensor, "backward", lambda *_: None)
    else:
        monkeypatch.setattr(benchmark, "build_optimizer", torch.optim.SGD)
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with fake_rank(1, 4) as world:
        mesh = build_mesh(benchmark.settings.layout(4), 1, "cpu")
        with FakeTensorMode(allow_non_fake_inputs=True):
            stepper = MeshStepper(benchmark, backend, world, mesh)
            for parameter in stepper.optimizer.param_groups[0]["params"]:
                parameter.grad = torch.zeros_like(parameter)
            tokens, real = (torch.ones(size, dtype=kind, device=device) for size, kind in (((2, 24), int), (2, bool)))
            batch = {"tokens": tokens, "labels": tokens, "real": real} | ({"counted": real} if counted else {})
            with crossings:
                results = stepper.step([batch, batch], 0.1), stepper.evaluate(iter([batch]))
    assert mesh.weight_replicas.index == 1 and {result.device.type for result in results} == {device}
    assert crossings.found == []
