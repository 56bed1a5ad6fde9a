"""Check that compute runs between the start of a collective and its wait. One rank uses a fake process group.

tests/system/test_layouts.py checks that the results are correct.
"""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._inductor.graph import GraphLowering
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.llm.model import Block, Llama, LlamaShape
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.errors import InputError
from mlperf_train.ops.fp8 import cast_both_ways
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel import gradient_all_reduce
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.mesh import build_mesh
from mlperf_train.parallel.model_shard import Axis, ModelShard
from mlperf_train.parallel.overlap import overlapped
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from tests.support.helpers import make_benchmark

KINDS = {"all_gather_into_tensor": "gather", "reduce_scatter_tensor": "scatter", "all_to_all_single": "all_to_all"}
COMPUTE = re.compile(r"mm$|_scaled_dot_product")


@pytest.fixture(autouse=True)
def four_ranks():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    with torch._inductor.config.patch(reorder_for_peak_memory=True):  # The patch restores the option for other tests.
        yield
    dist.destroy_process_group()


class Order(TorchDispatchMode):
    """Records each operator's name and, for a collective, the address of its buffer."""

    def __init__(self):
        super().__init__()
        self.events, self._kept = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if set(types) - {torch.Tensor}:  # An AsyncCollectiveTensor dispatches back here with plain tensors.
            return NotImplemented
        result, name = operator(*arguments, **keywords or {}), operator.overloadpacket.__name__
        self._kept.append(result)  # Otherwise an address could be reused.
        self.events.append((name, result.data_ptr() if name in (*KINDS, "wait_tensor") else None))
        return result


def overlap_counts(events):
    """Return, for each kind of collective, how many overlap with compute and how many there are."""
    counts = {}
    for start, (name, buffer) in enumerate(events):
        if name in KINDS:
            between = events[start : events.index(("wait_tensor", buffer), start)]
            some, total = counts.get(KINDS[name], (0, 0))
            counts[KINDS[name]] = some + any(COMPUTE.search(other) for other, _ in between), total + 1
    return counts


def block(overlap=True, recompute=False, traceable=True):
    shard = build_mesh(Layout(tp=2, cp=2), 0, "cpu").model_shard
    shard = overlapped(shard, heads=8, kv_heads=4, length=32, alignment=1, traceable=traceable) if overlap else shard
    inputs = torch.randn(8, 32, requires_grad=True), torch.ones(32, 1, 2), torch.ones(32, 1, 2)
    return Block(LlamaShape(1, 32, 8, 4, 4, 48), Kernels(), recompute, shard, False), inputs


def both_passes(module, inputs):
    with Order() as forward:
        loss = module(*inputs).square().sum()
    with Order() as backward:
        loss.backward()
    return overlap_counts(forward.events), overlap_counts(backward.events)


def test_all_collectives_but_the_first_gather_and_the_last_scatter_overlap_compute():
    assert both_passes(*block()) == ({"gather": (6, 8), "scatter": (6, 8), "all_to_all": (2, 5)},) * 2
    assert both_passes(*block(overlap=False)) == ({"gather": (0, 2), "scatter": (0, 2), "all_to_all": (0, 2)},) * 2


def test_each_weight_gets_one_gradient_for_all_pieces():
    module, inputs = block()
    loss = module(*inputs).square().sum()
    with Order() as backward:
        loss.backward()
    assert [name for name, _ in backward.events].count("mm") == 4 * (4 + 1)


def test_recomputation_that_stops_early_awaits_what_it_started():
    assert both_passes(*block(recompute=True))[1]["scatter"][1] == 8 + 7  # `overlap_counts` finds each wait.


def test_no_compiled_region_gets_a_collective_that_is_in_flight():
    kernels, kinds, tokens = Kernels(), [], torch.arange(32)[None]
    kernels.fp8_head, shard = cast_both_ways, build_mesh(Layout(tp=2, cp=2), 0, "cpu").model_shard
    model = Llama(LlamaShape(1, 32, 8, 4, 4, 48, 64), kernels, False, shard, splits_words=True)
    for region in (model.blocks[0], model.token_losses.chunk):
        region.register_forward_pre_hook(lambda _, inputs: kinds.append(type(inputs[-3])))
    model(tokens, tokens)[0].backward()
    assert kinds == [torch.Tensor] * 2 and model.embedding.weight.grad is not None


@pytest.mark.slow
def test_inductor_keeps_the_overlap(monkeypatch):
    """This inspects Inductor's generated code, without building or running it."""
    passes = []

    def read_instead(graph):
        lines = re.findall(
            r"(?:(\w+) = )?(?:torch\.ops\.\w+|extern_kernels)\.(\w+)[.\w]*\((\w+)", graph.codegen()[0].value
        )
        passes.append(overlap_counts([(name, first if name == "wait_tensor" else made) for made, name, first in lines]))
        outputs = [node and node.meta["val"] for node in graph.module.graph.output_node().args[0]]
        results = lambda _: [o if o is None else torch.empty_strided(o.shape, o.stride()) for o in outputs]  # noqa: E731
        return SimpleNamespace(call=results)

    monkeypatch.setattr(GraphLowering, "compile_to_module", read_instead)
    module, inputs = block()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        torch.compile(module, fullgraph=True, dynamic=False)(*inputs).sum().backward()
    torch.compiler.reset()
    assert len(passes) == 2
    for counts in passes:
        assert counts["gather"][0] >= 6 and counts["scatter"][0] >= 6 and counts["all_to_all"][0] >= 1, counts


@pytest.mark.slow
def test_no_graph_ends_with_a_collective_in_flight_where_matmuls_break_it():
    started, awaited = [], []

    def count(graph, _):
        code = "".join(module.code for module in graph.modules() if hasattr(module, "code"))
        started.append(sum(code.count(f"_c10d_functional.{kind}") for kind in KINDS))
        awaited.append(code.count("_c10d_functional.wait_tensor"))
        return graph

    module, inputs = block(traceable=False)
    for linear in (module.qkv, module.attention_output, module.gate_up, module.down):
        linear.matmul.forward = torch.compiler.disable(linear.matmul.forward)
    torch.compile(module, backend=count, dynamic=False)(*inputs)
    torch.compiler.reset()
    assert started == awaited and any(started)


def test_gradient_all_reduces_start_during_the_last_backward_pass(tiny, monkeypatch):
    monkeypatch.setattr(gradient_all_reduce, "_BUCKET_ELEMENTS", 1)
    benchmark = make_benchmark("llama31", tiny["llama31"] | {"TP": 2}, replicas=2)
    backend, mesh = open_backend(benchmark.settings, Placement()), build_mesh(Layout(dp=2, tp=2), 0, "cpu")
    stepper = MeshStepper(benchmark, backend, World(), mesh)
    with Order() as order:
        stepper.step([benchmark.synthetic_batch(2, torch.Generator())] * 2, 0.01)
    letters = {"embedding": "F", "allreduce_": "S", "mm": "m"}
    steps = "".join(letters.get(name, "") for name, _ in order.events).split("F")[1:]
    assert [step.count("S") for step in steps] == [0, len(list(stepper.stages[0].parameters()))]
    assert steps[1].count("Sm") >= 4 * 4  # One starts after each of a block's four matrices.


@pytest.mark.parametrize(("length", "alignment", "pieces"), [(8192, 128, 4), (96, 16, 2), (24, 1, 4), (12, 1, 2)])
def test_pieces_respect_the_matmuls_alignment(length, alignment, pieces):
    assert overlapped(ModelShard(Axis(2)), 8, 4, length, alignment, True).pieces == pieces


@pytest.mark.parametrize(
    ("shard", "heads", "words"),
    [
        (ModelShard(Axis(2)), (8, 4), "48 tokens"),
        (ModelShard(cp=Axis(3)), (9, 3), "3 head"),
        (ModelShard(cp=Axis(2)), (12, 6), "3 key"),
    ],
)
def test_work_that_cannot_be_cut_is_refused(shard, heads, words):
    with pytest.raises(InputError, match=words):
        overlapped(shard, *heads, 48, 16, True)
