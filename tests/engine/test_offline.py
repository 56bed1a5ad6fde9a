"""Evaluation after training: the time of run_stop, the saved weights, and what a kill leaves."""

import json
import os
import re
import shlex
import shutil
import time
import weakref

import pytest
import torch
from safetensors.torch import load_file

from mlperf_train import trials
from mlperf_train.benchmarks.stable_diffusion.quality import PictureQuality
from mlperf_train.cli import main
from mlperf_train.commands.outputs import TRIAL_VARIABLE, files_of_trial
from mlperf_train.engine.steppers.bucketed import ShardedAdamWStepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.errors import InputError
from mlperf_train.score import check
from tests.support.helpers import flags

NAME = "stable_diffusion"
MISS, HIT = {"FID": 5.0, "CLIP": 0.1}, {"FID": 5.0, "CLIP": 0.95}


@pytest.fixture
def settings(tiny):
    brief = {"MAX_STEPS": 3, "CHECKPOINT_STEPS": 1, "WARMUP_TRAIN_STEPS": 0, "SAMPLING_STEPS": 1, "TARGET": 10}
    return tiny[NAME] | brief | {"BATCHSIZE": 7}


@pytest.fixture
def script(monkeypatch):
    """Replace the evaluations' results. A function among them is called in place of one."""

    def use(*results):
        remaining = iter(results)
        monkeypatch.setattr(PictureQuality, "compute", lambda *_: each() if callable(each := next(remaining)) else each)

    return use


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def test_the_time_and_the_weights_are_those_of_the_first_checkpoint_that_passes(settings, train, script, ask, tmp_path):
    script(MISS, HIT, MISS, MISS)
    result = train(NAME, settings | {"SAVE_DIR": tmp_path / "passed"})
    log, (run,) = result.log(), check(result.logdir)[0].runs
    assert result.status == 0 and run.compliant and run.samples_to_converge == 2 * 7
    assert run.minutes == (log.all("block_stop")[1].time_ms - log.first("run_start").time_ms) / 60_000
    assert [each.metadata["metric"] for each in log.all("eval_accuracy")] == ["FID", "CLIP"] * 2
    left = {str(path.relative_to(result.logdir)) for path in result.logdir.rglob("*")}
    assert left == {"result_0.txt", "config_0.sh", "samples_0", "samples_0/step_1.png", "samples_0/step_2.png"}
    assert "skipped" not in (answer := ask(result.logdir)).out + answer.err
    missed = train(NAME, settings | {"MAX_STEPS": 2, "SAVE_DIR": tmp_path / "shorter"})
    seconds = (missed.log().all("block_stop")[-1].time_ms - missed.log().first("run_start").time_ms) / 1000
    assert missed.status == 1 and check(missed.logdir)[0].runs[0].samples_per_second == pytest.approx(2 * 7 / seconds)
    torch.testing.assert_close(weights(tmp_path / "passed"), weights(tmp_path / "shorter"), rtol=0, atol=0)

    log.path.write_text(log.path.read_text().replace('"value": 0.95', '"value": 0.85'))
    assert [finding.rule for finding in check(log.path)[0].runs[0].findings] == ["target"]


def test_a_checkpoint_is_timed_after_the_device_has_finished_its_step(settings, train, script, monkeypatch):
    finished = []

    def read_async(_, scalar):
        return lambda: time.sleep(0.01) or finished.append(int(time.time() * 1000)) or scalar.item()

    monkeypatch.setattr("mlperf_train.backends.cpu.backend.CpuBackend.read_async", read_async)
    script(HIT, HIT)
    stop = train(NAME, settings).log().first("run_stop")
    assert finished[0] <= stop.time_ms < finished[1]


def test_the_trained_model_and_its_optimizer_are_freed_first(settings, train, script, monkeypatch):
    steppers, step = weakref.WeakSet(), ShardedAdamWStepper.step
    monkeypatch.setattr(ShardedAdamWStepper, "step", lambda self, *rest: steppers.add(self) or step(self, *rest))
    script(lambda: MISS if steppers else HIT, MISS, MISS)
    assert train(NAME, settings | {"SHARDING": "optimizer"}).status == 0


def test_an_evaluation_without_a_number_aborts_the_run(settings, train, script):
    script(HIT | {"FID": float("nan")})
    result = train(NAME, settings)
    assert (result.status, result.log().first("run_stop").metadata["cause"]) == (1, "diverged")


def test_another_target_is_timed_to_its_own_checkpoint_and_other_targets_do_not_mix(settings, train, script, score):
    script(MISS, HIT, HIT, HIT)
    result = train(NAME, settings)
    log, (scored,) = result.log(), score(result.logdir, "--target", "CLIP=0.05")[1]
    assert scored["runs"][0]["minutes"] == (log.first("block_stop").time_ms - log.first("run_start").time_ms) / 60_000
    assert [finding["rule"] for finding in scored["findings"]] == ["run-count"]

    script(HIT, HIT, HIT, HIT)
    logdir = train(NAME, settings | {"CLIP_TARGET": 0.2, "SEED": 1}).logdir
    train(NAME, settings | {"CLIP_TARGET": 0.3, "SEED": 2}, logdir=logdir)
    assert "differ in quality_targets.CLIP" in str(score(logdir)[1])
    assert "mixed-runs" not in str(score(logdir, "--target", "CLIP=0.5")[1])


def diverge_at(step, monkeypatch):
    losses = iter([1.0] * (step - 1) + [float("nan")])
    monkeypatch.setattr("mlperf_train.backends.cpu.backend.CpuBackend.read_async", lambda *_: losses.__next__)


@pytest.mark.parametrize(("step", "evaluated"), [(2, 0), (3, 1), (4, 1)])
def test_a_run_that_diverges_first_keeps_the_checkpoint_to_resume_from(
    settings, train, script, tmp_path, monkeypatch, step, evaluated
):
    diverge_at(step, monkeypatch)
    script(MISS)
    stored = {"CHECKPOINT_DIR": tmp_path / "state", "CHECKPOINT_EVERY": 1}
    result = train(NAME, settings | stored | {"MAX_STEPS": 6, "CHECKPOINT_STEPS": 2})
    stop = result.log().first("run_stop").metadata
    assert (result.status, stop["cause"], stop["reason"]) == (1, "diverged", f"the loss is nan at step {step}")
    assert len(result.log().all("eval_stop")) == evaluated and f"because {stop['reason']}" in result.err
    assert list(tmp_path.glob("state/*/step_*")) and not list(tmp_path.rglob("unevaluated_*"))


def test_a_divergence_after_the_checkpoint_that_passes_does_not_undo_it(settings, train, script, tmp_path, monkeypatch):
    script(MISS, HIT, MISS, fail, HIT)
    train(NAME, settings | {"SAVE_DIR": tmp_path / "sound"})
    diverge_at(3, monkeypatch)
    settings |= {"SAVE_DIR": tmp_path / "diverged"}
    result = train(NAME, settings, logdir=train(NAME, settings).logdir)  # The first evaluation is interrupted.
    log, (run,) = result.log(), check(result.logdir)[0].runs
    assert result.status == 0 and run.compliant and "warning: the loss is nan at step 3" in result.err
    assert run.minutes == (log.all("block_stop")[1].time_ms - log.first("run_start").time_ms) / 60_000
    torch.testing.assert_close(weights(tmp_path / "diverged"), weights(tmp_path / "sound"), rtol=0, atol=0)


@pytest.mark.parametrize("stored", [False, True], ids=["beside the log", "in CHECKPOINT_DIR"])
def test_a_kill_during_evaluation_loses_no_training(settings, train, script, tmp_path, monkeypatch, stored):
    def run(folder, **changes):
        places = {"SAVE_DIR": folder / "saved"} | ({"CHECKPOINT_DIR": folder / "state"} if stored else {})
        return train(NAME, settings | {"SEED": ""} | places | changes, logdir=folder / "logs")

    script(MISS, lambda: shutil.copytree(tmp_path / "whole", tmp_path / "killed") and HIT)
    whole = run(tmp_path / "whole")
    monkeypatch.setattr(DataParallelStepper, "step", None)
    script(HIT)
    again = run(tmp_path / "killed")
    assert again.status == 0 and "already trained" in again.err and not list(tmp_path.rglob("unevaluated_*"))
    runs = [check(each.logdir)[0].runs for each in (whole, again)]
    assert [(each.minutes, each.findings) for each in runs[1]] == [(runs[0][0].minutes, [])]
    torch.testing.assert_close(weights(tmp_path / "killed/saved"), weights(tmp_path / "whole/saved"), rtol=0, atol=0)


def fail():
    raise InputError("out of memory")


def test_after_an_error_only_the_same_run_continues_also_in_a_requeued_job(
    settings, train, script, tmp_path, monkeypatch
):
    script(fail, MISS, MISS, MISS, HIT, HIT)
    monkeypatch.setenv(TRIAL_VARIABLE, "first")
    failed = train(NAME, settings, logdir=(logs := tmp_path / "logs"))
    assert failed.status == 2 and not failed.log().first("run_stop")
    record = trials._resume(trials.Record(logs / "job_1.json", [trials.Trial(1, 7, "first")]))
    assert (
        record.trials[0].state == "cut" and json.loads((logs / "unevaluated_0/trained.json").read_text())["seed"] == 7
    )
    os.environ[TRIAL_VARIABLE] = "other"
    other = train(NAME, settings | {"LR": 0.5e-3}, logdir=logs)
    assert "stays unevaluated, because its run has LR=" in other.err and not other.log(0).first("run_stop")
    os.environ[TRIAL_VARIABLE] = "again"
    assert train(NAME, settings, logdir=logs).log(0).first("run_stop").metadata["status"] == "success"
    assert files_of_trial(logs, "again").index == 0 and len(list(logs.glob("result_*"))) == 2


def test_the_advised_flags_finish_only_the_interrupted_run_of_several(settings, train, script, monkeypatch):
    script(HIT, HIT, fail, HIT, HIT)
    failed = train(NAME, settings, "--runs", 3)
    monkeypatch.setattr(DataParallelStepper, "step", None)
    advised = shlex.split(re.findall("the same command with `(.*)`", failed.err)[-1])
    assert train(NAME, settings, *advised, logdir=failed.logdir).status == 0
    assert [run.converged for run in check(failed.logdir)[0].runs] == [True, True]


def test_a_sweep_continues_an_interrupted_evaluation(settings, script, tmp_path, monkeypatch):
    monkeypatch.setattr("mlperf_train.commands.sweep.training.call", lambda command, **_: main(command[3:]))
    command = ["sweep", NAME, *flags(settings), "--vary=GUIDANCE=3", "--runs=1", f"--logdir={tmp_path / 'sweep'}"]
    script(MISS, fail, HIT)
    assert main(command) == 1
    monkeypatch.setattr(DataParallelStepper, "step", None)
    assert main(command) == 0 and [path.name for path in tmp_path.rglob("result_*")] == ["result_0.txt"]


def test_too_little_space_for_the_checkpoints_is_refused_before_the_clock(settings, train, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 2_000_000))
    result = train(NAME, settings)
    result.assert_refused("3 checkpoint(s)", "CHECKPOINT_DIR")
    assert not list(result.logdir.iterdir())
