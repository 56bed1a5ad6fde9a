"""The clock, seeds, and how a run ends."""

import json
import os
import shutil
import sys
from itertools import groupby

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from mlperf_train.benchmarks.bert.data import Hdf5Shard
from mlperf_train.benchmarks.bridgetower.data import Pairs
from mlperf_train.benchmarks.llama_lora.benchmark import LlamaLoraBenchmark
from mlperf_train.benchmarks.llama_lora.data import ParquetShard
from mlperf_train.benchmarks.resnet.data import ClassFolder
from mlperf_train.data.formats.megatron import TokenShard
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.host import page_cache
from mlperf_train.rules.facts import FACTS
from mlperf_train.score import check
from tests.support.helpers import FAMILIES, make_benchmark, make_stepper

each_family = pytest.mark.parametrize("family", FAMILIES)
BLOCK = ["block_start", "block_stop", "eval_start", "eval_accuracy", "eval_stop"]


@pytest.mark.parametrize("family", [family for family in FAMILIES if FACTS[family].has_target])
def test_markers_come_in_order_and_a_miss_is_aborted(tiny, train, family):
    result = train(family, tiny[family])
    log, clock = result.log(), ["cache_clear", "init_start", "init_stop", "run_start"]
    assert [r.key for r in log.records if r.key in (*clock, *BLOCK, "run_stop")] == [*clock, *BLOCK * 2, "run_stop"]
    assert (result.status, log.records[-1].metadata["status"]) == (1, "aborted")
    assert (log.value("submission_benchmark"), log.value("cache_clear")) == (f"{family}_custom", False)
    assert "not comparable with MLPerf" in result.out and check(log.path)[0].runs[0].compliant
    assert not any(os.path.isabs(record.metadata["file"]) for record in log.records)  # noqa: PTH117


def test_a_run_stops_at_the_first_evaluation_that_reaches_the_target(tiny, train):
    first = train("llama_lora", tiny["llama_lora"]).log().value("eval_accuracy")
    result = train("llama_lora", tiny["llama_lora"] | {"TARGET": first}, "--json")
    assert (result.status, len(result.log().all("eval_accuracy"))) == (0, 1)
    assert result.log().records[-1].metadata["status"] == "success"
    assert json.loads(result.out)["sets"][0]["estimate_minutes"] > 0
    assert f"eval {first:.4f} (target {first:g})" in result.err and "samples/s" in result.err


@each_family
@pytest.mark.parametrize("workers", [0, 2])
def test_no_shard_is_opened_for_samples_before_run_start(
    tiny, train, tmp_path, monkeypatch, on_marker, family, workers
):
    """Over two runs, so that the second cannot live on what the first has decoded."""
    events = tmp_path / "events"

    def record(event):
        with events.open("a") as file:  # Workers are other processes.
            file.write(f"{event}\n")

    for kind in (ClassFolder, Hdf5Shard, ParquetShard, TokenShard, Pairs):
        monkeypatch.setattr(kind, "open", lambda shard, original=kind.open: record("read") or original(shard))
    on_marker("init_start", lambda: record("init_start"))
    on_marker("run_start", lambda: record("run_start"))
    train(family, tiny[family] | {"NUM_WORKERS": workers}, "--runs", 2)
    assert [event for event, _ in groupby(events.read_text().split())] == ["init_start", "run_start", "read"] * 2


def test_images_that_are_noise_until_run_start_give_the_same_run(tiny, train, tmp_path, on_marker):
    """Holds however a sample might be read."""
    expected, source = train("resnet", tiny["resnet"]).curve(), tiny["resnet"]["DATADIR"]
    for image in shutil.copytree(source, tmp_path / "data").rglob("*.png"):
        image.write_text("noise")
    on_marker("run_start", lambda: shutil.copytree(source, tmp_path / "data", dirs_exist_ok=True))
    assert train("resnet", tiny["resnet"] | {"DATADIR": tmp_path / "data", "NUM_WORKERS": 2}).curve() == expected


@each_family
def test_warm_up_leaves_no_trace(tiny, train, tmp_path, monkeypatch, family):
    """Weights, statistics, optimizer moments, step counts and dropout would each change the final weights."""
    steps, step = [], DataParallelStepper.step
    monkeypatch.setattr(DataParallelStepper, "step", lambda *arguments: steps.append(arguments[2]) or step(*arguments))
    weights = []
    for count in (0, 3):
        train(family, tiny[family] | {"WARMUP_TRAIN_STEPS": count, "SAVE_DIR": tmp_path / str(count)})
        weights.append(load_file(next((tmp_path / str(count)).glob("*.safetensors"))))
    shapes = 8 if family == "bert" else 1
    assert len(steps) == 4 + 3 * shapes + 4 and all(steps)
    assert all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())


@each_family
def test_seeds_differ_and_a_resolved_config_alone_repeats_its_run(tiny, train, monkeypatch, tmp_path, family):
    first = train(family, tiny[family] | {"SEED": ""}, "--runs", 2)
    assert first.log(0).value("seed") != first.log(1).value("seed") and first.curve(0) != first.curve(1)
    monkeypatch.chdir(tmp_path)
    for name, value in {"LR": "5", "SEED": "1", "NEXP": "4", "EVALDIR": "/nowhere"}.items():
        monkeypatch.setenv(name, value)
    again = train(family, {"NUM_WORKERS": 2}, "--config", first.logdir / "config_1.sh")
    assert again.curve() == first.curve(1) and len(list(again.logdir.glob("result_*"))) == 1


def test_a_given_seed_counts_up_and_no_log_is_overwritten(tiny, train):
    first = train("bert", tiny["bert"], "--runs", 2)
    (first.logdir / "result_0.txt").unlink()
    kept = (first.logdir / "result_1.txt").read_bytes()
    train("bert", tiny["bert"] | {"SEED": 20}, logdir=first.logdir)
    assert (first.logdir / "result_1.txt").read_bytes() == kept
    assert [first.log(index).value("seed") for index in (1, 2)] == [8, 20]


def test_runs_from_before_and_after_prepare_form_one_set(tiny, train, tmp_path, monkeypatch):
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "cache"))
    settings = tiny["llama_lora"] | {"TARGET": 9, "SEED": ""}
    first = train("llama_lora", settings, "--runs", 2)
    train("llama_lora", settings, command="prepare")
    assert "time to train" in train("llama_lora", settings, logdir=first.logdir).out


def test_saved_weights_are_never_overwritten(tiny, train, tmp_path):
    settings = tiny["bert"] | {"SAVE_DIR": tmp_path / "saved"}
    train("bert", settings, "--runs", 2)
    assert sorted(path.parent.name for path in tmp_path.glob("saved/*/model.safetensors")) == ["run_0", "run_1"]
    train("bert", settings).assert_refused("SAVE_DIR", "never overwritten")
    train("bert", settings | {"SAVE_DIR": settings["MODEL"]}).assert_refused("SAVE_DIR")


def test_cache_clear_is_true_only_after_the_drop(tiny, train, tmp_path, monkeypatch):
    monkeypatch.setattr(page_cache, "DROP_CACHES", control := tmp_path / "proc" / "drop_caches")
    without_root = train("bert", tiny["bert"] | {"CLEAR_CACHES": 1}).log().first("cache_clear")
    assert (without_root.value, without_root.metadata["method"]) == (True, "posix_fadvise")
    control.parent.mkdir()
    assert train("bert", tiny["bert"]).log().value("cache_clear") is False and not control.exists()
    assert train("bert", tiny["bert"] | {"CLEAR_CACHES": 1}).log().value("cache_clear") is True
    assert control.read_text() == "3"


def test_a_nan_loss_aborts_the_run_and_the_next_one_starts(tiny, train, tmp_path):
    settings = {"LR": 1e8, "NUMEPOCHS": 50, "EVAL_OFFSET": 49, "SAVE_DIR": tmp_path / "saved"}
    result = train("resnet", tiny["resnet"] | settings, "--runs", 2)
    for stop in (result.log(index).records[-1] for index in range(2)):
        assert (stop.key, stop.metadata["status"]) == ("run_stop", "aborted") and "loss is nan" in stop.metadata[
            "reason"
        ]
        assert stop.metadata["epoch_num"] < 25
    assert result.status == 1 and not list((tmp_path / "saved").iterdir())


def test_a_nan_metric_is_logged_as_null(tiny, train, monkeypatch):
    monkeypatch.setattr(LlamaLoraBenchmark, "evaluate", lambda _, __, batch: (batch["real"] * torch.nan, batch["real"]))
    result = train("llama_lora", tiny["llama_lora"])
    assert [record.value for record in result.log().all("eval_accuracy")] == [None]
    assert (result.status, result.log().records[-1].metadata["status"]) == (1, "aborted")


@each_family
def test_a_step_reads_no_value_back(tiny, family):
    benchmark, reads = make_benchmark(family, tiny[family] | {"COMPILE": 0}), []  # Without the CPU's own loops.

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith(("_local_scalar_dense", "nonzero", "masked_select", "_unique")):
                reads.append(function)
            return function(*args, **(kwargs or {}))

    stepper, batch = make_stepper(benchmark), benchmark.synthetic_batch(2, torch.Generator())
    with Watch():
        loss = stepper.step([batch, batch], 0.1)
        assert reads == []
        loss.item()
    assert reads


def test_a_terminal_gets_a_bar(tiny, train, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    shown = train("bert", tiny["bert"]).err
    assert all(part in shown for part in ("━", "step 4/4", "loss", "samples/s", "(target 1)"))
