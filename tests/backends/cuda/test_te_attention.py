"""Test FP8 attention on Transformer Engine's Python source, and on the full library if installed."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from mlperf_train.backends.cuda.matmuls import choose_matmuls
from mlperf_train.backends.cuda.te_attention import TeAttentions
from mlperf_train.commands.doctor.checks import Machine
from mlperf_train.commands.doctor.precisions import precision_checks
from mlperf_train.errors import InputError
from mlperf_train.ops.fp8 import E4M3, E5M2
from mlperf_train.parallel.placement import Placement
from tests.backends.cuda import test_transformer_engine as shared
from tests.backends.cuda.test_transformer_engine import BLACKWELL, HOPPER, RECIPES, TE, curve, real_provider
from tests.support import te_kernels
from tests.support.helpers import relative_error, settings_of
from tests.support.ranks import run_ranks

wheel, on, models = shared.wheel, shared.on, shared.models
ATTENTION = {"FP8": 1, "FP8_ATTENTION": 1}
BOTH_PASSES = {("forward", E4M3, E4M3, E4M3), ("backward", E4M3, E4M3, E4M3, E4M3, E5M2)}


def attention_errors(provider, device):
    """Compare with torch's attention, for gradients so small that they underflow until the scales are updated."""
    torch.manual_seed(0)
    qkv = torch.randn(2, 128, 8, 128, device=device).bfloat16().requires_grad_()
    upstream = torch.randn(2, 128, 4, 128, device=device) / 1e8
    attention, matmul = provider.new_attention(128), provider.new(128, 128)
    ones = torch.ones(128, 128, device=device, requires_grad=True)
    for _ in range(4):
        with torch.autocast(device, torch.bfloat16), provider.forward_pass():
            # As in a block, a matmul comes first. Its backward pass updates the scales.
            output = attention(*(qkv + 0 * matmul(ones, ones).mean()).split([4, 2, 2], dim=2))
        gradient = torch.autograd.grad(output, [qkv, ones], upstream.bfloat16())[0]
    parts = qkv.float().transpose(1, 2).split([4, 2, 2], dim=1)
    exact = F.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True).transpose(1, 2)
    found, expected = (each.split([4, 2, 2], dim=2) for each in (gradient, *torch.autograd.grad(exact, qkv, upstream)))
    return list(map(relative_error, (output, *found), (exact, *expected)))


def doctors_verdict(name, device):
    [check] = (each for each in precision_checks(Machine({"DEVICE": device}, Placement())) if name in each.name)
    measured = check.run()
    return measured.error < measured.tolerance


@pytest.mark.parametrize("recipe", RECIPES)
def test_both_passes_are_in_fp8_beside_any_recipe(on, recipe):
    settings, capability, *_ = RECIPES[recipe]
    on(capability)
    provider = choose_matmuls(settings_of("llama31", settings | {"FP8_ATTENTION": 1}), capability)
    assert all(0.02 < error < 0.2 for error in attention_errors(provider, "cpu"))
    assert set(te_kernels.attentions) == BOTH_PASSES


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama_lora", "llama31"])
def test_a_run_follows_bf16_attention_with_or_without_recomputation(on, train, models, name):
    on(BLACKWELL)
    settings = models[name] | TE | {"FP8_RECIPE": "current"}
    plain, result = train(name, settings), train(name, settings | ATTENTION)
    assert curve(result) != curve(plain) and curve(result) == pytest.approx(curve(plain), rel=0.05)
    assert [each.log().value("lowest_numerical_precision_in_attn") for each in (plain, result)] == ["bfloat16", "fp8"]
    assert curve(train(name, settings | ATTENTION | {"RECOMPUTE": 1})) == pytest.approx(curve(result), rel=0.005)


@pytest.mark.slow
def test_the_warm_up_leaves_no_scales_behind(on, train, models, monkeypatch):
    on(BLACKWELL)
    settings = models["llama31"] | ATTENTION
    cold = curve(train("llama31", settings | {"WARMUP_TRAIN_STEPS": 0}))
    assert curve(train("llama31", settings)) == cold
    monkeypatch.setattr(TeAttentions, "reset", lambda _: None)
    assert curve(train("llama31", settings)) != cold


@pytest.mark.slow
def test_the_layers_share_their_graphs_and_none_compiles_on_the_clock(on, train, models, monkeypatch, on_marker):
    on(BLACKWELL)
    settings, graphs = models["llama31"] | ATTENTION | {"FP4": 1, "FP4_STEPS": 2, "FP8_HEAD": 1}, []

    def record(graph, _):
        graphs.append((torch.is_grad_enabled(), graph.code))
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record))
    on_marker("run_start", lambda: graphs.append("clock"))
    assert train("llama31", settings | {"COMPILE": 1}).log().value("matmul_switch") == "fp8"
    assert graphs.pop() == "clock"
    assert sum(training and "silu" in code for training, code in graphs) == 1
    assert sum(training and "torch.cat" in code for training, code in graphs) == 1  # This is RoPE.


def on_blackwell():
    shared.act_like_a_gpu(BLACKWELL, pytest.MonkeyPatch())


@pytest.mark.slow
def test_context_parallelism_with_overlap_follows_one_rank(on, train, models, tmp_path):
    on(BLACKWELL)
    settings = models["llama31"] | ATTENTION | {"FP8_RECIPE": "current", "NUM_HEADS": 4}
    split = run_ranks(2, "llama31", settings | {"CP": 2, "TP_COMM_OVERLAP": 1}, tmp_path / "cp", before=on_blackwell)
    assert curve(split) == pytest.approx(curve(train("llama31", settings)), rel=0.02)


def test_inputs_and_gradients_that_are_still_in_flight_are_awaited(on):
    on(HOPPER)
    attention, ones = (
        choose_matmuls(settings_of("llama31", ATTENTION), HOPPER).new_attention(128),
        torch.ones(1, 16, 1, 128).bfloat16(),
    )
    value = AsyncCollectiveTensor(ones.clone()).requires_grad_()
    attention(ones, ones, value).backward(AsyncCollectiveTensor(ones.clone()))
    assert value.grad.sum().item() == pytest.approx(ones.numel(), rel=0.1)


def test_what_would_not_run_in_fp8_stops_before_the_clock(on, train, models, monkeypatch):
    on(HOPPER)
    settings = models["llama31"] | ATTENTION | {"WARMUP_TRAIN_STEPS": 0}
    train("llama31", settings).assert_refused("cannot run attention in FP8", "size 64", "FP8_ATTENTION=0")
    for name, value in {"NVTE_FP8_DPA_BWD": "0", "NVTE_DPA_FP8_RECIPE": "F16"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            train("llama31", settings).assert_refused(f"{name}={value}")


@pytest.mark.parametrize("causal", [True, False])
def test_a_kernel_in_bf16_or_with_another_mask_is_caught(on, monkeypatch, causal):
    def forward(_, *parts):
        exact = F.scaled_dot_product_attention(*(p.transpose(1, 2) for p in parts), is_causal=causal, enable_gqa=True)
        return exact.transpose(1, 2).flatten(2)

    on(HOPPER)
    provider = choose_matmuls(settings_of("llama31", ATTENTION), HOPPER)
    monkeypatch.setattr(sys.modules["transformer_engine.pytorch"].DotProductAttention, "forward", forward)
    provider.new_attention(128)
    with pytest.raises(InputError, match="differs from fp32"):
        provider.verify(torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "capability", "words"),
    [
        ({}, (8, 9), "FP8_ATTENTION=1 needs compute capability 9 to 11"),
        ({}, (12, 0), "has 12.0"),
        ({"FP8_PROVIDER": "torch"}, HOPPER, "FP8_ATTENTION=1 needs Transformer Engine"),
        ({}, HOPPER, "Transformer Engine is not installed"),
    ],
)
def test_what_a_gpu_or_a_provider_lacks_is_refused(wheel, settings, capability, words):
    with pytest.raises(InputError, match=words):
        choose_matmuls(settings_of("llama31", ATTENTION | settings), capability)


def test_a_cpu_refuses_it_unless_fp8_is_off(aligned, train):
    train("llama31", aligned["llama31"] | ATTENTION).assert_refused("FP8_ATTENTION=1", "Transformer Engine")
    result = train("llama31", aligned["llama31"] | ATTENTION | {"FP8": 0})
    assert result.log().value("lowest_numerical_precision_in_attn") == "fp32"


def test_doctor_fails_if_the_backward_scales_are_never_updated(on, monkeypatch):
    on(HOPPER)
    assert doctors_verdict("FP8_ATTENTION", "cpu")
    monkeypatch.setattr("transformer_engine.pytorch.module.linear.check_fp8_reduce_and_update", lambda: False)
    assert not doctors_verdict("FP8_ATTENTION", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_attention_on_a_gpu(recipe):
    provider = real_provider(RECIPES[recipe][0] | {"FP8_ATTENTION": 1})
    assert all(0.02 < error < 0.2 for error in attention_errors(provider, "cuda"))
    assert doctors_verdict("FP8_ATTENTION", "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [0, 1])
def test_a_run_with_fp8_attention_on_a_gpu(train, request, recompute):
    real_provider(ATTENTION)
    one_head = {"DEVICE": "cuda", "NUM_HEADS": 1, "NUM_KV_HEADS": 1, "RECOMPUTE": recompute}
    settings = request.getfixturevalue("models")["llama31"] | one_head
    expected = curve(train("llama31", settings | {"COMPILE": 0}))
    found = curve(train("llama31", settings | ATTENTION | {"FP8_HEAD": 1}))
    assert found != expected and found == pytest.approx(expected, rel=0.08)
