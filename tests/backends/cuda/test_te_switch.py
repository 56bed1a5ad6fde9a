"""Test the change from NVFP4 to FP8 on Transformer Engine's Python source, and on the full library if installed."""

from itertools import groupby

import pytest
import torch

from mlperf_train.backends.cuda.matmuls import choose_matmuls
from mlperf_train.backends.cuda.transformer_engine import TeMatmuls
from tests.backends.cuda import test_transformer_engine as shared
from tests.backends.cuda.test_te_attention import doctors_verdict
from tests.backends.cuda.test_transformer_engine import BLACKWELL, RECIPES, TE, curve, real_provider
from tests.support import te_kernels
from tests.support.helpers import settings_of

wheel, on, models = shared.wheel, shared.on, shared.models
SWITCH = {"FP4": 1, "FP4_STEPS": 2}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "later"), [("llama_lora", "Float8"), ("llama31", "MXFP8"), ("bert", "MXFP8")])
def test_each_run_warms_up_both_precisions_and_switches_once(on, train, models, on_marker, name, later):
    on(BLACKWELL)
    for key in ("run_start", "matmul_switch", "run_stop"):
        on_marker(key, lambda key=key: te_kernels.products.append((None, key)))
    result = train(name, models[name] | SWITCH, "--runs", 2)
    phases = [phase for phase, _ in groupby(product[1] for product in te_kernels.products)]
    assert phases == [later, "NVFP4", "run_start", "NVFP4", "matmul_switch", later, "run_stop"] * 2, result.err
    log = result.log(1)
    assert (log.value("matmul_switch"), log.first("matmul_switch").metadata["step"]) == ("fp8", 2)
    assert log.value("lowest_numerical_precision_in_linear") == "nvfp4"
    assert "NVFP4 then" in log.value("low_precision_provider")


@pytest.mark.slow
def test_the_steps_before_the_switch_are_those_of_fp4(on, train, models, on_marker):
    on(BLACKWELL)
    on_marker("run_start", lambda: te_kernels.rounding.manual_seed(0))
    plain, switched = (curve(train("llama_lora", models["llama_lora"] | each)) for each in ({"FP4": 1}, SWITCH))
    assert switched[0::2] == plain[0::2]  # The first block has two steps. These are its loss and its evaluation.
    assert switched[1] != plain[1]


@pytest.mark.parametrize("recipe", ["current", "delayed", "mxfp8"])
def test_a_frozen_weight_is_then_as_if_it_had_never_been_in_fp4(on, recipe):
    def product_and_gradient(settings):
        provider = choose_matmuls(settings_of("llama_lora", RECIPES[recipe][0] | settings), BLACKWELL)
        matmul = provider.new(128, 256)
        stored = matmul.store(torch.nn.Parameter(weight, requires_grad=False))
        if settings:
            with provider.rehearsing_switch():
                pass
            provider.switch()
        with torch.autocast("cpu", torch.bfloat16), provider.forward_pass():
            product = matmul(rows, stored)
        return product, *torch.autograd.grad(product.square().sum(), rows)

    on(BLACKWELL)
    rows, weight = torch.randn(128, 128, requires_grad=True), torch.randn(256, 128).bfloat16()
    assert all(map(torch.equal, product_and_gradient(SWITCH), product_and_gradient({})))


def test_it_has_no_effect_without_fp4(on):
    on(BLACKWELL)
    assert choose_matmuls(settings_of("llama31", TE | {"FP4_STEPS": 2}), BLACKWELL).switch_step is None


def test_doctor_fails_if_the_matmuls_stay_in_fp4(on, monkeypatch):
    on(BLACKWELL)
    assert doctors_verdict("FP4_STEPS", "cpu")
    monkeypatch.setattr(TeMatmuls, "switch", lambda _: "fp8")
    assert not doctors_verdict("FP4_STEPS", "cpu")


@pytest.mark.gpu
def test_a_gpu_holds_one_form_of_a_frozen_weight_across_the_switch():
    provider = real_provider(SWITCH | {"FP8_RECIPE": "current"})
    weight = torch.nn.Parameter(torch.randn(8192, 8192, device="cuda").bfloat16(), requires_grad=False)
    matmul, before, held = provider.new(8192, 8192), torch.cuda.memory_allocated(), []

    def measure():
        held.append((torch.cuda.memory_allocated() - before) / weight.numel())

    matmul.store(weight)
    measure()
    with provider.rehearsing_switch():
        measure()
    measure()
    provider.switch()
    measure()
    assert held == pytest.approx([1.125, 1, 1.125, 1], abs=0.05)
    assert doctors_verdict("FP4_STEPS", "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama_lora", "llama31"])
def test_a_run_with_the_switch_on_a_gpu(train, request, name):
    real_provider(SWITCH)
    settings = request.getfixturevalue("models")[name] | {"DEVICE": "cuda", "COMPILE": 0}
    result = train(name, settings | SWITCH)
    assert curve(result) == pytest.approx(curve(train(name, settings)), rel=0.25)
    assert result.log().value("matmul_switch") == "fp8"
