"""`mlperf-train sweep`. Most tests do the runs in this process, or write logs with known times in their place."""

import json
import math
import os
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scipy import stats

from mlperf_train.cli import main
from mlperf_train.commands import saving
from mlperf_train.commands.sweep import training
from mlperf_train.config.load import load_config
from mlperf_train.host.signals import Stopped
from mlperf_train.mllog.numbering import claim_index, log_path
from mlperf_train.score import read_log
from tests.support.helpers import COMMAND, Answer, flags
from tests.support.made_logs import lora_log
from tests.support.slurm_cluster import wait_for
from tests.support.trees import contents

LORA = "llama_lora/DGXB200"
LINE = """
import torch
from torch.utils.data import TensorDataset, random_split
from mlperf_train.api import Benchmark, Facts, Settings

class LineSettings(Settings):
    facts = Facts("NAME", metric="error", higher_is_better=False, target=0.05, runs=2)
    num_workers: int | None = 0
    note: str = ""

class Line(Benchmark):
    def datasets(self):
        inputs = torch.randn(320, 1)
        return random_split(TensorDataset(inputs, inputs / 2), [256, 64])
    def model(self):
        return torch.nn.Linear(1, 1)
    def sample_losses(self, model, batch):
        return (model(batch["inputs"]) - batch["targets"]).square().sum(1)
    sample_metrics = sample_losses

SETTINGS, BENCHMARK = LineSettings, Line
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(name, arguments, settings=None):
        capsys.readouterr()
        status = main(["sweep", str(name), *shlex.split(arguments), *flags(settings or {})])
        return Answer(status, *capsys.readouterr())

    return call


@pytest.fixture
def line(tmp_path):
    """A process can load each name from only one file."""
    path = tmp_path / "my line.py"
    path.write_text(LINE.replace("NAME", f"line_{tmp_path.name}"))
    return path


@pytest.fixture
def in_process(monkeypatch, capsys):
    commands = []

    def call(command, **_):
        commands.append(command)
        status = main(command[len(COMMAND) :])
        capsys.readouterr()
        return status

    monkeypatch.setattr(training, "call", call)
    return commands


@pytest.fixture
def made(monkeypatch):
    """Each run of a point takes the next of its minutes. None misses the target, and "crash" leaves half a log."""

    def prepare(times, **changes):
        def call(command, **_):
            own = dict(word.removeprefix("--set=").split("=", 1) for word in command if word.startswith("--set="))
            logdir = Path(own["LOGDIR"])
            minutes, index = times[logdir.name].pop(0), claim_index(logdir)
            options = {"seed": int(own["SEED"])} | changes.get(logdir.name.replace("=", "_"), {})
            log = lora_log(minutes if isinstance(minutes, int | float) else 1, index, **options)
            if minutes is None:
                log.abort()
                log.find("run_stop")["metadata"]["cause"] = "target_missed"
            if minutes == "crash":
                log.drop("run_stop")
            log_path(logdir, index).write_text(log.text())
            return -signal.SIGKILL if minutes == "crash" else 0

        monkeypatch.setattr(training, "call", call)

    return prepare


def refused(answer, *words):
    assert (answer.status, answer.out) == (2, "") and answer.err.count("mlperf-train: ") == 1, answer
    assert all(word in answer.err for word in words), answer.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--vary LRR=1,2", "Did you mean LR?"),
        ("--vary lr=1,2", "Did you mean LR?"),
        ("--vary LR", "needs the form"),
        ("--vary LR=,", "needs the form"),
        ("--vary LR=1e-3,0.001", "LR=1e-3 and LR=0.001 are the same point"),
        ("--vary FLIP=1,true", "the same point"),
        ("--vary LR=1,fast", "LR=fast must be a number"),
        ("--vary LR=1 --vary LR=2", "names LR twice"),
        ("--vary LR=1,2 --set LR=3", "LR cannot vary"),
        ("--vary DGXNGPU=1,2 --devices 2", "DGXNGPU cannot vary"),
        ("--vary TARGET=0.5,0.6", "different targets"),
        ("--vary SEED=1,2", "--runs"),
        ("--vary BATCHSIZE=8,6 --vary GRADIENT_STEPS=1,4", "BATCHSIZE=6 GRADIENT_STEPS=4: "),
        ("--vary FP8=0,1", "FP8=1 is not available"),
        ("--vary DGXNNODES=1,2", "needs --slurm"),
        (f"--vary DGXSYSTEM=a,{'b' * 300}", "too long"),
        (" ".join(f"--vary N{number}=0,1,2,3" for number in range(40)), "the limit is 256"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_grid_is_refused_before_anything_is_written(sweep, tmp_path, arguments, words):
    refused(sweep("resnet/mini", arguments), words)
    assert not list(tmp_path.iterdir())


def test_a_point_that_its_data_cannot_train_is_refused_too(sweep, tiny, tmp_path):
    settings = {name: value for name, value in tiny["resnet"].items() if name != "DATADIR"}
    refused(
        sweep("resnet", f"--vary DATADIR={tiny['resnet']['DATADIR']},{tmp_path}", settings), f"DATADIR={tmp_path}: "
    )
    assert not list(tmp_path.iterdir())


def test_the_intervals_and_ties_are_scipys(sweep, made):
    times = {"LR=0.0001": [20, 22, 21, 23], "LR=0.0002": [10, 11, 12, 10.5], "LR=0.0003": [11, 13, 10.2, 12]}
    made({name: list(each) for name, each in times.items()})
    answer = sweep(LORA, "--vary LR=1e-4,2e-4,3e-4 --runs 4 --json")
    points = answer.json["points"]
    assert [(point["values"]["LR"], point["minutes"]) for point in points] == [
        *(("0.0002", 10.75), ("0.0003", 11.5), ("0.0001", 21.5))
    ]
    logarithms = [list(map(math.log, times[Path(point["folder"]).name])) for point in points]
    for point, own in zip(points, logarithms, strict=True):
        ends = stats.t.interval(0.95, 3, math.log(point["minutes"]), stats.sem(own))
        assert point["interval"] == pytest.approx(list(map(math.exp, ends)))
        chances = [stats.ttest_ind(own, other, equal_var=False).pvalue for other in logarithms]
        assert point["tied_with"] == [n for n, p in enumerate(chances, 1) if p > 0.05 and n != point["rank"]]
    text = sweep(LORA, "--vary LR=1e-4,2e-4,3e-4 --no-train").out
    assert "cannot be told apart from rank 2, because the runs vary" in text and answer.status == 0


def test_one_run_tells_nothing_apart_and_failures_do_not_flatter_a_point(sweep, made):
    made({"LR=0.1": [1, None], "LR=0.2": [50, 51], "LR=0.3": [None, None]})
    assert "because one run gives no interval" in sweep(LORA, "--vary LR=.1,.2,.3 --runs 1").out
    found = sweep(LORA, "--vary LR=.1,.2,.3 --runs 2 --json").json
    assert [(each["values"]["LR"], each["rank"], each["succeeded"]) for each in found["points"]] == [
        *(("0.2", 1, 2), ("0.1", 2, 1), ("0.3", None, 0))
    ]
    rates = [load_config("llama_lora", Path(found["folder"], f"best_{n}.sh")).settings.lr for n in (1, 2)]
    assert rates == [0.1, 0.2] and found["best_config"].endswith("best_2.sh")


def test_a_crash_is_no_result_and_stops_only_its_point(sweep, made):
    made({"LR=0.1": ["crash", 5, 6], "LR=0.2": [7, 8]})
    first = sweep(LORA, "--vary LR=0.1,0.2 --runs 2 --logdir out")
    assert first.status == 1 and "killed by SIGKILL" in first.err and "2 run(s) to do" in first.out
    with training.locked(Path("out/LR=0.1")):
        assert "another process is training this point" in sweep(LORA, "--vary LR=0.1 --runs 2 --logdir out").err
    second = sweep(LORA, "--vary LR=0.1,0.2 --runs 2 --logdir out --json")
    assert second.status == 0 and [(each["minutes"], each["finished"]) for each in second.json["points"]] == [
        *((5.5, 2), (7.5, 2))
    ]
    assert Path("out/LR=0.1/.cut/0/result_0.txt").exists()


def test_the_closed_division_is_marked_before_training(sweep, tmp_path):
    answer = sweep("resnet/DGXH100", "--vary MOM=0.9,0.8 --vary BATCHSIZE=400,16384 --no-train --json")
    reasons = {tuple(each["values"].values()): " ".join(each["forbidden"]) for each in answer.json["points"]}
    assert reasons["0.9", "400"] == "" and "MOM=0.8 (closed: 0.9)" in reasons["0.8", "400"]
    assert "no reference convergence point" in reasons["0.9", "16384"]
    assert answer.status == 1 and not list(tmp_path.iterdir())


def test_a_point_that_converges_too_soon_is_marked_and_the_best_closed_one_is_written(sweep, made):
    made({"MAX_STEPS=1000": [5] * 10, "MAX_STEPS=1024": [30] * 10}, MAX_STEPS_1000={"samples": 1920})
    found = sweep(LORA, "--vary MAX_STEPS=1000,1024 --json").json
    assert [bool(each["forbidden"]) for each in found["points"]] == [True, False]
    assert "The closed division forbids it" in Path(found["best_config"]).read_text()
    assert load_config("llama_lora", Path(found["best_closed_config"])).settings.max_steps == 1024


def test_the_best_config_stands_alone_as_a_file_and_when_sourced(sweep, made, tmp_path, monkeypatch):
    base = tmp_path / "config_mine.sh"
    base.write_text("export DGXNGPU=2 GBS=8 NEXP=10 NCCL_DEBUG=INFO CONT='my image' WALLTIME=90 HF_TOKEN=abc123\n")
    made({"MAX_LR=0.0002+MINIBS=2": [1]})
    wanted = load_config("llama_lora", base, ["MINIBS=2", "MAX_LR=2e-4"]).settings
    best = sweep("llama_lora", f"--config {base} --vary MINIBS=2 --vary MAX_LR=2e-4 --runs 1 --json").json[
        "best_config"
    ]
    assert os.environ.pop("HF_TOKEN") and not any(b"abc123" in each for each in contents(Path("logs")).values())
    base.unlink()
    assert load_config("llama_lora", Path(best)).settings == wanted
    listing = subprocess.check_output(["bash", "-ec", 'source "$0"; env -0', best], env={"GBS": "8"}, text=True)
    sourced = dict(entry.split("=", 1) for entry in listing.strip("\0").split("\0"))
    assert {"CONT": "my image", "WALLTIME": "90", "NCCL_DEBUG": "INFO"}.items() <= sourced.items()
    assert not {"CLEAR_CACHES", "SEED", "LOGDIR"} & sourced.keys()
    for name, value in sourced.items():
        monkeypatch.setenv(name, value)
    assert load_config(sourced["BENCHMARK"]).settings == wanted


def test_a_users_benchmark_is_swept_continued_and_extended(sweep, line, in_process, tmp_path):
    settings = {"SEED": 5, "SAVE_DIR": "weights", "LOGDIR": "out", "WD": 0.01}
    first = sweep(line, "--vary LR=1e8,0.2 --runs 2 --json", settings)
    assert [(each["succeeded"], each["finished"], each["forbidden"]) for each in first.json["points"]] == [
        *((2, 2, None), (0, 2, None))
    ]
    assert read_log("out/LR=100000000/result_1.txt").first("run_stop").metadata["cause"] == "diverged"
    assert [read_log(f"out/LR=0.2/result_{n}.txt").value("seed") for n in range(2)] == [5, 6]
    assert [path.parent.name for path in sorted(Path("weights/LR=0.2").rglob("*.safetensors"))] == ["run_0", "run_1"]
    before = contents(tmp_path / "out")
    assert sweep(line, "--vary 'LR=.20, 1E8' --runs 2 --json", settings).json == first.json
    assert first.status == 0 and len(in_process) == 4 and contents(tmp_path / "out") == before

    refused(sweep(line, "--vary LR=0.3", settings | {"WD": 0.5}), "WD was 0.01 and is 0.5")
    refused(sweep(line, "--vary NUMEPOCHS=3", settings), "varies LR, and this one NUMEPOCHS")
    more = sweep(line, "--vary LR=0.2,0.3 --runs 3 --json", settings).json
    assert sorted(each["finished"] for each in more["points"]) == [2, 3, 3] and len(in_process) == 8
    after = contents(tmp_path / "out")
    assert [Path(name).name for name in before if before[name] != after[name]] == ["sweep.json"]
    assert main(["run", str(line), "--config", more["best_config"]]) == 0

    line.write_text(line.read_text().replace("inputs / 2", "inputs / 3"))
    refused(sweep(line, "--vary LR=0.2", settings), "the benchmark's code was")
    Path("out/sweep.json").write_text(json.dumps({"format": 2}))
    refused(sweep(line, "--vary LR=0.2", settings), "has the format 2")
    Path("out/sweep.json").unlink()
    refused(sweep(line, "--vary LR=0.2", settings), "holds logs that sweep.json does not know")


def test_a_run_that_was_stopped_before_it_saved_its_weights_is_not_done(sweep, line, in_process, monkeypatch):
    def stop(*_, **__):
        raise Stopped(signal.SIGTERM)

    arguments, settings = "--vary LR=0.2 --runs 1", {"SAVE_DIR": "weights", "CHECKPOINT_DIR": "kept", "LOGDIR": "out"}
    with monkeypatch.context() as patch:
        patch.setattr(saving, "place_weights", stop)
        assert sweep(line, arguments, settings).status == 1
    logs = contents(Path("out/LR=0.2"))
    assert read_log("out/LR=0.2/result_0.txt").first("run_stop").metadata["status"] == "success"
    assert [sweep(line, arguments, settings).status for _ in range(2)] == [0, 0] and len(in_process) == 2
    assert Path("weights/LR=0.2/run_0/model.safetensors").exists() and contents(Path("out/LR=0.2")) == logs


def test_any_text_stays_one_folder_and_one_value(sweep, line, in_process, tmp_path):
    notes = ["../../up", "$(touch made) 'a'"]
    found = sweep(line, shlex.join(["--vary", f"NOTE={','.join(notes)}", "--json"]), {"LOGDIR": "out", "LR": 0.2}).json
    assert {Path(each["folder"]).parent for each in found["points"]} == {tmp_path / "out"}
    assert sorted(read_log(path).value("settings")["NOTE"] for path in Path("out").glob("*/result_0.txt")) == sorted(
        notes
    )
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"out", line.name}


def test_a_benchmark_without_a_target_is_ranked_by_throughput(sweep, tiny, in_process, score):
    settings = {name: value for name, value in tiny["bridgetower"].items() if name != "BATCHSIZE"}
    found = sweep("bridgetower", "--vary BATCHSIZE=2,4 --runs 1 --json", settings).json
    rates = [score(each["folder"])[1][0]["samples_per_second"] for each in found["points"]]
    assert found["ranked_by"] == "samples_per_second" and rates[0] >= rates[1]
    assert [each["samples_per_second"] for each in found["points"]] == rates


@pytest.mark.slow
def test_a_signal_stops_the_run_and_is_no_result(sweep, line, tmp_path):
    settings = {"NUMEPOCHS": 10_000, "TARGET": -1}
    arguments, log = "--vary LR=1e-9,2e-9 --logdir out --json", tmp_path / "out/LR=1e-09/result_0.txt"

    def stop_once_it_trains():
        wait_for(lambda: log.exists() and "block_start" in log.read_text(), seconds=240)
        os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(stop_once_it_trains)
        assert sweep(line, arguments, settings).status == 143
    assert read_log(log).first("run_stop").metadata["cause"] == "signal"
    points = sweep(line, f"{arguments} --no-train", settings).json["points"]
    assert [each["finished"] for each in points] == [0, 0] and list(tmp_path.glob("out/*/result_*")) == [log]
