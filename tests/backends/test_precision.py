"""PRECISION, and the kernels that a CPU has for bf16. A CPU without the units emulates them."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mlperf_train.backends.base import accelerator_dtype
from mlperf_train.backends.cpu import backend as cpu
from mlperf_train.backends.cpu import native
from mlperf_train.backends.cpu.kernels import CpuBf16Kernels
from mlperf_train.backends.cuda.kernels import CudaFp32Kernels
from mlperf_train.errors import InputError
from mlperf_train.ops.optim import Lamb, Lars
from tests.support.helpers import FAMILIES, NO_DROPOUT, relative_error, settings_of
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("capability", "amx", "avx512_bf16", "units"),
    [
        ("AVX512", True, True, "AMX"),
        ("AVX512", False, True, "AVX512-BF16"),
        ("AVX512", False, False, None),  # Skylake, where oneDNN offers bf16 and emulates it.
        ("AVX2", True, True, None),
    ],
)
def test_auto_follows_the_cpus_flags(monkeypatch, capability, amx, avx512_bf16, units):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(cpu, "onednn_has_bf16", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    chosen = [cpu.cpu_dtype(settings_of("resnet", {"PRECISION": name})) for name in ("auto", "bf16", "fp32")]
    assert cpu.bf16_units() == units
    assert chosen == [torch.bfloat16 if units else torch.float32, torch.bfloat16, torch.float32]


@pytest.mark.skipif(sys.platform != "linux" or os.uname().machine != "x86_64", reason="reads an x86 CPU's flags")
def test_the_units_are_those_that_the_kernel_lists():
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = "AMX" if "amx_bf16" in flags else "AVX512-BF16" if "avx512_bf16" in flags else None
    environment = {name: text for name, text in os.environ.items() if name != "ATEN_CPU_CAPABILITY"}
    command = [sys.executable, "-c", "from mlperf_train.backends.cpu.backend import bf16_units; print(bf16_units())"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(expected)


def test_a_minis_fp32_gives_way_to_fp8_and_the_users_does_not(monkeypatch):
    assert [settings_of("llama31/mini", {"FP8": on}).precision for on in (0, 1)] == ["fp32", "auto"]
    monkeypatch.setenv("PRECISION", "fp32")
    assert settings_of("llama31/mini", {"FP8": 1}).precision == "fp32"


def give_the_second_rank_units():
    cpu.bf16_units = lambda: "AMX" if os.environ["RANK"] == "1" else None


def test_ranks_that_would_choose_differently_are_refused(tiny, tmp_path):
    result = run_ranks(2, "llama31", tiny["llama31"], tmp_path / "run", before=give_the_second_rank_units)
    assert result.status == 2 and "set PRECISION=fp32 or bf16" in result.err


def test_an_accelerator_takes_bf16_unless_fp32_is_asked_for():
    assert accelerator_dtype(settings_of("bert", {})) == torch.bfloat16
    assert accelerator_dtype(settings_of("bert", {"PRECISION": "fp32"})) == torch.float32
    with pytest.raises(InputError, match="PRECISION=fp32 needs FP8=0"):
        accelerator_dtype(settings_of("bert/DGXH100", {"PRECISION": "fp32"}))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cpu_with_the_units_trains_in_bf16_near_fp32_and_says_so(tiny, train, monkeypatch, family):
    monkeypatch.setattr(cpu, "bf16_units", lambda: "AMX")
    settings = tiny[family] | NO_DROPOUT[family]
    narrow, wide = train(family, settings), train(family, settings | {"PRECISION": "fp32"})
    for result, name, logged in (narrow, "bf16", "bfloat16"), (wide, "fp32", "fp32"):
        assert result.log().value("lowest_numerical_precision_in_linear") == logged and f"in {name}," in result.err
        assert f"export PRECISION={name}\n" in (result.logdir / "config_0.sh").read_text()
    assert narrow.log().value("devices")["bf16_units"] == "AMX"
    first_losses = [result.curve()[0] for result in (narrow, wide)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=0.05) and first_losses[0] != first_losses[1]


def test_without_a_compiler_a_cpu_trains_on_torchs_kernels(tiny, train, monkeypatch):
    monkeypatch.setenv("CC", "/no/such/cc")
    monkeypatch.setattr(native, "_build", native._build.__wrapped__)
    result = train("resnet", tiny["resnet"])
    assert "Install a C compiler" in result.err and result.log().value("devices")["kernels"] == "torch"
    assert "Install" not in train("resnet", tiny["resnet"] | {"COMPILE": 0}).err + train("llama31", tiny["llama31"]).err


@pytest.mark.parametrize("shape", [(3, 5, 1, 7), (4, 64, 9, 9), (2, 200, 3, 3)])
@pytest.mark.parametrize(("has_shortcut", "relu"), [(False, False), (False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.004), (torch.float32, 2e-5)])
def test_our_batch_norm_is_torchs(shape, has_shortcut, relu, dtype, tolerance):
    torch.manual_seed(0)
    ours = torch.nn.BatchNorm2d(shape[1])
    torch.nn.init.normal_(ours.weight), torch.nn.init.normal_(ours.bias)
    theirs = copy.deepcopy(ours).double()
    x, shortcut, upstream = (torch.randn(shape).add(mean).bfloat16() for mean in (3, 0, 0))

    def passes(norm, kind, forward):
        inputs = [x.to(kind).clone().requires_grad_(), shortcut.to(kind).clone().requires_grad_()]
        output = forward(inputs[0], inputs[1] if has_shortcut else None)
        errors = upstream.to(kind).clone()
        gradients = torch.autograd.grad(output, [*inputs[: 1 + has_shortcut], norm.weight, norm.bias], errors)
        assert torch.equal(errors, upstream.to(kind))  # Another branch may still need them.
        return output, *gradients

    def stock(x, shortcut):
        output = theirs(x) if shortcut is None else theirs(x) + shortcut
        return output.relu() if relu else output

    found = passes(ours, dtype, lambda x, shortcut: native.batch_norm(x, ours, shortcut, relu))
    assert max(map(relative_error, found, passes(theirs, torch.float64, stock))) < tolerance
    assert max(map(relative_error, ours.buffers(), theirs.buffers())) < 1e-5


@pytest.mark.parametrize(
    ("make", "update"),
    [
        (lambda parameters: Lars(parameters, 0.9, 0.1, 0.01), native.lars_matrix),
        (lambda parameters: Lamb(parameters, (0.6, 0.85), 1e-6, 0.1), native.lamb_matrix),
    ],
    ids=["LARS", "LAMB"],
)
def test_our_loops_take_the_steps_of_the_portable_optimizers(make, update):
    torch.manual_seed(0)
    filters = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    ours = list(map(torch.nn.Parameter, [filters, 30 * torch.randn(300, 1001), torch.zeros(3, 3), torch.randn(7)]))
    theirs, start = [torch.nn.Parameter(each.detach().double()) for each in ours], copy.deepcopy(ours)
    optimizers, calls = [make(ours), make(theirs)], []
    optimizers[0].update_matrix = lambda *arguments: calls.append(update(*arguments))
    for rate, size in (0.5, 1), (0.1, 1e-6), (0.9, 0), (0.3, 1):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one) * size
            other.grad = one.grad.double()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
    changes = ([after - before for after, before in zip(each, start, strict=True)] for each in (ours, theirs))
    assert len(calls) == 12 and max(map(relative_error, *changes)) < 1e-4


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 2)])
def test_a_convolution_is_the_same_as_a_matmul(size, stride):
    layer = torch.nn.Conv2d(6, 4, size, stride, size // 2, bias=False)
    x = torch.randn(2, 6, 7, 8, requires_grad=True)
    outputs = CpuBf16Kernels().convolution(x, layer), layer(x)
    gradients = (torch.autograd.grad(output.square().sum(), [x, layer.weight]) for output in outputs)
    assert relative_error(*outputs) < 1e-5 and max(map(relative_error, *gradients)) < 1e-5


def test_attention_in_fp32_shares_keys_among_the_right_heads():
    query, key, value = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    assert relative_error(CudaFp32Kernels().causal_attention(query, key, value), expected) < 1e-5
