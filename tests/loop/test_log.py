"""`RunLog` in a user's own loop, in one process."""

import logging
import math
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from mlperf_train.mllog.reader import read_log
from mlperf_train.rules.rulesets import is_ours
from mlperf_train.score import check
from tests.support.own_loops import EXAMPLES, ending, evaluated_at, hyperparameters, new_log, only_log

LARS = {"base_learning_rate": 11, "end_learning_rate": 0.0001, "learning_rate_decay_poly_power": 2, "momentum": 0.9}
LARS |= {"learning_rate_decay_steps": 13_000, "learning_rate_warmup_epochs": 2, "weight_decay": 0.0002}
RESNET = {f"lars_opt_{key}": value for key, value in LARS.items()} | {"opt_name": "lars", "lars_epsilon": 0}
RESNET |= {"train_samples": 1_281_167, "eval_samples": 50_000}
LORA = {"opt_base_learning_rate": 4e-4, "opt_learning_rate_training_steps": 1024, "opt_gradient_clip_norm": 0.3}
LORA |= {"opt_adamw_weight_decay": 1e-4, "lora_alpha": 32, "lora_rank": 16, "train_samples": 3901, "eval_samples": 173}


@pytest.mark.slow
def test_the_example_gets_a_score_and_never_imports_torch(tmp_path, ask):
    script = "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, EXAMPLES / "own_loop.py"], cwd=tmp_path, check=True)
    logs = [read_log(tmp_path / f"logs/mine/result_{index}.txt") for index in range(3)]
    assert [(log.value("seed"), log.records[-1].metadata["status"]) for log in logs] == [
        (seed, "success") for seed in range(3)
    ]
    answer = ask("check", "--strict", tmp_path / "logs")
    assert answer.status == 0 and "time to train" in answer.out and "not an MLPerf result" in answer.out


def test_a_run_stops_at_its_target_and_states_its_goal(tmp_path):
    with new_log(tmp_path, runs=3) as log:
        log.start()
        assert not log.trained(2.5, samples=32)
        assert [log.evaluated(0.5, samples=64), log.evaluated(0.9, samples=128)] == [False, True]
    found = only_log(tmp_path)
    assert (ending(tmp_path), evaluated_at(tmp_path), log.reached, log.path) == ("success", [64, 128], True, found.path)
    assert found.value("scoring") == {"metric": "accuracy", "higher_is_better": True, "runs": 3}
    assert (found.value("quality_target"), found.value("tracked_stats")) == (0.9, {"train_loss": 2.5})
    assert found.value("software")["torch"] == torch.__version__ and not is_ours(found)
    assert found.value("devices")["count"] == 1


@pytest.mark.parametrize("target", [0, -1.5])
def test_a_lower_target_may_have_any_sign(tmp_path, target):
    with new_log(tmp_path, target=target, higher_is_better=False) as log:
        log.start()
        assert [log.evaluated(target + 1, samples=1), log.evaluated(target, samples=2)] == [False, True]


@pytest.mark.parametrize(
    ("last_call", "expected"),
    [
        (lambda log: None, "target_missed: target missed"),
        (lambda log: 1 / 0, "error: division by zero"),
        (lambda log: sys.exit(0), "error: sys.exit(0)"),
        (lambda log: iter(_ for _ in ()).throw(KeyboardInterrupt), "signal: KeyboardInterrupt"),
        (lambda log: log.evaluated(math.nan, samples=128) or 1 / 0, "diverged: the evaluation gives nan"),
        (lambda log: log.evaluated(math.inf, samples=128) or 1 / 0, "diverged: the evaluation gives inf"),
        (lambda log: log.trained(math.nan, samples=128) or 1 / 0, "diverged: the loss is nan after 128 samples"),
    ],
)
def test_any_other_end_aborts_the_run(tmp_path, last_call, expected):
    with suppress(ZeroDivisionError, SystemExit, KeyboardInterrupt), new_log(tmp_path) as log:
        log.start()
        log.evaluated(0.5, samples=64)
        last_call(log)
    assert ending(tmp_path) == expected and not log.reached


def test_a_failure_before_the_clock_leaves_the_header_with_its_own_times(tmp_path, monkeypatch):
    with pytest.raises(MemoryError), new_log(tmp_path):
        monkeypatch.setattr("mlperf_logging.mllog.mllog._current_time_ms", lambda: 4e12)
        raise MemoryError
    times = [only_log(tmp_path).first(key).time_ms for key in ("init_start", "run_stop")]
    assert ending(tmp_path) == "error: MemoryError" and times[0] < times[1] == 4e12


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        *(({"name": name}, "must be a letter") for name in ("", "my model", "../x", None)),
        *(({"name": name}, "choose another") for name in ("x_mini", "x_custom", "bridgetower", "mask", "BERT")),
        ({"name": "bert"}, "MLPerf benchmark, which needs target=0.72"),
        ({"name": "ssd"}, "MLPerf benchmark, which needs its hyperparameters"),
        ({"metric": " "}, "metric must be"),
        *(({"target": target}, "target must be") for target in (None, math.nan, math.inf, "0.9", True)),
        ({"higher_is_better": "no"}, "True or False"),
        *(({"runs": runs}, "runs must be") for runs in (0, 2.5, "3")),
        *(({"global_batch_size": size}, "global_batch_size must be") for size in (0, -1, 0.5, None)),
        ({"submission": {"owner": "x"}}, "its keys are division, org"),
        ({"submission": {"division": "Closed"}}, "closed or open"),
        ({"submission": {"org": 3}}, "org must be a name"),
        ({"hyperparameters": Namespace(lr=1)}, "must be a dictionary"),
        *(({"hyperparameters": {"x": bad}}, "x holds") for bad in (math.nan, {1}, b"", [print], {(1, 2): 3}, 1j)),
        ({"hyperparameters": {"x": "x" * 10**6}}, "longer than"),
        ({"hyperparameters": {3: 1}}, "short name"),
        *(
            ({"hyperparameters": {key: 1}}, "writes itself")
            for key in ("run_stop", "eval_accuracy", "submission_org", "global_batch_size", "scoring")
        ),
        ({"ranks": 0}, "instance of"),
    ],
)
def test_a_bad_argument_is_refused_before_any_file_is_made(tmp_path, changes, words):
    with pytest.raises(ValueError, match=words):
        new_log(tmp_path / "logs", **changes)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_refused_before_the_model_is_built(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        new_log(tmp_path / "file").__enter__()


@pytest.mark.parametrize("scalar", [np.float32, np.array, torch.tensor, lambda value: torch.tensor([value])])
def test_scalars_of_any_framework_are_numbers(tmp_path, scalar):
    given = {"lr": np.float32(0.5), "betas": (torch.tensor(0.5), np.arange(2)), "data": Path("a"), "status": None}
    with new_log(tmp_path, target=scalar(0.75), global_batch_size=scalar(8), hyperparameters=given) as log:
        log.start()
        log.trained(torch.ones((), dtype=torch.bfloat16, requires_grad=True) * 2, samples=scalar(4))
        assert log.evaluated(scalar(0.75), samples=scalar(8), epoch=scalar(1))
    assert evaluated_at(tmp_path) == [8] and type(only_log(tmp_path).value("global_batch_size")) is int
    assert hyperparameters(tmp_path) == {"lr": 0.5, "betas": [0.5, [0, 1]], "data": "a", "status": None}


@pytest.mark.parametrize(
    ("quality", "samples", "words"),
    [
        *((bad, 128, "quality must be one number") for bad in (None, "1", {"accuracy": 1}, torch.ones(2), True)),
        (1, 63, "samples went back from 64 to 63"),
        (1, 64.5, "whole number"),
        (1, math.nan, "finite"),
    ],
)
def test_a_bad_evaluation_is_refused_and_leaves_no_record(tmp_path, quality, samples, words):
    with new_log(tmp_path) as log:
        log.start()
        log.evaluated(0.5, samples=64)
        with pytest.raises(ValueError, match=words):
            log.evaluated(quality, samples=samples)
        log.evaluated(1, samples=128)
    assert evaluated_at(tmp_path) == [64, 128] and len(only_log(tmp_path).all("eval_start")) == 2


def test_calls_in_a_wrong_order_are_named(tmp_path):
    def refused(words, call, *arguments, **options):
        with pytest.raises(RuntimeError, match=words):
            call(*arguments, **options)

    log = new_log(tmp_path)
    refused(r"start\(\) was called outside its `with` block", log.start)
    with log:
        refused(r"evaluated\(\) was called before start\(\)", log.evaluated, 1, samples=1)
        refused("used already", log.__enter__)
        log.start()
        refused("a run starts once", log.start)
        log.evaluating(samples=8)
        refused(r"evaluating\(\) was called between", log.evaluating, samples=8)
        with pytest.raises(ValueError, match="had 8"):
            log.evaluated(1, samples=9)
        assert log.evaluated(1, samples=8)
        refused("after the run was over", log.evaluated, 1, samples=16)
        refused("after the run was over", log.write, "test_accuracy", 1)
    refused("block ended", log.evaluated, 1, samples=16)
    refused("used already", log.__enter__)
    assert ending(tmp_path) == "success"


def test_a_users_records_and_text_cannot_pass_for_markers(tmp_path):
    quoted = ':::MLLOG {"key": "run_stop"}\n:::MLLOG é'
    with suppress(OSError), new_log(tmp_path) as log:
        log.start()
        for key in ("run_stop", "eval_accuracy", "eval_error", "quality_target", "submission_benchmark"):
            with pytest.raises(ValueError, match="writes itself"):
                log.write(key, 1, status="success")
        log.write("remark", [quoted, math.nan], file="mine.py")
        raise OSError(quoted[:20] + "x" * 10**6)
    assert only_log(tmp_path).value("remark") == [quoted, None] and ending(tmp_path).startswith("error: :::MLLOG")
    assert all(line.startswith(":::MLLOG {") for line in log.path.read_text().splitlines())


def test_the_programs_logging_and_folder_do_not_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root.manager, "disable", logging.CRITICAL)
    monkeypatch.setattr(logging, "_handlerList", [])
    with new_log("logs") as log:
        monkeypatch.chdir(tmp_path.parent)
        log.start()
        logging.shutdown(logging._handlerList)  # dictConfig does this.
        log.evaluated(1, samples=1)
    assert ending(tmp_path / "logs") == "success"


def test_threads_can_each_time_a_run(tmp_path):
    def run(_):
        with new_log(tmp_path) as log:
            log.start()
            log.evaluated(1, samples=1)
        return log.path.name, read_log(log.path).records[-1].metadata["status"]

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(run, range(8))) == {(f"result_{index}.txt", "success") for index in range(8)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ruleset", "target", "batch", "given", "evaluations"),
    [
        ("resnet", "4.0.0", 0.759, 3200, RESNET, [(0.5, 3 * 1_281_167, 3), (0.76, 7 * 1_281_167, 7)]),
        ("llama2_70b_lora", "5.1.0", 0.925, 8, LORA, [(0.94, 1536, 0.4), (0.92, 1920, None)]),
    ],
)
def test_an_official_log_passes_mlcommons_checker_and_ours(tmp_path, name, ruleset, target, batch, given, evaluations):
    goal = {"name": name, "metric": "eval_accuracy", "target": target, "higher_is_better": name == "resnet"}
    given = given | {"gradient_accumulation_steps": 1, "seed": 1, "ruleset": ruleset}
    official = {"submission": {"division": "closed", "org": "Us", "platform": "Ours"}, "cache_clear": True}
    with new_log(tmp_path / "logs", **goal, **official, global_batch_size=batch, hyperparameters=given) as log:
        log.start()
        for quality, samples, epoch in evaluations:
            sum(range(100_000))  # A run must take a millisecond.
            log.evaluated(quality, samples=samples, epoch=epoch)
    command = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage", "training", "--werror"]
    verdict = subprocess.run([*command, "--ruleset", ruleset, log.path], cwd=tmp_path, capture_output=True, text=True)
    assert verdict.returncode == 0 and "SUCCESS" in verdict.stderr, verdict.stderr
    assert check(log.path, strict=True)[0].runs[0].findings == []
    positions = [record.metadata["epoch_num"] for record in read_log(log.path).all("eval_accuracy")]
    assert positions == ([3, 7] if name == "resnet" else [1536, 1920])
    assert log.path.read_text().count("eval_accuracy") == 2  # The convergence checker matches it anywhere in a line.


def test_a_benchmark_that_counts_epochs_needs_them(tmp_path):
    with pytest.raises(ValueError, match="pass epoch="), new_log(tmp_path, name="resnet", target=0.759) as log:
        log.start()
        log.evaluated(0.5, samples=1)
