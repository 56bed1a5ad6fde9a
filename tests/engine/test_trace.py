"""`--trace`, and its account of where the time went."""

import json
import re
import time

import pytest
import torch
import torch.nn.functional as F

from mlperf_train.backends.select import open_backend
from mlperf_train.data.split import Reader
from mlperf_train.engine import trace
from mlperf_train.engine.trace_summary import summarise
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings
from tests.support.ranks import run_ranks


def names_in(path):
    return [event.get("name") for event in json.loads(path.read_text())["traceEvents"]]


def shares(text):
    return {kind: float(share) for share, kind in re.findall(r"([\d.]+)% +[\d.,]+ ms  ([a-z ]+?)(?: \(|\n)", text)}


def test_the_operators_have_the_times_of_torchs_own_table(tmp_path):
    tracer, images = trace.Tracer(open_backend(Settings(device="cpu"), Placement())), torch.randn(4, 8, 64, 64)
    for _ in range(2):
        tracer.begin_step()
        F.scaled_dot_product_attention(*[F.conv2d(images, torch.ones(8, 8, 3, 3))] * 3)
        torch.ones(400, 400) @ torch.ones(400, 400)
        time.sleep(0.01)
        tracer._open_step.close()
        time.sleep(0.002)  # A busy machine may pause the process between two steps.
    tracer.stop()
    tracer.export(tmp_path / "trace.json")
    found = trace.read_profile(tmp_path / "trace.json")
    table = {row.key: row.self_cpu_time_total / 2e6 for row in tracer._profiler.key_averages()}
    for kind in ("matmul", "convolution", "attention"):
        longest = next(operator for operator in found.operators if operator.kind == kind)
        assert longest.seconds == pytest.approx(table[longest.name], rel=0.01)
    first, second = (event.time_range for event in tracer._profiler.events() if event.name == "step")
    between_steps = (second.start - first.end) / 2e6  # It is idle time too, but no row of the table has it.
    assert found.kinds["idle"] == pytest.approx(table["step"] + between_steps, rel=0.01) and found.measured_on == "cpu"
    assert sum(found.kinds.values()) == pytest.approx(found.step_seconds)


def test_on_a_device_each_instant_goes_to_what_the_device_did():
    """The fields are those of a CUDA trace. A kernel from a graph has no operator, so its name must tell its kind."""
    rows = [
        ("user_annotation", "step", 0, 50, 1),
        ("user_annotation", "input wait", 0, 10, 2),
        ("cpu_op", "aten::convolution", 10, 4, 3),
        ("cpu_op", "aten::add_", 11, 2, 4),
        ("user_annotation", "Optimizer.step#AdamW.step", 20, 9, 5),
        ("cpu_op", "aten::mm", 21, 2, 6),
        ("gpu_user_annotation", "step", 12, 88, 1),
        ("cuda_runtime", "cudaGraphLaunch", 30, 15, 1),
        ("kernel", "void at::native::elementwise_kernel<128, 2>", 12, 8, 4),
        ("kernel", "ampere_sgemm_32x32_sliced1x4_tn", 20, 5, 6),
        ("kernel", "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 30, 30, 1),
        ("kernel", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 50, 17, 1),
        ("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 68, 6, 1),
        ("kernel", "void pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>", 71, 20, 1),
        ("kernel", "triton_poi_fused__scaled_mm_convolution_3", 91, 9, 1),
    ]
    events = [{"ph": "M", "name": "process_name"}]
    for category, name, start, length, launcher in rows:
        events.append({"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "tid": 1})
        events[-1]["args"] = {"External id": launcher}
    found = summarise(events)
    wanted = {"matmul": 30, "attention": 20, "input wait": 10, "other": 9, "convolution": 8, "idle": 8}
    wanted |= {"collectives": 7, "optimizer": 5, "copies": 3}
    assert {kind: round(seconds * 1e6) for kind, seconds in found.kinds.items()} == wanted
    assert found.measured_on == "device" and found.step_seconds == pytest.approx(100e-6)
    assert ("aten::mm", "optimizer") in [(operator.name, operator.kind) for operator in found.operators]


def test_a_run_shows_its_slow_input_and_trains_as_without_the_profiler(tiny, train, tmp_path, monkeypatch, on_marker):
    settings = tiny["bert"] | {"MAX_STEPS": 7, "EVAL_ITER_SAMPLES": 48}
    plain, read, at_run_stop = train("bert", settings), Reader.read, []
    monkeypatch.setattr(Reader, "read", lambda *arguments: time.sleep(0.05) or read(*arguments))
    on_marker("run_stop", lambda: at_run_stop.append(list((tmp_path / "traces").iterdir())))
    result = train("bert", settings, "--trace", tmp_path / "traces", "--json")
    [path] = (tmp_path / "traces").iterdir()
    assert result.curve() == plain.curve() and json.loads(result.out)["sets"] and at_run_stop[0] == []
    assert "the profiler slowed steps 4 to 5" in result.err and str(path) in result.err
    assert names_in(path).count("step") == names_in(path).count("input wait") == 2
    assert {"matmul", "optimizer", "input wait"} <= shares(result.err).keys()
    assert float(re.search(r"([\d.]+) ms  input wait", result.err)[1]) >= 50


def test_a_run_of_one_step_is_profiled_without_its_evaluation(tiny, train, tmp_path):
    result = train("bert", tiny["bert"] | {"MAX_STEPS": 1, "NEXP": 2}, "--trace", tmp_path / "traces")
    assert result.err.count("the profiler slowed step 1,") == 2
    for path in (tmp_path / "traces").iterdir():
        assert names_in(path).count("step") == 1 and "aten::argmax" not in names_in(path)


def test_a_run_that_diverges_first_has_no_trace_and_frees_the_profiler(tiny, train, tmp_path, monkeypatch):
    from mlperf_train.backends.cpu.backend import CpuBackend

    settings = tiny["bert"] | {"MAX_STEPS": 7, "EVAL_ITER_SAMPLES": 48}
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "read_async", lambda *_: lambda: float("nan"))
        assert "there is no trace" in train("bert", settings, "--trace", tmp_path / "traces").err
    assert not list((tmp_path / "traces").iterdir())
    assert "matmul" in shares(train("bert", settings, "--trace", tmp_path / "traces").err)


def test_a_folder_that_cannot_be_written_is_refused_before_the_run(tiny, train, tmp_path):
    (tmp_path / "file").touch()
    train("bert", tiny["bert"], "--trace", tmp_path / "file").assert_refused("cannot write to the trace folder")


@pytest.mark.slow
def test_every_rank_has_a_trace_and_only_the_first_has_curves(tiny, tmp_path):
    settings = tiny["bert"] | {"SHARDING": "optimizer", "TENSORBOARD": 1}
    result = run_ranks(2, "bert", settings, tmp_path / "ranks", "--trace", str(tmp_path / "traces"))
    assert {"collectives", "optimizer"} <= shares(result.err).keys(), result.err
    assert sorted(path.name.split("_", 2)[2] for path in (tmp_path / "traces").iterdir()) == [
        f"run0_rank{rank}.json" for rank in range(2)
    ]
    assert len(list(result.logdir.rglob("*tfevents*"))) == 1 == result.err.count("the profiler slowed")
