"""Runs that SIGKILL ends, each in a process of its own."""

import os
import random
import signal
import threading
import time
from functools import partial
from itertools import count

import pytest
import torch

from mlperf_train.commands import saving
from mlperf_train.commands.stored_runs import locked
from mlperf_train.engine.checkpoints import store
from mlperf_train.engine.checkpoints.saver import Saver
from mlperf_train.engine.progress import Progress
from mlperf_train.errors import InputError
from mlperf_train.score import check, read_log
from tests.support.helpers import flags
from tests.support.interruptions import STATEFUL, record_losses, recorded_losses, weights_in
from tests.support.ranks import fork_ranks

pytestmark = pytest.mark.slow

EVERY = 6


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_a_moment(folder, kind, number, seconds):
    """Die at a save's operation on files with this number, or some seconds after the start or after that step."""
    calls = count()

    def queueing(_, step):
        (folder / f"began-{step}").touch()
        if kind == "step" and next(calls) == number:
            threading.Timer(seconds, die).start()

    def counted(operation, *arguments, **options):
        if threading.current_thread().name.startswith("checkpoint") and next(calls) == number:
            die()
        return operation(*arguments, **options)

    record_losses(folder / "losses")
    Progress.queueing = queueing
    if kind == "start":
        threading.Timer(seconds, die).start()
    if kind == "save":
        os.fsync, os.rename, torch.save = (partial(counted, each) for each in (os.fsync, os.rename, torch.save))


@pytest.fixture
def start(tmp_path):
    numbers = count()

    def attempt(settings, before=None, ranks=1):
        places = {"CHECKPOINT_DIR": tmp_path / "checkpoints", "LOGDIR": tmp_path / "logs", "SEED": 7}
        return fork_ranks(ranks, ["run", STATEFUL, *flags(places | settings)], tmp_path / str(next(numbers)), before)

    return attempt


def test_twenty_kills_cost_at_most_one_interval_each(start, train, tmp_path, monkeypatch):
    settings = {"MAX_STEPS": 400, "EVAL_STEPS": 16, "SEED": 7}
    record_losses(tmp_path / "unbroken-losses", monkeypatch.setattr)
    train(STATEFUL, settings | {"SAVE_DIR": tmp_path / "unbroken"})
    settings |= {"SAVE_DIR": tmp_path / "saved", "CHECKPOINT_EVERY": EVERY}

    chance, folder, inside_a_save = random.Random(0), tmp_path / "checkpoints/mlperf-train-run-1", 0
    kinds = ["start", *chance.sample(["start"] * 2 + ["step"] * 9 + ["save"] * 8, 19)]
    for kind in kinds:
        moment = (
            chance.randrange(110 if kind == "save" else 2 * EVERY),
            chance.uniform(0, 0.1 if kind == "start" else 0.01),
        )
        drafts = set(folder.glob("*.partial"))
        result = start(settings, partial(die_at_a_moment, tmp_path, kind, *moment))
        assert result.status == -signal.SIGKILL, result.err
        inside_a_save += bool(set(folder.glob("*.partial")) - drafts)
        begun = max((int(path.name.removeprefix("began-")) + 1 for path in tmp_path.glob("began-*")), default=0)
        saved = [store.Saved(path).manifest.step for path in store.published_in(folder)] if folder.exists() else []
        assert begun - max(saved, default=0) <= EVERY and len(saved) <= 2
    assert inside_a_save >= 6

    result = start(settings | {"CHECKPOINT_EVERY": 200}, partial(record_losses, tmp_path / "losses"))
    assert result.status == 1 and "warning" not in result.err, result.err
    assert set(recorded_losses(tmp_path / "losses")) == set(recorded_losses(tmp_path / "unbroken-losses"))
    torch.testing.assert_close(weights_in(tmp_path / "saved"), weights_in(tmp_path / "unbroken"), rtol=0, atol=0)
    [scored] = check(tmp_path / "logs")[0].runs
    assert len(scored.interruptions) >= 16
    assert {each.severity for each in scored.findings if each.rule == "interrupted"} == {"warning"}
    assert [path.name for path in folder.iterdir()] == ["run.json"]


def die_while_saving_the_weights():
    saving.place_weights = lambda *_, **__: die()


def test_weights_that_a_kill_left_unsaved_are_regained(start, train, tmp_path):
    train(STATEFUL, {"SEED": 7, "SAVE_DIR": tmp_path / "unbroken"})
    settings = {"SAVE_DIR": tmp_path / "saved", "CHECKPOINT_EVERY": 4}
    assert start(settings, die_while_saving_the_weights).status == -signal.SIGKILL
    log = (tmp_path / "logs/result_0.txt").read_bytes()
    assert "already finished" in start({}).err  # Without SAVE_DIR, the checkpoints must stay.
    assert "steps 4 to 6 run again" in start(settings).err and (tmp_path / "logs/result_0.txt").read_bytes() == log
    torch.testing.assert_close(weights_in(tmp_path / "saved"), weights_in(tmp_path / "unbroken"), rtol=0, atol=0)
    assert not list(tmp_path.glob("saved/.*")) and "run again" not in start(settings).err


def test_a_second_command_on_the_same_folder_is_refused(start, tmp_path):
    with locked(tmp_path / "checkpoints"):
        result = start({})
    assert result.status == 2 and "another command is using" in result.err and not (tmp_path / "logs").exists()


def fail_on_rank_1():
    write = store.write_rank

    def write_or_fail(draft, rank, *arguments):
        if rank == 1 and draft.name.startswith("step_2."):
            time.sleep(0.2)
            raise InputError("this node's disk has failed")
        write(draft, rank, *arguments)

    store.write_rank = write_or_fail


def test_a_rank_that_cannot_write_stops_the_run_and_spoils_nothing(start, tmp_path):
    result = start({"CHECKPOINT_EVERY": 1}, fail_on_rank_1, ranks=2)
    assert result.status == 2 and "disk has failed" in result.err and "Traceback" not in result.err, result.err
    assert [path.name for path in tmp_path.glob("checkpoints/*/step_*")] == ["step_1"]
    assert "set BATCHSIZE=16 and GRADIENT_STEPS=2" in start({}).err
    assert start({"BATCHSIZE": 16, "GRADIENT_STEPS": 2}).status == 1
    assert read_log(tmp_path / "logs/result_0.txt").first("run_resume").metadata["step"] == 1


def write_for_eight_steps_on_rank_1():
    """However fast the steps and the disk are, rank 0's write takes no step, and rank 1's takes eight."""
    write, poll, may_write = store.write_rank, Saver.poll, threading.Semaphore(0)

    def write_when_allowed(draft, rank, *arguments):
        assert rank == 0 or may_write.acquire(timeout=60), "training has waited for the disk"
        write(draft, rank, *arguments)

    def poll_after_the_write(saver, step):
        if (save := saver._save) and step == save.step + 8:
            may_write.release()
            (save.published or save.written).result()
        elif save and save.published:
            save.written.result()
        return poll(saver, step)

    store.write_rank, Saver.poll = write_when_allowed, poll_after_the_write


def test_the_default_interval_grows_until_the_slowest_disk_is_idle_half_of_the_time(start, tmp_path):
    """It starts at the four steps between evaluations."""
    result = start({"MAX_STEPS": 48, "EVAL_STEPS": 4}, write_for_eight_steps_on_rank_1, ranks=2)
    assert result.status == 1 and "Traceback" not in result.err, result.err
    assert [each.value for each in read_log(tmp_path / "logs/result_0.txt").all("checkpoint_saved")] == [2, 18, 34]
    assert result.err.count("the checkpoint of step 2 is still being written") == 2
