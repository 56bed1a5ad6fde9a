"""The clock, seeds, and how a run ends."""

import json
import shutil
import sys

import pytest
import torch

from mlperf_train.benchmarks.llama_lora.benchmark import LlamaLoraBenchmark
from mlperf_train.host import page_cache


def test_a_run_stops_at_the_first_evaluation_that_reaches_the_target(tiny, train):
    first = train("llama_lora", tiny["llama_lora"]).log().value("eval_accuracy")
    result = train("llama_lora", tiny["llama_lora"] | {"TARGET": first}, "--json")
    assert (result.status, len(result.log().all("eval_accuracy"))) == (0, 1)
    assert result.log().records[-1].metadata["status"] == "success"
    assert json.loads(result.out)["sets"][0]["estimate_minutes"] > 0
    assert f"eval {first:.4f} (target {first:g})" in result.err and "samples/s" in result.err


@pytest.mark.slow
def test_images_that_are_noise_until_run_start_give_the_same_run(tiny, train, tmp_path, on_marker):
    """This holds however a sample might be read."""
    expected, source = train("resnet", tiny["resnet"]).curve(), tiny["resnet"]["DATADIR"]
    for image in shutil.copytree(source, tmp_path / "data").rglob("*.png"):
        image.write_text("noise")
    on_marker("run_start", lambda: shutil.copytree(source, tmp_path / "data", dirs_exist_ok=True))
    assert train("resnet", tiny["resnet"] | {"DATADIR": tmp_path / "data", "NUM_WORKERS": 2}).curve() == expected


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
        assert (stop.key, stop.metadata["status"], stop.metadata["cause"]) == ("run_stop", "aborted", "diverged")
        assert "loss is nan" in stop.metadata["reason"]
        assert stop.metadata["epoch_num"] < 25
    assert result.status == 1 and not list((tmp_path / "saved").iterdir())


def test_a_nan_metric_is_logged_as_null(tiny, train, monkeypatch):
    monkeypatch.setattr(LlamaLoraBenchmark, "evaluate", lambda _, __, batch: (batch["real"] * torch.nan, batch["real"]))
    result = train("llama_lora", tiny["llama_lora"])
    assert [record.value for record in result.log().all("eval_accuracy")] == [None]
    assert (result.status, result.log().records[-1].metadata["status"]) == (1, "aborted")


def test_a_terminal_gets_a_bar(tiny, train, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    shown = train("bert", tiny["bert"]).err
    assert all(part in shown for part in ("━", "step 4/4", "loss", "samples/s", "(target 1)"))
