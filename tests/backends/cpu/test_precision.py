"""How a CPU chooses its precision. A CPU without bf16 instructions emulates them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mlperf_train.backends.cpu import backend, native
from mlperf_train.data.images import jpeg_crop
from tests.support.helpers import FAMILIES, NO_DROPOUT, flags, settings_of
from tests.support.ranks import fork_ranks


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
    monkeypatch.setattr(backend, "onednn_has_bf16", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    chosen = [backend.cpu_dtype(settings_of("resnet", {"PRECISION": name})) for name in ("auto", "bf16", "fp32")]
    assert backend.bf16_units() == units
    assert chosen == [torch.bfloat16 if units else torch.float32, torch.bfloat16, torch.float32]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.uname().machine != "x86_64", reason="reads an x86 CPU's flags")
def test_the_detected_units_match_proc_cpuinfo():
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = "AMX" if "amx_bf16" in flags else "AVX512-BF16" if "avx512_bf16" in flags else None
    environment = {name: text for name, text in os.environ.items() if name != "ATEN_CPU_CAPABILITY"}
    command = [sys.executable, "-c", "from mlperf_train.backends.cpu.backend import bf16_units; print(bf16_units())"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(expected)


def test_fp8_overrides_a_minis_fp32_but_not_the_users(monkeypatch):
    assert [settings_of("llama31/mini", {"FP8": on}).precision for on in (0, 1)] == ["fp32", "auto"]
    monkeypatch.setenv("PRECISION", "fp32")
    assert settings_of("llama31/mini", {"FP8": 1}).precision == "fp32"


def give_the_second_rank_units():
    backend.bf16_units = lambda: "AMX" if os.environ["RANK"] == "1" else None


@pytest.mark.slow
@pytest.mark.parametrize("command", [["run"], ["bench", "--part", "input"]], ids=" ".join)
def test_ranks_that_would_choose_differently_are_refused(tiny, tmp_path, command):
    arguments = [*command, "llama31", *flags(tiny["llama31"] | {"LOGDIR": tmp_path / "logs"})]
    result = fork_ranks(2, arguments, tmp_path / "ranks", give_the_second_rank_units)
    assert result.status == 2 and "set PRECISION=fp32 or bf16" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cpu_with_the_units_trains_in_bf16_near_fp32_and_says_so(tiny, train, monkeypatch, family):
    monkeypatch.setattr(backend, "bf16_units", lambda: "AMX")
    settings = tiny[family] | NO_DROPOUT[family]
    bf16, fp32 = train(family, settings), train(family, settings | {"PRECISION": "fp32"})
    for result, name, logged in (bf16, "bf16", "bfloat16"), (fp32, "fp32", "fp32"):
        assert result.log().value("lowest_numerical_precision_in_linear") == logged and f"in {name}," in result.err
        assert f"export PRECISION={name}\n" in (result.logdir / "config_0.sh").read_text()
    assert bf16.log().value("devices")["bf16_units"] == "AMX"
    first_losses = [result.curve()[0] for result in (bf16, fp32)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=0.05) and first_losses[0] != first_losses[1]


def test_without_a_compiler_a_cpu_trains_on_torchs_kernels(tiny, train, monkeypatch):
    monkeypatch.setenv("CC", "/no/such/cc")
    monkeypatch.setattr(native, "_build", native._build.__wrapped__)
    monkeypatch.setattr(jpeg_crop, "_build_error", None)  # The failure must not outlast this test.
    result = train("resnet", tiny["resnet"])
    assert "Install a C compiler" in result.err and result.log().value("devices")["kernels"] == "torch"
    assert "Install" not in train("resnet", tiny["resnet"] | {"COMPILE": 0}).err + train("llama31", tiny["llama31"]).err
