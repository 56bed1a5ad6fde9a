"""Test torch's FP8 path, which runs on a CPU as it does on a GPU, and that blocks compile as one graph."""

from functools import partialmethod

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from mlperf_train.benchmarks.llm.model import Linear
from mlperf_train.errors import InputError
from mlperf_train.ops.fp8 import E4M3, E5M2, SwigluFromFp8, TorchMatmuls, swiglu
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.model_shard import ModelShard
from tests.support.helpers import FP8_FAMILIES, NO_DROPOUT, make_benchmark, make_stepper, relative_error, settings_of

FP8 = {"FP8": 1}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.formats = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._scaled_mm.default:
            left, right = args[:2]
            assert left.is_contiguous() and right.T.is_contiguous()  # A GPU accepts only this layout.
            self.formats.append((left.dtype, right.dtype))
        return function(*args, **(kwargs or {}))


def new_matmul():
    return TorchMatmuls(settings_of("llama31", FP8), torch.float32).new(48, 32)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_a_product_and_its_gradients_are_near_fp32_at_any_magnitude(size):
    torch.manual_seed(0)
    inputs = [(size * torch.randn(shape)).requires_grad_() for shape in ((64, 48), (32, 48))]
    inputs.append((size**2 * torch.randn(32)).requires_grad_())
    upstream = torch.randn(64, 32) / size
    with Products() as products:
        found = new_matmul()(*inputs)
        found = [found, *torch.autograd.grad(found, inputs, upstream)]
    expected = F.linear(*inputs)
    errors = list(map(relative_error, found, [expected, *torch.autograd.grad(expected, inputs, upstream)]))
    assert products.formats == [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E4M3)]
    assert 0.02 < errors[0] < 0.045 and max(errors[1:3]) < 0.075 and errors[3] < 1e-6


def test_zeros_stay_zeros_and_an_infinity_is_not_hidden():
    rows, weight = torch.zeros(16, 48), torch.randn(32, 48)
    assert not new_matmul()(rows, weight).any()
    rows[3, 3] = torch.inf
    assert not new_matmul()(rows, weight).isfinite().all()


def test_a_stored_weight_gives_the_same_product_and_keeps_no_rows():
    rows, weight = torch.randn(16, 48, requires_grad=True), torch.nn.Parameter(torch.randn(32, 48), False)
    matmul, saved = new_matmul(), []
    stored = matmul.store(weight)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        assert torch.equal(matmul(rows, stored), new_matmul()(rows, weight))
    assert stored.dtype == E4M3 and rows.shape not in saved and not matmul.state_dict()


def test_swiglu_keeps_one_byte_for_each_value():
    gate_up, saved = torch.randn(64, 96).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        found = SwigluFromFp8.apply(gate_up)
    assert torch.equal(found, swiglu(gate_up)) and saved == [gate_up.numel()]
    gradients = (torch.autograd.grad(y.square().sum(), gate_up)[0] for y in (found, swiglu(gate_up)))
    assert relative_error(*gradients) < 0.05
    huge = torch.full((1, 2), 1000.0, requires_grad=True)  # A plain cast would give NaN.
    assert torch.autograd.grad(SwigluFromFp8.apply(huge), huge)[0].isfinite().all()


@pytest.mark.parametrize("family", FP8_FAMILIES)
def test_a_run_multiplies_in_fp8_and_follows_fp32(aligned, train, family):
    settings = aligned[family] | NO_DROPOUT[family]
    with Products() as products:
        fp8 = train(family, settings | FP8 | {"FP8_ACT": 1})
    fp32 = train(family, settings)
    assert fp8.curve() == pytest.approx(fp32.curve(), abs=0.06) and fp8.curve() != fp32.curve()
    assert set(products.formats) == {(E4M3, E4M3), (E5M2, E4M3)}
    assert fp8.log().value("lowest_numerical_precision_in_linear") == "fp8"
    assert fp8.log().value("low_precision_provider") == "torch, current scaling"


def test_lora_holds_its_base_in_fp8_and_saves_its_adapters(aligned, train, tmp_path):
    model = make_stepper(make_benchmark("llama_lora", aligned["llama_lora"] | FP8)).model
    named = [pair for block in model.blocks for pair in block.named_parameters()]
    base = [parameter for name, parameter in named if parameter.ndim == 2 and "lora" not in name]
    assert len(base) == 4 * len(model.blocks) and {parameter.dtype for parameter in base} == {E4M3}
    train("llama_lora", aligned["llama_lora"] | FP8 | {"SAVE_DIR": tmp_path / "saved"})
    assert (tmp_path / "saved/adapter_model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama31", {"FFN_SIZE": 40}, ["multiples of 16", "40"]),
        ("llama31", {"SEQ_LENGTH": 24}, ["row's length", "multiples of 16", "24"]),
        ("llama31", {"FP8_RECIPE": "delayed"}, ["FP8_RECIPE=delayed", "Transformer Engine"]),
        ("llama31", {"FP4": 1}, ["FP4=1", "Transformer Engine"]),
        ("llama31", {"CUDA_GRAPHS": 1}, ["CUDA_GRAPHS=1", "DEVICE=cuda"]),
        ("llama31", {"CUDA_GRAPHS": 1, "SHARDING": "zero3"}, ["CUDA_GRAPHS=1", "SHARDING=zero3"]),
        ("resnet", {}, ["FP8=1", "resnet"]),
    ],
)
def test_unsupported_settings_are_rejected_before_timing_starts(aligned, train, family, settings, words):
    train(family, aligned[family] | FP8 | settings).assert_refused(*words)


def test_graphs_are_refused_for_a_mix_of_sizes(aligned):
    benchmark = make_benchmark("bert", aligned["bert"] | {"CUDA_GRAPHS": 1, "GRADIENT_STEPS": 2})
    with pytest.raises(InputError, match="needs packed rows"):
        benchmark.adapt_to_kernels(Kernels())


def test_a_row_count_that_a_gpu_would_reject_is_rejected_on_a_cpu():
    product = new_matmul()(torch.randn(24, 48), torch.randn(32, 48, requires_grad=True))
    with pytest.raises(InputError, match="multiples of 16"):
        product.sum().backward()


def test_fp8_act_alone_changes_nothing(aligned, train):
    assert train("llama31", aligned["llama31"] | {"FP8_ACT": 1}).curve() == train("llama31", aligned["llama31"]).curve()


def test_a_memory_saving_adapter_drops_out_like_a_plain_one():
    linear, outputs = Linear(64, 8, "outputs", Kernels(), ModelShard()).requires_grad_(False), []
    linear.add_adapter(4, 8, 0.25, saves_memory=False)
    for parameter in linear.parameters():
        torch.nn.init.normal_(parameter)
    for linear.saves_memory in (False, True):
        torch.manual_seed(0)
        outputs.append(linear(torch.randn(16, 64)))
    assert relative_error(*outputs) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("resnet", {}),
        ("bert", {}),
        ("bert", FP8),
        ("llama31", FP8),
        ("llama_lora", FP8 | {"RECOMPUTE": 1}),
        ("llama_lora", FP8 | {"FP8_ACT": 1}),
    ],
)
def test_blocks_are_one_graph_each_and_none_compiles_on_the_clock(
    aligned, train, on_marker, monkeypatch, family, settings
):
    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend="aot_eager"))
    settings, counters = aligned[family] | NO_DROPOUT[family] | settings, torch._dynamo.utils.counters
    plain = train(family, settings)
    counters.clear()
    on_marker("run_start", lambda: torch.compiler.set_stance("fail_on_recompile"))
    try:
        compiled = train(family, settings | {"COMPILE": 1})
    finally:
        torch.compiler.set_stance("default")
    assert compiled.curve() == pytest.approx(plain.curve(), abs=0.03), compiled.err
    assert not counters["graph_break"] and 2 <= counters["stats"]["unique_graphs"] <= 6


@pytest.mark.parametrize("name", ["FP8_HEAD", "FP8_ATTENTION"])
def test_bert_rejects_the_fp8_options_of_the_llamas(aligned, train, name):
    train("bert", aligned["bert"] | FP8 | {name: 1}).assert_refused(f"{name}=1 is not available for bert")
