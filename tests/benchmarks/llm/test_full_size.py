"""Compare `plan`'s memory estimate with the real training step at full width, traced with fake tensors.

The tests use fewer layers and micro-batches than the configs, to save time.
"""

import weakref
from functools import partial

import pytest
import torch
from torch._inductor.compile_fx import compile_fx
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlperf_train.benchmarks.llm.memory import llama_memory
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.benchmarks.llm.weights import Adapters, LlamaSpec
from mlperf_train.commands.plan.precision import planned_precision
from mlperf_train.config.registry import estimator_of
from mlperf_train.data.order import Batching
from mlperf_train.parallel.layout import Layout
from tests.support.fake_ranks import assumed, fake_steps
from tests.support.helpers import load_llama, settings_of


class Tracer(TorchDispatchMode):
    """Follows the bytes of every storage that an operator returns, until it is freed."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak, self.paused = {}, 0, 0, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor dispatches again on its local shards.
        if operator is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # The real operator returns its input, but the fake one copies it.
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu" and not self.paused:
                self.record(tensor.untyped_storage())
        return result

    def record(self, storage):
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key):
        self.live -= self.sizes.pop(key)


def estimated_gib(benchmark, layout):
    return estimator_of(benchmark).memory(layout, planned_precision(benchmark.settings, None)).gib


def traced_gib(benchmark, layout, stage, monkeypatch):
    """The peak of two steps on the first rank of a pipeline stage. Only the second starts with Adam's moments."""
    rank = next(rank for rank in range(layout.world_size) if layout.index("pp", rank) == stage)
    tracer, resize, infer = Tracer(), torch.UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

    def traced_resize(storage, size):  # FSDP frees gathered weights by resizing their storage.
        resize(storage, size)
        tracer.record(storage)

    def untraced_inference(*arguments):  # DTensor finds a result's shape by running the operator on whole tensors.
        with monkeypatch.context() as pause:
            pause.setattr(tracer, "paused", True)
            return infer(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "resize_", traced_resize)
        patch.setattr(ShardingPropagator, "_propagate_tensor_meta_non_cached", untraced_inference)
        with fake_steps(benchmark, layout, rank, tracer) as step:
            step()
            loss = step()
    assert loss.shape == ()
    return tracer.peak / 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "layers", "stages"),
    [
        ("llama_lora/GB200x72", {}, 8, [0]),
        (
            "llama31/GB200x512_405b",
            {"INTERLEAVED_PIPELINE": 2, "MINIBS": 16, "FP8": 0, "TP_COMM_OVERLAP": 0},
            16,
            [0, 7],
        ),
        ("llama_lora", {"DGXNGPU": 8, "TP": 4}, 4, [0]),
        ("llama_lora", {"DGXNGPU": 8, "SHARDING": "fsdp", "RECOMPUTE": 1}, 4, [0]),
        ("llama31", {"DGXNGPU": 8, "SHARDING": "fsdp", "MINIBS": 1}, 4, [0]),
        ("llama31/DGXH100_8b", {}, 4, [0]),
        ("llama31", {"DGXNGPU": 1, "MINIBS": 2}, 4, [0]),
        ("llama_lora/B200x1", {"MINIBS": 1}, 4, [0]),
        ("llama_lora", {"FP8": 1, "FP8_ACT": 1}, 4, [0]),
        ("llama_lora", {"DGXNGPU": 8, "SHARDING": "fsdp", "FP8": 1}, 4, [0]),
        ("llama31", {"DGXNGPU": 1, "MINIBS": 2, "FP8": 1}, 4, [0]),
        ("bert", {"BATCHSIZE": 96, "GRADIENT_STEPS": 2, "DROPOUT": 0}, 8, [0]),
        ("bert", {"BATCHSIZE": 96, "GRADIENT_STEPS": 2, "DROPOUT": 0, "FP8": 1}, 8, [0]),
    ],
)
def test_the_estimate_is_within_15_percent_of_a_traced_step(name, settings, layers, stages, monkeypatch):
    benchmark, layout = assumed(name, settings, layers)
    traced = max(traced_gib(benchmark, layout, stage, monkeypatch) for stage in stages)
    assert estimated_gib(benchmark, layout) == pytest.approx(traced, rel=0.15)


class Partitioned(BaseException):
    """Ends the compilation once inductor has chosen what the forward pass keeps."""


def stop_at_the_forward_graph(graph, *_, **__):
    *_, output = graph.graph.nodes
    raise Partitioned(*(node.meta["val"] for node in output.args[0] if node is not None))


NARROW_70B = LlamaShape(1, 256, 8, 1, 32, 896, 64)  # 70B's proportions, at a 32nd of its width.


@torch._inductor.config.patch(force_disable_caches=True)
def kept_by_a_compiled_block(spec, precision):
    model = load_llama(spec, precision.kernels.matmuls, torch.bfloat16)
    torch.compiler.reset()
    model.blocks[0].compile(backend=partial(compile_fx, inner_compile=stop_at_the_forward_graph), fullgraph=True)
    x, angles = torch.randn(48, 256, dtype=torch.bfloat16, requires_grad=True), torch.ones(48, 1, 16)
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(Partitioned) as partitioned:
        model.blocks[0](x, angles, angles)
    storages = {tensor.untyped_storage() for tensor in partitioned.value.args if spec.length in tensor.shape}
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapters", "fp8_activations", "most_spare"), [(Adapters(16, 32, 0.1), True, 0.05), (None, False, 0.3)]
)
def test_a_compiled_block_keeps_what_the_estimate_counts(adapters, fp8_activations, most_spare):
    """The compiler may cast a trained matrix's input again, or keep it."""
    spec = LlamaSpec(NARROW_70B, 48, False, None, adapters, fp8_activations)
    # With so many rows, the peak is in the step.
    precision, rows = planned_precision(settings_of("llama31", {"FP8": 1}), None), 64
    estimate = llama_memory(spec, Batching(rows, rows, rows, 1), precision, Layout()).activations / rows
    assert 0.95 < estimate / kept_by_a_compiled_block(spec, precision) < 1 + most_spare


@pytest.mark.slow
def test_a_recomputed_block_in_fp8_keeps_little_but_its_input():
    spec, settings = LlamaSpec(NARROW_70B, 48, True, None, None, True), settings_of("llama31", {"FP8": 1})
    input_and_output = 2 * 48 * 256 * 2
    assert kept_by_a_compiled_block(spec, planned_precision(settings, None)) < 1.2 * input_and_output
