"""The record of a Slurm job's trials, tested without a cluster."""

import json
import os
import socket
import subprocess
import sys

import pytest

from mlperf_train import trials
from mlperf_train.errors import InputError


@pytest.fixture
def setenv(monkeypatch):
    """Export a dict of variables, in an environment that has none of a launcher's."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "MASTER_", "BENCHMARK"))]:
        monkeypatch.delenv(name)

    def run(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return run


def test_a_taken_port_is_skipped(setenv):
    setenv({"SLURM_JOB_ID": os.getpid()})
    with socket.create_server(("127.0.0.1", taken := trials._free_port())):
        assert trials._free_port() != taken


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"BATCHSIZE": 400, "NUMEPOCHS": 37, "EVAL_PERIOD": 4}, "resnet"),
        ({"BATCHSIZE": 48, "OPT_LAMB_BETA_1": 0.6}, "bert"),
        ({"MINIBS": 4, "TP": 4}, "llama_lora"),
        ({"MINIBS": 288, "TENSOR_MODEL_PARALLEL": 8, "MODEL_SIZE": "405b"}, "llama31"),
        ({"SIZE": "8b", "GBS": 32, "MBS": 2}, "llama31"),
        ({"BENCHMARK": "llama31", "TP": 4, "MODEL_SIZE": "8b"}, "llama31"),
    ],
)
def test_the_benchmark_is_identified_by_its_variables(setenv, variables, expected):
    setenv(variables)
    assert trials.exported_benchmark() == expected


@pytest.mark.parametrize("variables", [{"BATCHSIZE": 8}, {"TP": 4, "MODEL_SIZE": "8b"}, {"BENCHMARK": "gpt3"}])
def test_an_unclear_benchmark_is_not_guessed(setenv, variables):
    setenv(variables)
    with pytest.raises(InputError, match=r"BENCHMARK.* one of resnet"):
        trials.exported_benchmark()


@pytest.fixture
def job(setenv, train, tiny, tmp_path, monkeypatch, capsys):
    """Make run.sub's calls in this process."""
    setenv({"BENCHMARK": "resnet", "LOGDIR": tmp_path, "NEXP": 2, "SEED": 5})

    class Job:
        def call(self, *arguments, number=1):
            setenv({"SLURM_JOB_ID": number})
            monkeypatch.setattr(sys, "argv", ["trials", *arguments])
            capsys.readouterr()
            self.status = trials.main()
            self.out = capsys.readouterr().out
            return dict(line[7:].split("=") for line in self.out.splitlines() if line.startswith("export "))

        def train(self, trial, **changes):
            setenv({name: trial[name] for name in ("MLPERF_TRAIN_TRIAL", "MLPERF_TRAIN_TRIAL_NUMBER")})
            settings = tiny["resnet"] | {"TARGET": 0.01, "SEED": trial["TRIAL_SEED"], "NEXP": 1} | changes
            return str(train("resnet", settings, logdir=tmp_path).status)

    return Job()


def test_two_jobs_in_one_folder_each_judge_their_own_log(job, setenv):
    setenv({"NEXP": 1, "SEED": ""})
    for number in (1, 2):
        job.call("open", number=number)
    first, second = (job.call("next", number=number) for number in (1, 2))
    assert first["TRIAL_SEED"] != second["TRIAL_SEED"]
    statuses = job.train(second, SEED=1), job.train(first, SEED=2)
    job.call("judge", statuses[0], number=2)
    assert "passed" in job.out and "result_0.txt" in job.out
    job.call("judge", statuses[1], number=1)
    assert "passed" in job.out and "result_1.txt" in job.out
    job.call("score")
    assert job.status == 0 and "no score yet" in job.out  # Too few runs are not a failure.


@pytest.mark.slow
def test_with_checkpoints_a_requeue_returns_to_the_first_unfinished_trial(job, setenv, tmp_path, on_marker):
    """Its ranks may die before run.sub is stopped, which then counts it as failed and begins the next."""

    def fail_once():
        if not failures:
            failures.append(OSError("the node is lost"))
            raise failures[0]

    failures = []
    on_marker("checkpoint_saved", fail_once)
    setenv({"CHECKPOINT_DIR": tmp_path / "checkpoints", "CHECKPOINT_EVERY": 1, "SEED": ""})
    job.call("open")
    first = job.call("next")
    job.call("judge", job.train(first))
    job.call("next")
    setenv({"SLURM_RESTART_COUNT": 1})
    job.call("open")
    again = job.call("next")
    assert all(again[name] == first[name] for name in ("TRIAL", "TRIAL_SEED", "MLPERF_TRAIN_TRIAL"))
    job.call("judge", job.train(again))
    assert "trial 1: passed" in job.out and "run_resume" in (tmp_path / "result_0.txt").read_text()
    job.call("open")
    assert job.call("next")["TRIAL"] == "2" and not (tmp_path / ".cut").exists()


def test_a_requeue_just_after_run_stop_repeats_nothing(job, setenv):
    job.call("open")
    job.train(job.call("next"), TARGET=1)
    setenv({"SLURM_RESTART_COUNT": 1})
    job.call("open")
    assert "trial 1: failed" in job.out  # A missed target gets no second chance.
    assert job.call("next")["TRIAL_SEED"] == "6"


def test_an_interrupted_trial_is_repeated_although_run_sub_saw_a_failure(job, setenv):
    setenv({"SEED": ""})
    job.call("open")
    seed = job.call("next")["TRIAL_SEED"]
    job.call("judge", "143")
    setenv({"SLURM_RESTART_COUNT": 1})
    job.call("open")
    assert job.call("next").items() >= {"TRIAL": "1", "TRIAL_SEED": seed}.items()


def test_passing_trials_that_form_no_valid_set_fail_the_job(job):
    job.call("open")
    for size in (8, 16):
        job.call("judge", job.train(job.call("next"), BATCHSIZE=size))
    job.call("score")
    assert job.status == 1 and "2 of 2 trials passed" in job.out and "global_batch_size" in job.out


def test_a_requeue_does_not_repeat_a_trial_that_diverged(job, setenv, tmp_path):
    job.call("open")
    job.train(job.call("next"), TARGET=1)
    log = next(tmp_path.glob("result_*.txt"))
    log.write_text(log.read_text().replace("target missed", "the loss is nan").replace("target_missed", "diverged"))
    setenv({"SLURM_RESTART_COUNT": 1})
    job.call("open")
    assert "trial 1: failed" in job.out and log.exists()


def test_another_jobs_unfinished_log_does_not_fail_this_one(job, tmp_path):
    job.call("open")
    job.train(job.call("next"))
    job.call("judge", "0")
    (tmp_path / "result_9.txt").touch()
    job.call("score")
    assert job.status == 0 and "result_9.txt is another job's" in job.out


def test_a_job_id_that_recurs_replaces_no_record(job, setenv, tmp_path):
    job.call("open")
    first = job.call("next")
    before = (tmp_path / "job_1.json").read_bytes()
    job.call("open")
    second = job.call("next")
    setenv({"SLURM_RESTART_COUNT": 1})
    job.call("open")
    assert (first["TRIAL_OUTPUT"], second["TRIAL_OUTPUT"]) == ("job_1_trial_1.out", "job_1-2_trial_1.out")
    assert (tmp_path / "job_1.json").read_bytes() == before
    assert json.loads((tmp_path / "job_1-2.json").read_text())["trials"][0]["state"] == "cut"


@pytest.mark.parametrize(
    ("run_stop", "expected"),
    [
        ({"status": "success"}, True),
        ({"status": "aborted", "cause": "target_missed", "reason": "any text"}, True),
        ({"status": "aborted", "cause": "diverged", "reason": "any text"}, True),
        ({"status": "aborted", "cause": "signal", "reason": "any text"}, False),
        ({"status": "aborted", "cause": "error", "reason": "the loss is not a tensor"}, False),
        # Older logs have no cause.
        ({"status": "aborted", "reason": "target missed"}, True),
        ({"status": "aborted", "reason": "the loss is nan at step 1"}, True),
        ({"status": "aborted", "reason": "the evaluation gives inf at step 4"}, True),
        ({"status": "aborted", "reason": "stopped by SIGTERM"}, False),
        ({"status": "aborted"}, False),
    ],
)
def test_the_cause_decides_whether_a_trial_ended_by_itself(run_stop, expected):
    assert trials.ended_by_itself(run_stop) == expected


def test_starting_a_trial_imports_neither_the_scorer_nor_torch():
    program = "import sys, mlperf_train.trials; assert not {'mlperf_train.score', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
