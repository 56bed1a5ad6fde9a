"""`mlperf-train bench`. A test that needs times supplies its own clock, or makes a rank many times slower."""

import json
import os
import re
import time
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mlperf_train.benchmarks.bert.estimator import bert_flops
from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.bert.synthetic import Synthetic
from mlperf_train.benchmarks.llama31.settings import SIZES
from mlperf_train.benchmarks.llm.model import Block
from mlperf_train.benchmarks.llm.weights import StartingWeights
from mlperf_train.benchmarks.resnet.estimator import resnet_flops
from mlperf_train.benchmarks.resnet.model import ResNet, ResNetShape
from mlperf_train.commands.bench import timing
from mlperf_train.commands.bench.projection import project
from mlperf_train.commands.bench.ranks import slow_ranks
from mlperf_train.commands.bench.synthetic import logged_name, synthetic_benchmark
from mlperf_train.config.load import load_config, shipped_configs
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.run_spec import make_run_spec
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.host.accelerators import peak_tflops
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from tests.support.helpers import FAMILIES, ROOT, flags, make_benchmark, settings_of
from tests.support.ranks import fork_ranks

TINY_8B = {"layers": 32, "hidden": 32, "heads": 4, "kv_heads": 4, "intermediate": 32, "vocabulary": 64}


@pytest.fixture
def bench(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, settings, *arguments):
        plain = {"DEVICE": "cpu", "FP8": 0, "FP4": 0, "FP8_ACT": 0, "CUDA_GRAPHS": 0}
        return train(name, plain | settings, *arguments, command="bench")

    return run


@pytest.fixture
def clock(monkeypatch):
    """Only steps take time: 0.25 s, and 0.5 s for each layer and micro-batch. The first also compiles for 100 s."""
    now, step, taken = SimpleNamespace(seconds=0.0), DataParallelStepper.step, count()

    def timed_step(stepper, batches, rate):
        now.seconds += 0.25 + 0.5 * len(stepper.model.blocks) * len(batches) + 100 * (next(taken) == 0)
        return step(stepper, batches, rate)

    monkeypatch.setattr(DataParallelStepper, "step", timed_step)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now.seconds))


def flops_per_sample(benchmark, batches):
    return estimator_of(benchmark).flops_per_sample(batches)


def assumed(name, settings=None):
    return synthetic_benchmark(settings_of(name, settings or {}), replicas=1)[0]


@pytest.mark.parametrize(
    ("name", "tflop"),
    [
        ("resnet/DGXH100", 0.0245),
        ("llama_lora/DGXH100", 2516),
        ("llama31/DGXH100_8b", 421.6),
        ("llama31/GB200x512_405b", 20600),
    ],
)
def test_flops_are_the_published_ones(name, tflop):
    assert flops_per_sample(assumed(name), []) / 1e12 == pytest.approx(tflop, rel=0.002)


def test_berts_flops_count_real_tokens_and_no_padding():
    assert bert_flops(BertShape(), [256, 256]) / 1e12 == pytest.approx(0.483, rel=0.002)
    benchmark, lengths = assumed("bert/H100x1"), [7, 300, 512, 41, 90]
    samples = [Synthetic(BertShape(), torch.Generator()).sample(length) | {"origin": ""} for length in lengths]
    for whole_rows in (False, True):
        kernels = Kernels()
        kernels.whole_rows = whole_rows
        benchmark.adapt_to_kernels(kernels)
        batch = benchmark.collate(samples, None)
        assert len(batch["tokens"]) > sum(lengths)
        assert flops_per_sample(benchmark, [batch]) == pytest.approx(bert_flops(BertShape(), lengths))


def test_resnets_flops_are_those_that_torch_counts():
    shape = ResNetShape((2, 1, 3, 1), width=8, classes=10)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        ResNet(shape, Kernels())(torch.empty(2, 3, 75, 75))
    assert resnet_flops(shape, 75) == 3 * counter.get_total_flops() / 2


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "fp8", 1979),
        ("NVIDIA H100 PCIe", "bfloat16", 756),
        ("NVIDIA GB200", "nvfp4", 10000),
        ("NVIDIA B200", "bfloat16", 2250),
        ("GAUDI2 (lazy)", "bfloat16", 432),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 312),
        ("NVIDIA A100-SXM4-80GB", "fp8", None),
        ("NVIDIA RTX A1000", "bfloat16", None),
    ],
)
def test_peaks(name, precision, peak):
    assert peak_tflops(name, precision) == peak


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_builds_without_data_or_weights(name):
    benchmark, warnings = synthetic_benchmark(settings_of(name, {}), replicas=1)
    assert warnings == [] and not getattr(benchmark.inputs, "checkpoint", SimpleNamespace(files=[])).files


@pytest.mark.parametrize("family", FAMILIES)
def test_it_reads_no_sample_or_weight_and_leaves_no_file(tiny, bench, tmp_path, monkeypatch, family):
    monkeypatch.setattr("mlperf_train.weights.checkpoint.SafetensorsFile.tensors", None)
    monkeypatch.setattr(StartingWeights, "_draw", None)  # It uses the host's generator.
    settings = tiny[family] | {"SAVE_DIR": tmp_path / "saved"} | ({} if "lora" in family else {"DATADIR": ""})
    result = bench(family, settings, "--steps", 2, "--json")
    found = json.loads(result.out)
    assert result.status == 0 and found["samples_per_second"] > 0 and found["peak_memory_gib"] > 0.1
    assert found["global_batch_size"] == make_benchmark(family, tiny[family]).batching.global_size
    assert (found["sequence_length"] is None) == (not re.search("bert|llama", family)) and found["projection"] is None
    assert not list(tmp_path.iterdir()) and "MLLOG" not in result.out + result.err


def test_the_figures_follow_from_the_clock(tiny, bench, clock, monkeypatch):
    monkeypatch.setattr("mlperf_train.backends.cpu.backend.CpuBackend.describe", lambda _: "NVIDIA H100")
    settings = tiny["llama31"] | {"FP8": 1, "SEQ_LENGTH": 32, "OVERWRITTEN_NUM_LAYERS": 1, "MINIBS": 6}
    found = json.loads(bench("llama31", settings, "--steps", 3, "--json").out)
    rate = 6 / (0.25 + 0.5 * 3)
    assert found["warm_up_seconds"] > 100 and found["steps"] == 3
    assert found["spread"] == pytest.approx({"lowest": rate, "median": rate, "highest": rate, "deviation": 0})
    tflops = rate * flops_per_sample(assumed("llama31", settings), []) / 1e12
    figures = [found[name] for name in ("samples_per_second", "tflops_per_device", "share_of_peak")]
    assert figures == pytest.approx([rate, tflops, tflops / 1979], rel=1e-9, abs=0)


@pytest.mark.parametrize("devices", [[], ["--devices", 1]])
def test_a_slice_of_a_many_node_config_is_projected_from_one_device(bench, clock, monkeypatch, devices):
    monkeypatch.setitem(SIZES, "8b", TINY_8B)
    settings = {"OVERWRITTEN_NUM_LAYERS": 5, "SEQ_LENGTH": 16, "MINIBS": 2, "TP": 2, "CP": 4, "SHARDING": "fsdp"}
    found = json.loads(bench("llama31/GB200x512_8b", settings, "--steps", 1, "--json", *devices).out)
    assert (found["world_size"], found["layers"], found["step_seconds"]) == (1, 5, 5.25)
    projection, step = found["projection"], (0.25 + 32) / 8
    assert (projection["layers"], projection["devices"], projection["global_batch_size"]) == (32, 512, 128)
    assert (projection["step_seconds"], projection["samples_per_second"]) == pytest.approx((step, 128 / step))


def test_a_projection_is_labelled(tiny, bench):
    shown = bench("llama_lora", tiny["llama_lora"] | {"OVERWRITTEN_NUM_LAYERS": 1}, "--steps", 1).out
    words = "a slice of 1 layer", "projection  not measured", "share of the FLOPs", "left out: communication"
    assert all(word in shown for word in (*words, "not an MLPerf result"))


@pytest.mark.parametrize("shallower", [{}, {2: 9.0}])
def test_without_a_faster_shallow_slice_the_head_is_still_counted_once(shallower):
    sliced, whole = assumed("llama31/B200x1_8b", {"OVERWRITTEN_NUM_LAYERS": 4}), assumed("llama31/B200x1_8b")
    projected = project(sliced, Layout(), {4: 1.0} | shallower).step_seconds
    assert projected == pytest.approx(flops_per_sample(whole, []) / flops_per_sample(sliced, [])) and projected < 6


def test_a_model_of_its_own_width_is_no_slice():
    assert not settings_of("llama31/mini", {}).is_slice and not settings_of("bert/mini", {}).is_slice
    assert not settings_of("llama31/DGXH100_8b", {"OVERWRITTEN_NUM_LAYERS": 32}).is_slice
    assert settings_of("llama31/GB200x512_405b", {"OVERWRITTEN_NUM_LAYERS": 32}).is_slice


def test_a_run_of_a_cut_lora_is_custom(tiny, train):
    settings = tiny["llama_lora"] | {"OVERWRITTEN_NUM_LAYERS": 1}
    assert train("llama_lora", settings).curve() != train("llama_lora", tiny["llama_lora"]).curve()
    mini = assumed("llama_lora/mini", {"OVERWRITTEN_NUM_LAYERS": 2})
    for benchmark, tier in ((assumed("llama_lora/mini"), "mini"), (mini, "custom")):
        assert make_run_spec(benchmark, built_in_data=True).tier == tier
    official = assumed("llama_lora/B200x1", {"OVERWRITTEN_NUM_LAYERS": 2, "MINIBS": 8})
    assert make_run_spec(official, built_in_data=False).reasons == ["layers: 2 (official: 80)"]


def slow_down_rank_1():
    if os.environ["RANK"] == "1":
        forward = Block.forward
        Block.forward = lambda *arguments: time.sleep(0.15) or forward(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"TP": 2}])
def test_a_slowed_rank_is_named_though_all_ranks_wait_for_it(tiny, tmp_path, layout):
    settings = tiny["llama31"] | {"OVERWRITTEN_NUM_LAYERS": 1, "WARMUP_TRAIN_STEPS": 0, "MINIBS": 2} | layout
    arguments = ["bench", "llama31", *flags(settings), "--steps", "1", "--json", "--trace", str(tmp_path / "traces")]
    result = fork_ranks(2, arguments, tmp_path / "ranks", slow_down_rank_1)
    assert result.status == 1 and "slower than the other ranks: rank 1 on" in result.err, result.err
    found = json.loads(result.out)
    assert [rank["slow"] for rank in found["ranks"]] == [False, True] and found["step_seconds"] > 0.1
    assert found["global_batch_size"] == (2 if layout else 4) and len(found["traces"]) == 2
    assert {"matmul", "attention", "optimizer", "collectives"} <= found["profile"]["kinds"].keys()
    assert max(found["profile"]["kinds"].items(), key=lambda item: item[1])[0] == "collectives"  # It waits for rank 1.
    for trace in (tmp_path / "traces").iterdir():
        names = {event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]}
        assert "aten::mm" in names and any("gloo" in name for name in names) and str(trace) in found["traces"]


@pytest.mark.parametrize(
    ("name", "changes", "logged"),
    [
        ("llama31/GB200x512_405b", ["OVERWRITTEN_NUM_LAYERS=2"], "llama31_405b"),
        ("llama31/DGXH100_8b", ["SEQ_LENGTH=512"], "llama31_custom"),
        ("llama_lora/DGXH100", ["OVERWRITTEN_NUM_LAYERS=4"], "llama2_70b_lora"),
        ("bert/DGXH100", [], "bert"),
    ],
)
def test_a_result_names_the_whole_model(name, changes, logged):
    assert logged_name(load_config(name, None, changes).settings.on_one_device(), replicas=1) == logged


def test_the_scorer_judges_a_real_result(bench, ask, tmp_path):
    (saved := tmp_path / "bench.json").write_text(bench("resnet/mini", {"BATCHSIZE": 2}, "--steps", 1, "--json").out)
    answer = ask("accept", saved, "--baseline", ROOT / "logs/examples/resnet_mini", "--json")
    [found] = answer.json["sets"]
    assert found["judged"] and found["samples_per_second"] == json.loads(saved.read_text())["samples_per_second"]


def test_a_passing_disturbance_names_no_rank():
    steady = [1.0] * 20
    assert slow_ranks([steady, [3.0] * 12 + steady[:8], [1.05] * 20, steady]) == []
    assert slow_ranks([steady, [1.2] * 20, [0.5] * 20, steady, [1.3] * 20]) == [1, 4]


def test_a_loss_that_is_not_finite_spoils_the_figures(tiny, bench):
    result = bench("resnet", tiny["resnet"] | {"LR": 1e8, "NUMEPOCHS": 50, "BATCHSIZE": 2}, "--steps", 12)
    assert result.status == 1 and "not finite" in result.err


@pytest.mark.slow
def test_bad_input(tiny, bench, tmp_path, monkeypatch):
    bench("llama_lora/mini", {"OVERWRITTEN_NUM_LAYERS": 31}).assert_refused("OVERWRITTEN_NUM_LAYERS=31", "30 layers")
    bench("bert/GB200x64", {}).assert_refused("DGXNNODES", "launcher")
    bench("bert/mini", {"MODEL": tmp_path}).assert_refused(tmp_path)
    bench("llama31/mini", {}, "--trace", ROOT / "README.md").assert_refused("cannot write", "README.md")
    for wrong in (["--steps", 0], ["--part", "output"]):
        with pytest.raises(SystemExit, match="2"):
            bench("llama31/mini", {}, *wrong)
    monkeypatch.setattr(DataParallelStepper, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    bench("llama31/mini", {}).assert_refused("out of memory", "MBS")


@pytest.mark.gpu
def test_a_slice_of_70b_on_a_gpu(bench):
    settings = {"DEVICE": "cuda", "COMPILE": 0, "OVERWRITTEN_NUM_LAYERS": 2, "MINIBS": 1}
    found = json.loads(bench("llama_lora/DGXH100", settings, "--steps", 2, "--json").out)
    assert found["loss_is_finite"] and found["projection"]["layers"] == 80 and found["peak_memory_gib"] > 2
    # A higher rate would mean that the timer did not wait for the device.
    assert found["share_of_peak"] is None or found["share_of_peak"] < 1
