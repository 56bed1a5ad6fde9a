"""On an accelerator, training goes on while another process computes mAP. That changes nothing but the time."""

import os
import signal
from functools import partial
from itertools import cycle

import pytest
import torch

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.benchmarks.retinanet import detections
from mlperf_train.benchmarks.retinanet.metric import MeanAveragePrecision
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.host.worker import Worker
from mlperf_train.mllog.markers import MARKERS
from mlperf_train.score import check
from tests.support.interruptions import Interrupter, weights_in
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
NAME, AT_ONCE = "retinanet", {"TARGET": 1e-9}


def act_like_an_accelerator(patch=setattr, late_rank="0"):
    """On one rank, each result arrives just after a step."""
    answers = cycle([False, True] if os.environ.get("RANK", "0") == late_rank else [True])
    patch(CpuBackend, "is_the_host", False)
    patch(Worker, "is_done", lambda self: next(answers))
    patch(detections, "_MIN_SCORE", 0)  # After a few steps, no score reaches the real limit.


@pytest.fixture
def settings(tiny, monkeypatch):
    """An epoch has four steps of four images."""
    act_like_an_accelerator(monkeypatch.setattr)
    return tiny[NAME] | {"BATCHSIZE": 4, "NUM_WORKERS": 1, "WARMUP_TRAIN_STEPS": 0}


def markers(result):
    """Return each marker after the first block, with its position in steps."""
    records = [record for record in result.log().records if record.key in MARKERS]
    return [f"{each.key} {each.metadata['samples_count'] // 4}" for each in records[5:]]


def findings(result):
    return {finding.rule for finding in check(result.logdir)[0].runs[0].findings}


def test_a_result_that_misses_arrives_during_the_next_block_and_the_last_is_awaited(train, settings):
    overlapped, waiting = train(NAME, settings), train(NAME, settings | {"NUM_WORKERS": 0})
    assert markers(overlapped) == [
        *("block_stop 4", "eval_start 4", "block_start 4", "eval_accuracy 4", "eval_stop 4"),
        *("block_stop 8", "eval_start 8", "eval_accuracy 8", "eval_stop 8", "run_stop 8"),
    ]
    assert markers(waiting)[2] == "eval_accuracy 4"
    assert overlapped.curve() == waiting.curve() and min(waiting.curve()) > 0
    assert findings(overlapped) == findings(waiting)


def test_all_ranks_stop_once_the_last_has_its_result_and_the_evaluated_weights_are_saved(train, settings, tmp_path):
    alone = {"NUM_WORKERS": 0, "GRADIENT_STEPS": 2, "SAVE_DIR": tmp_path / "waiting"}
    waiting = train(NAME, settings | AT_ONCE | alone)
    settings |= AT_ONCE | {"BATCHSIZE": 2, "SAVE_DIR": tmp_path / "overlapped"}
    two = run_ranks(2, NAME, settings, tmp_path / "two", before=partial(act_like_an_accelerator, late_rank="1"))
    assert (two.status, findings(two)) == (0, set()), two.err
    assert markers(two)[1:] == [
        *("eval_start 4", "block_start 4", "block_stop 5", "eval_accuracy 4", "eval_stop 4", "run_stop 4")
    ]
    assert two.curve() == pytest.approx(waiting.curve(), rel=1e-3)
    run, start, pause = check(two.logdir)[0].runs[0], two.log().first("run_start"), two.log().first("eval_start")
    assert run.samples_to_converge == pytest.approx(16, abs=3)
    stop, result = two.log().first("run_stop"), two.log().first("eval_stop")
    trained_ms = pause.time_ms - start.time_ms + stop.time_ms - result.time_ms
    assert run.training_minutes == pytest.approx(trained_ms / 60_000)
    # One more step of Adam would move most weights by the rate, which is 0.001.
    torch.testing.assert_close(weights_in(tmp_path / "overlapped"), weights_in(tmp_path / "waiting"), atol=2e-4, rtol=0)


def test_a_loss_that_diverges_after_a_passing_evaluation_spoils_nothing(train, settings, monkeypatch):
    step, factors = DataParallelStepper.step, iter([1] * 4 + [float("nan")] * 4)
    monkeypatch.setattr(DataParallelStepper, "step", lambda *arguments: step(*arguments) * next(factors))
    monkeypatch.setattr(Worker, "is_done", lambda self: False)
    result = train(NAME, settings | AT_ONCE)
    assert result.status == 0
    assert markers(result)[-4:] == ["block_stop 5", "eval_accuracy 4", "eval_stop 4", "run_stop 4"]


@pytest.mark.parametrize("step", [4, 5])
def test_a_checkpoint_waits_for_the_result_so_that_a_resumed_run_has_it(train, settings, monkeypatch, tmp_path, step):
    monkeypatch.setattr(Worker, "is_done", lambda self: False)
    runs = Interrupter(tmp_path, train, monkeypatch)
    whole = runs.unbroken(NAME, settings, step=step)
    resumed = runs.resumed(NAME, settings)
    runs.assert_alike(resumed, whole, tolerance=0)
    assert len(whole.evaluations) == 2 and findings(resumed.result) == findings(whole.result) | {"interrupted"}
    assert not check(whole.result.logdir)[0].runs[0].interruptions


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_death_of_that_process_aborts_the_run_with_a_message(train, settings, monkeypatch):
    monkeypatch.setattr(MeanAveragePrecision, "host_work", lambda self, world: die)
    result = train(NAME, settings)
    assert result.status == 2 and "computes the metric was killed by SIGKILL" in result.err
    assert result.log().first("run_stop").metadata["cause"] == "error"


def test_that_process_ends_with_its_rank():
    with Worker("it") as worker:
        worker.start(os.getpid)
        assert worker.result() != os.getpid() and not worker.is_done()
        worker._connection.close()  # The kernel does this when the rank is killed.
        worker._process.join(30)
        assert worker._process.exitcode == 0
