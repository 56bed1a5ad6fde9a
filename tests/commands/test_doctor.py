"""`mlperf-train doctor` passes a sound machine, and fails each thing that is sabotaged."""

import io
import json
import os
import subprocess
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.cpu.kernels import CpuKernels
from mlperf_train.cli import main
from mlperf_train.commands.doctor import command
from mlperf_train.commands.doctor.report import Row
from mlperf_train.data.images import host_decoder
from mlperf_train.ops import fp8, fp8_head
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.matmuls import Matmul
from tests.support.gaudi_processes import passes
from tests.support.helpers import COMMAND, Result
from tests.support.ranks import fork_ranks

ALL_CHECKS = command.all_checks


def only(*groups):
    return lambda *arguments: (check for check in ALL_CHECKS(*arguments) if check.group in groups)


def failures(result):
    found = json.loads(result.out)
    failed = {row["name"]: row["remark"] for row in found["checks"] if row["result"] == "FAIL"}
    assert (result.status, found["passed"]) == ((1, False) if failed else (0, True))
    return failed


@pytest.fixture
def doctor(capsys, tmp_path):
    def run(*arguments):
        capsys.readouterr()
        return Result(main(["doctor", "--set", "DEVICE=cpu", *arguments]), *capsys.readouterr(), tmp_path)

    return run


@pytest.fixture
def failing(doctor, monkeypatch):
    def run(*groups):
        monkeypatch.setattr(command, "all_checks", only(*groups))
        return failures(doctor("--json"))

    return run


@pytest.mark.slow
def test_a_sound_machine_passes_whatever_config_is_exported(doctor, monkeypatch):
    for name, value in {"BENCHMARK": "bert", "TP": "4", "FP8": "1", "DGXNGPU": "8", "MODEL": "/nowhere"}.items():
        monkeypatch.setenv(name, value)
    result = doctor()
    rows = {" ".join(line[:43].split()): line[43:] for line in result.out.splitlines()}
    assert result.status == 0 and result.out.isascii() and torch.__version__ in result.out, result.out
    for name in (
        "precision FP8 torch: matmul",
        "precision FP8_HEAD: head and loss",
        "kernel packed attention",
        "model FP8_ACT: llama_lora",
        "optimizer LAMB",
        "decoder host: centre, bicubic",
    ):
        assert rows[name].startswith("pass")
    for name, reason in {
        "precision FP4 te: matmul": "Transformer Engine",
        "collective all-reduce": "--devices",
        "decoder device: random crop, bilinear": "DEVICE=cpu",
    }.items():
        assert rows[name].startswith("not offered") and reason in rows[name]


@pytest.mark.slow
def test_the_precision_that_is_asked_for_is_checked(doctor, monkeypatch):
    monkeypatch.setattr(command, "all_checks", only("precision"))
    rows = json.loads(doctor("--set", "PRECISION=bf16", "--json").out)["checks"]
    assert (rows[0]["name"], rows[0]["result"]) == ("bfloat16: matmul", "pass") and rows[0]["error"] > 1e-4


def one_sequence(_, qkv, boundaries, longest, dropout):
    return Kernels().packed_attention(qkv, torch.arange(0, len(qkv) + 1, longest), longest, dropout)


def wrong_backward(self, x, weight, epsilon):
    exact = Kernels.rms_norm(self, x, weight, epsilon)
    return exact.detach() + 0.99 * (exact - exact.detach())


def new_mask_in_backward(self, values, rate):
    other = Kernels.dropout(self, values, rate)
    return Kernels.dropout(self, values, rate).detach() + (other - other.detach())


@pytest.mark.parametrize(
    ("kernel", "sabotaged", "names", "remark"),
    [
        ("packed_attention", one_sequence, ["packed attention", "packed attention with dropout"], ""),
        ("rms_norm", wrong_backward, ["RMSNorm"], "gradient"),
        ("rotate", lambda _, x, cos, sin: Kernels().rotate(x, cos, -sin), ["RoPE"], ""),
        ("rotate", lambda _, x, cos, sin: x * torch.nan, ["RoPE"], "not finite"),
        ("causal_attention", lambda *_: 1 / 0, ["causal attention"], "ZeroDivisionError"),
        ("dropout", new_mask_in_backward, ["packed attention with dropout", "dropout"], "gradient"),
        ("dropout", lambda _, values, rate: values * 1, ["packed attention with dropout", "dropout"], "drops 0.0%"),
    ],
)
def test_a_sabotaged_kernel_fails(failing, monkeypatch, kernel, sabotaged, names, remark):
    monkeypatch.setattr(CpuKernels, kernel, sabotaged)
    failed = failing("kernel")
    assert list(failed) == names and all(remark in text for text in failed.values())


@pytest.mark.slow
def test_a_sabotaged_precision_fails_alone_and_in_the_models(failing, monkeypatch):
    multiply = fp8.multiply
    # This breaks only the backward pass.
    monkeypatch.setattr(fp8, "multiply", lambda *a, fast=False: multiply(*a) * (1 if fast else 0.5))
    failed = failing("precision", "model")
    assert len(failed) == 6 and all(name.startswith("FP8") and "gradient" in text for name, text in failed.items())


def test_fp8_that_silently_falls_back_fails(failing, monkeypatch):
    monkeypatch.setattr(fp8.TorchMatmuls, "new", lambda *_: Matmul())
    assert "too small for fp8" in failing("precision")["FP8 torch: matmul"]


def test_a_head_whose_small_probabilities_underflow_fails(failing, monkeypatch):
    monkeypatch.setattr(fp8_head, "_GRADIENT_SCALE", 1.0)
    assert failing("precision") == {"FP8_HEAD: head and loss": "in the gradient of rare words"}


def test_an_optimizer_with_other_maths_and_a_stale_graph_fail(failing, monkeypatch):
    def open_device(backend, settings, placement, opening=CpuBackend.__init__):
        opening(backend, replace(settings, cuda_graphs=False), placement)
        if settings.compile is None:  # The reference, and the steps, are opened with COMPILE=0.
            backend.fuse_optimizer = without_decay
        if settings.cuda_graphs:
            backend.capture_step = replaying_the_first_batch

    def without_decay(optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0
        return optimizer

    def replaying_the_first_batch(step):
        seen = []
        return lambda batches, rate: seen.append(batches) or step(seen[0], rate)

    monkeypatch.setattr(CpuBackend, "__init__", open_device)
    assert {"LAMB", "AdamW", "CUDA graph: llama31"} <= set(failing("optimizer", "step")) - {"llama31"}


def test_a_decoder_that_is_off_by_a_pixel_fails(failing, monkeypatch):
    def shifted(encoded, view, objects, seed, out, decode=host_decoder.decode_view):
        decode(encoded, view, objects, seed, out)
        if view.filter == "bicubic":
            out.copy_(out.roll(1, 0))

    monkeypatch.setattr(host_decoder, "decode_view", shifted)
    assert list(failing("decoder")) == ["host: random crop, bicubic", "host: centre, bicubic"]


def gaudi_that_does_not_flip():
    import_module("habana_frameworks.mediapipe.fn").RandomFlip.compute = lambda _, images, flips: images
    command.all_checks = only("decoder")
    with redirect_stdout(io.StringIO()) as out:
        status = main(["doctor", "--set", "DEVICE=hpu", "--json"])
    failed = failures(Result(status, out.getvalue(), "", None))
    assert list(failed) == ["device: random crop, bilinear", "device: random crop, bicubic"], failed


@pytest.mark.slow
def test_a_devices_decoder_that_does_not_flip_fails():
    assert passes(gaudi_that_does_not_flip)


@pytest.mark.parametrize(("watts", "failed"), [(310.0, {}), (310_000.0, {"meter": "it reads 310000.0 W"})])
def test_a_meter_must_read_plausibly(failing, monkeypatch, watts, failed):
    monkeypatch.setattr(CpuBackend, "open_power_meter", lambda _: nullcontext(lambda: watts))
    assert failing("power") == failed


def corrupt_all_reduce_on_rank_2():
    command.all_checks, all_reduce = only("collective"), dist.all_reduce

    def corrupted(tensor, **options):
        all_reduce(tensor, **options)
        tensor[0, 0] += os.environ["RANK"] == "2"

    dist.all_reduce = corrupted


@pytest.mark.slow
def test_one_wrong_element_of_a_collective_on_one_rank_fails(tmp_path):
    arguments = ["doctor", "--set", "DEVICE=cpu", "--json"]
    result = fork_ranks(3, arguments, tmp_path / "ranks", corrupt_all_reduce_on_rank_2)
    assert failures(result) == {"all-reduce": "on rank 2: in the result"}
    assert [row["result"] for row in json.loads(result.out)["checks"]].count("pass") == 5


def test_a_path_that_only_some_ranks_offer_fails():
    good, lacking = Row("power", "meter", "pass"), Row("power", "meter", "not offered", remark="no NVML")
    assert command._worst([good, lacking]) == Row("power", "meter", "FAIL", remark="on rank 1: no NVML")
    assert command._worst([lacking, lacking]) == lacking


def gaudi_passes(mode):
    """The stand-in treats every CPU tensor as its own, so the reference must call mark_step too."""
    gaudi = ["doctor", "--set", "DEVICE=hpu", "--set", f"HPU_MODE={mode}", "--set", "COMPILE=0"]
    command.all_checks = only("precision", "kernel", "optimizer", *["decoder"] * (mode == "lazy"))
    attempt = command._attempt

    def mark_step(*_):
        if mode == "lazy":
            import_module("habana_frameworks.torch.core").mark_step()

    CpuBackend.synchronize, command._attempt = mark_step, lambda check: mark_step() or attempt(check)
    assert main(gaudi) == 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_the_gaudi_stand_in_passes(mode):
    assert passes(gaudi_passes, mode)


@pytest.mark.slow
def test_bad_input(doctor):
    doctor("--set", "FP8=1").assert_refused("FP8", "DEVICE, HPU_MODE, COMPILE")
    doctor("--set", "DEVICE=tpu").assert_refused("DEVICE=tpu")
    doctor("--set", "DEVICE=hpu").assert_refused("Gaudi")
    doctor("--devices", "0").assert_refused("DGXNGPU=0")


@pytest.mark.gpu
def test_a_gpu_passes_without_the_compiled_checks():
    """This uses a new process, since capturing a graph changes the current stream."""
    arguments = ["doctor", "--set", "DEVICE=cuda", "--set", "COMPILE=0", "--json"]
    process = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=300)
    assert failures(Result(process.returncode, process.stdout, process.stderr, None)) == {}
