"""The same command continues its runs from CHECKPOINT_DIR, or says why it cannot."""

import json
import math
import os
import pickle
import shutil
import signal
import threading
import zlib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.cli import main
from mlperf_train.engine.checkpoints import store
from mlperf_train.engine.checkpoints.saver import Saver
from mlperf_train.engine.progress import Progress
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.host.signals import Stopped
from mlperf_train.interface import dataset_benchmark
from mlperf_train.mllog.run_log import RunLog
from mlperf_train.score import read_log
from tests.support.assets import stock_llama
from tests.support.full_disk import file_size_limit
from tests.support.helpers import ROOT, Result, flags
from tests.support.interruptions import STATEFUL, weights_in

FORMAT_1 = ROOT / "tests/support/fixtures/checkpoint_format_1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Call the command in `tmp_path`. `stop_at` is a key and a count: a signal follows that record."""
    monkeypatch.chdir(tmp_path)
    write = RunLog.write

    def call(changes=None, stop_at=(None, 0), name=STATEFUL):
        seen = []
        dataset_benchmark._opened.cache_clear()  # A new process would build the data sets again.

        def write_and_stop(log, key, *value, **metadata):
            write(log, key, *value, **metadata)
            seen.append(key)
            if (key, seen.count(key)) == stop_at:
                raise Stopped(signal.SIGTERM)

        monkeypatch.setattr(RunLog, "write", write_and_stop)
        settings = {"CHECKPOINT_DIR": "kept", "CHECKPOINT_EVERY": 1, "LOGDIR": "logs"} | (changes or {})
        capsys.readouterr()
        return Result(main(["run", name, *flags(settings)]), *capsys.readouterr(), Path(settings["LOGDIR"]))

    return call


@pytest.fixture
def stopped(run):
    """Return the folder of a run that has the checkpoints of steps 1 and 2."""
    assert run(stop_at=("checkpoint_saved", 2)).status == 143
    return Path("kept/mlperf-train-run-1")


def steps_resumed(log):
    return [each.metadata["step"] for each in log.all("run_resume")]


def files_under(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(attempt, *words):
    before, result = files_under(), attempt()
    assert result.status == 2 and all(word in result.err.splitlines()[-1] for word in words), result.err
    assert files_under() == before


def test_a_set_without_logdir_or_seed_keeps_continues_and_adds_runs(run, score):
    settings = {"LOGDIR": "", "NEXP": 3, "SAVE_DIR": "saved", "TARGET": 100}
    Path("kept/step_1").mkdir(parents=True)
    Path("kept/step_1/notes.txt").write_text("mine")
    run(settings, stop_at=("checkpoint_saved", 4))
    [logdir] = Path("logs/stateful").iterdir()
    first = (logdir / "result_0.txt").read_bytes()
    assert run(settings).status == 0 and list(Path("logs/stateful").iterdir()) == [logdir]
    logs = [read_log(path) for path in sorted(logdir.glob("result_*"))]
    assert list(map(steps_resumed, logs)) == [[], [2], []] and logs[0].path.read_bytes() == first
    assert len({each.value for each in logs[1].all("seed")}) == 1 and len(list(Path().glob("saved/run_*"))) == 3
    status, [result] = score(logdir)
    assert (status, result["interrupted_runs"]) == (0, 1) and result["runs"][1]["lost_minutes"] > 0

    before, again = files_under(), run(settings)
    assert (again.status, again.err.count("already finished"), files_under()) == (0, 3, before)
    assert list(Path("kept").rglob("step_*")) == [Path("kept/step_1")] and before[Path("kept/step_1/notes.txt")]


def test_the_log_shows_the_interruption_and_each_save(run, stopped):
    log = run().log()
    [resumed], saves = log.all("run_resume"), log.all("checkpoint_saved")
    assert [each.metadata.get("cause") for each in log.all("run_stop")] == ["signal", "target_missed"]
    assert [each.value for each in saves] == [1, 2, 3, 4, 5] and resumed.metadata["samples_count"] == 16
    assert saves[0].time_ms <= resumed.metadata["checkpoint_ms"] <= saves[1].time_ms
    assert all(each.metadata["pause_seconds"] > 0 < each.metadata["write_seconds"] for each in saves)


def test_a_run_stopped_before_its_first_checkpoint_keeps_its_clock(run):
    run(stop_at=("block_start", 1))
    run(stop_at=("init_start", 1))
    log = run().log()
    assert (
        steps_resumed(log) == [0]
        and log.first("run_resume").metadata["checkpoint_ms"] == log.first("run_start").time_ms
    )


def test_a_run_whose_clock_never_started_begins_anew_with_any_settings(run):
    seed = run(stop_at=("seed", 1)).log().value("seed")
    log = run({"LR": 0.5}).log()
    assert (len(log.all("init_start")), log.value("seed"), log.value("opt_base_learning_rate")) == (1, seed, 0.5)
    assert sorted(path.name for path in Path("logs").iterdir()) == ["config_0.sh", "result_0.txt"]


def test_half_a_record_at_the_end_of_the_log_is_dropped(run, stopped):
    with Path("logs/result_0.txt").open("a") as log:
        log.write(':::MLLOG {"namespace": "", "ti\0\0')
    assert not run().log().damage


def test_changes_are_refused_by_name(run, stopped, tiny, monkeypatch):
    assert_refused(lambda: run({"LR": 0.5, "METHOD": "SGD"}), "LR=0.01 (now 0.5)", "METHOD=NAdam (now SGD)")
    assert_refused(lambda: run({"GRADIENT_STEPS": 2}), "GRADIENT_STEPS=1 (now 2)")
    assert_refused(lambda: run({"SEED": 2**40}), "has SEED=", f"(now {2**40})")
    assert_refused(lambda: run({"LOGDIR": "other"}), str(Path("logs").absolute()), "Set LOGDIR")
    assert_refused(lambda: run(tiny["llama31"], name="llama31"), "is of stateful")
    with monkeypatch.context() as patch:
        patch.setenv("SHIFT_DATA", "0.01")
        assert_refused(run, "differs in the data")
    with monkeypatch.context() as patch:
        patch.setenv("MORE_ROWS", "1")
        assert_refused(run, "differs in the number of samples")
    with monkeypatch.context() as patch:
        patch.setenv("SHIFT_FROZEN", "0.01")
        assert "the model differs" in (error := run().err) and "frozen.weight" in error
    assert steps_resumed(run().log()) == [2]


@pytest.mark.usefixtures("isolated")
def test_a_benchmarks_file_may_move_but_not_change(run):
    code = Path(STATEFUL).read_text()
    for name, text in {"first": code, "changed": code.replace("Dropout(0.2", "Dropout(0.3"), "moved": code}.items():
        Path(f"{name}.py").write_text(text)
    run(stop_at=("checkpoint_saved", 1), name="first.py")
    refusal = run(name="changed.py")
    assert refusal.status == 2 and "differs in the benchmark's code." in refusal.err
    assert steps_resumed(run(name="moved.py").log()) == [1]


@pytest.mark.slow
def test_files_may_move_but_not_change(run, tiny):
    settings = tiny["llama_lora"]
    run(settings, stop_at=("checkpoint_saved", 1), name="llama_lora")
    assert not any(b"embed_tokens" in content for content in files_under("kept").values())  # It is frozen.
    shutil.copytree(settings["DATADIR"], "data")
    shutil.copytree(settings["MODEL"], "model")
    other = stock_llama()
    other.lm_head.weight.data += 1
    other.save_pretrained("other")
    assert_refused(lambda: run(settings | {"MODEL": "other"}, name="llama_lora"), "differs in the starting weights")
    extra = Path(shutil.copy("data/validation-00000-of-00001.parquet", "extra.parquet"))
    shutil.copytree("data", "changed")
    shutil.copy(
        tiny["llama_lora"]["DATADIR"] / "train-00000-of-00001.parquet", "changed/validation-00000-of-00001.parquet"
    )
    extra.rename("changed/train-00000-of-00001.parquet")
    assert_refused(lambda: run(settings | {"DATADIR": "changed"}, name="llama_lora"), "the data")
    assert steps_resumed(run(settings | {"DATADIR": "data", "MODEL": "model"}, name="llama_lora").log()) == [1]


def test_harmless_changes_and_moved_folders_are_accepted(run, stopped, monkeypatch):
    saves, start = [], Saver.start
    monkeypatch.setattr(Saver, "start", lambda saver, step: saves.append(step) or start(saver, step))
    Path("kept").rename("kept here")
    Path("logs").rename("logged here")
    changes = {"NUM_WORKERS": 1, "CHECKPOINT_EVERY": "", "WARMUP_TRAIN_STEPS": 0, "DGXSYSTEM": "x", "NCCL_MAX_CTAS": 4}
    log = run(changes | {"CHECKPOINT_DIR": "kept here", "LOGDIR": "logged here"}).log()
    # The default interval is that of the evaluations, 3, and a save starts one step early.
    assert steps_resumed(log) == [2] and saves == [4]


def test_a_moved_working_folder_finds_its_logs(run, monkeypatch, tmp_path):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    run({"LOGDIR": ""}, stop_at=("checkpoint_saved", 1))
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert "resuming from step 1" in run({"LOGDIR": ""}).err


def test_the_stored_config_alone_repeats_a_resumed_run(run, stopped, train):
    resumed = run()
    assert train(STATEFUL, {}, "--config", "logs/config_0.sh").curve() == resumed.curve()


def test_the_energy_of_one_attempt_is_not_logged_as_the_runs(run, stopped, monkeypatch):
    monkeypatch.setattr(CpuBackend, "open_power_meter", lambda _: nullcontext(lambda: 100.0))
    energy = run({"ENERGY": 1}).log().first("device_energy")
    assert energy.value is None and "interrupted" in energy.metadata["reason"]


def test_an_interval_without_a_folder_is_refused(run):
    assert_refused(lambda: run({"CHECKPOINT_DIR": ""}), "CHECKPOINT_EVERY=1 needs CHECKPOINT_DIR")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank_0/__0_0.distcp", flip_a_bit),
        ("rank_0/__0_0.distcp", lambda path: os.truncate(path, 1000)),
        ("rank_0/.metadata", Path.unlink),
        ("checkpoint.json", flip_a_bit),
        ("checkpoint.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_the_checkpoint_before_a_damaged_one_serves(run, stopped, name, damage):
    damage(stopped / "step_2" / name)
    result = run()
    assert f"step_2/{name} is" in result.err and steps_resumed(result.log()) == [1] and result.status == 1


def test_unreadable_checkpoints_and_later_formats_are_refused(run, stopped):
    for step in (1, 2):
        flip_a_bit(stopped / f"step_{step}/rank_0/own.json")
    assert_refused(run, "own.json is damaged", "no older checkpoint")
    for path in (stopped / "step_2/checkpoint.json", stopped / "run.json"):
        path.write_text('{"format": 2}')
        assert_refused(run, f"{path} has format 2", "upgrade")


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("place", ["list of tensors", "tensor"])
def test_a_planted_pickle_does_not_run(run, stopped, place, monkeypatch):
    folder = stopped / "step_2/rank_0"
    if place == "tensor":
        dcp_to_torch_save(folder, "tensors.pt")
        tensors, save = torch.load("tensors.pt"), torch.save
        monkeypatch.setattr(torch, "save", lambda tensor, file: save([Planted(), tensor], file))
        with pytest.warns(UserWarning):
            dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    else:
        (folder / ".metadata").write_bytes(pickle.dumps(Planted()))
    manifest = store.Saved(folder.parent).manifest
    manifest.ranks[0].checksums = {path.name: zlib.crc32(path.read_bytes()) for path in folder.iterdir()}
    store.publish(folder.parent, manifest)
    result = run()
    assert result.status == 2 and "cannot read" in result.err and not Path("ran").exists()


def test_torch_reads_the_tensors(run):
    run({"MAX_STEPS": 2, "SEED": 1, "SAVE_DIR": "saved", "CHECKPOINT_DIR": "other", "LOGDIR": "short"})
    run({"SEED": 1}, stop_at=("checkpoint_saved", 2))
    dcp_to_torch_save("kept/mlperf-train-run-1/step_2/rank_0", "tensors.pt")
    assert torch.equal(
        torch.load("tensors.pt")["layers.0.weight at [0, 0]"], weights_in(Path("saved"))["layers.0.weight"]
    )


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(run, stopped):
    kept = files_under(stopped / "step_2")
    with file_size_limit(50_000):
        result = run()
    assert result.status == 2 and "cannot write a checkpoint" in result.err and "File too large" in result.err
    assert [path.name for path in stopped.glob("step_*")] == ["step_2"] and files_under(stopped / "step_2") == kept
    assert steps_resumed(run().log()) == [2, 2]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("spoiled", ["loss", "weights"])
def test_a_diverged_state_is_never_saved(run, monkeypatch, spoiled, every):
    step, rates = DataParallelStepper.step, []

    def diverge(stepper, batches, rate):
        rates.append(rate)
        loss, is_third = step(stepper, batches, rate), len(rates) == 3
        if is_third and spoiled == "weights":
            stepper.held()[0].tensor.data.fill_(math.nan)
        return loss * math.nan if is_third and spoiled == "loss" else loss

    monkeypatch.setattr(DataParallelStepper, "step", diverge)
    settings = {"WARMUP_TRAIN_STEPS": 0, "EVAL_STEPS": 6, "CHECKPOINT_EVERY": every}
    assert run(settings).log().first("run_stop").metadata["cause"] == "diverged"
    assert store.published_in(Path("kept/mlperf-train-run-1"))[0].name == "step_2"
    assert (again := run(settings)).status == 1 and "already finished" in again.err


def test_training_goes_on_during_a_write_but_never_past_one_interval(run, monkeypatch):
    """Each write ends only when training has gone as far as it may, and has then had time to overstep."""
    write, reached, ahead, moved = store.write_rank, [0], [], threading.Condition()

    def queueing(_, step):
        with moved:
            reached[0] = step + 1
            moved.notify()

    def write_slowly(draft, *arguments):
        limit = min(4 + max((int(path.name[5:]) for path in store.published_in(draft.parent)), default=0), 8)
        with moved:
            moved.wait_for(lambda: reached[0] >= limit, 60)
            moved.wait_for(lambda: reached[0] > limit, 0.1)
            ahead.append((draft.name.partition(".")[0], reached[0]))
        write(draft, *arguments)

    monkeypatch.setattr(Progress, "queueing", queueing)
    monkeypatch.setattr(store, "write_rank", write_slowly)
    run({"CHECKPOINT_EVERY": 4, "MAX_STEPS": 8})
    assert ahead == [("step_2", 4), ("step_4", 6), ("step_6", 8)]


def test_a_checkpoint_of_format_1_still_loads(run, train):
    """It was saved after step 2 of the benchmark beside it."""
    name = str(FORMAT_1 / "line.py")
    shutil.copytree(FORMAT_1 / "checkpoints", "kept")
    Path("logs").mkdir()
    stored = json.loads(Path("kept/mlperf-train-run-1/run.json").read_text())
    Path("logs/config_0.sh").write_text(f"# Written by {stored['name']!r}.\n")
    Path("logs/result_0.txt").write_text(':::MLLOG {"time_ms": 0, "key": "run_start", "metadata": {}}\n')
    resumed = run(name=name)
    assert steps_resumed(resumed.log()) == [2] and resumed.curve() == pytest.approx(train(name, {}).curve(), rel=1e-5)
