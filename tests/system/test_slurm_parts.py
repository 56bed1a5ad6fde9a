"""What a job is made of, without a cluster: ranks, ports, binding, caches, and the record of its trials."""

import json
import os
import shutil
import socket
import subprocess
import sys
from configparser import ConfigParser

import pytest
from packaging.requirements import Requirement

from mlperf_train import trials
from mlperf_train.backends.select import open_backend
from mlperf_train.errors import InputError
from mlperf_train.host import page_cache
from mlperf_train.parallel import binding
from mlperf_train.parallel.placement import Placement, job_port, usable_cpus
from mlperf_train.score import read_log
from tests.support.helpers import ROOT, settings_of
from tests.support.slurm_cluster import require


@pytest.fixture
def export(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "MASTER_", "BENCHMARK"))]:
        monkeypatch.delenv(name)

    def run(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return run


def test_neighbouring_jobs_and_steps_get_ports_of_their_own(export):
    ports = set()
    for job in range(9900, 10100):
        for step in range(5):
            export({"SLURM_JOB_ID": job, "SLURM_STEP_ID": step})
            ports.add(job_port())
    assert len(ports) == 1000 and min(ports) > 1024 and max(ports) < 32768


def test_a_taken_port_is_passed_over(export):
    export({"SLURM_JOB_ID": os.getpid()})
    with socket.create_server(("127.0.0.1", taken := trials._free_port())):
        assert trials._free_port() != taken


def test_mpirun_starts_the_ranks_of_a_config_without_benchmark(tiny, tmp_path):
    require("mpirun")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = tiny["resnet"] | {"LOGDIR": tmp_path / "my logs", "TARGET": 0.01, "MLPERF_PYTHON": sys.executable}
    variables |= {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "BENCHMARK": ""}
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "2"]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = ["mpirun", *options, ROOT / "slurm/run_and_time.sh"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    [log] = (tmp_path / "my logs").glob("result_*.txt")
    assert read_log(log).value("global_batch_size") == 2 * tiny["resnet"]["BATCHSIZE"]


@pytest.mark.skipif(sys.platform != "linux" or len(usable_cpus()) < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize(
    ("near", "ranks", "switch", "bound"),
    [
        ("{last},9000-9003", 2, "", True),
        ("{last}", 2, "0", False),
        ("{last}", 1, "", False),
        ("9000-9003", 2, "", False),
        ("", 2, "", False),
    ],
)
def test_a_rank_and_its_threads_move_next_to_the_device(tmp_path, near, ranks, switch, bound):
    last = max(usable_cpus())
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0/local_cpulist").write_text(near.format(last=last) + "\n")
    program = f"""
import os, pathlib, threading
from mlperf_train.parallel import binding
binding.PCI_DEVICES = pathlib.Path({str(tmp_path)!r})
(earlier := threading.Thread(target=threading.Event().wait, daemon=True)).start()
binding.bind_near("0000:1b:00.0", binding.Placement(0, {ranks}, 0, {ranks}))
print([sorted(os.sched_getaffinity(thread)) for thread in (0, earlier.native_id)])
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"MLPERF_TRAIN_BIND": switch})
    assert json.loads(output) == [[last] if bound else sorted(usable_cpus())] * 2


def test_a_rank_counts_only_its_share_of_shared_cores():
    left, right = set(range(56)), set(range(56, 112))
    assert binding.share_of_cores(left, [left] * 4 + [right] * 4) == 14
    assert binding.share_of_cores(left | right, [left | right] * 8) == 14
    assert binding.share_of_cores({0, 1, 2}, [{0, 1, 2}, {3, 4, 5}]) == 3


@pytest.mark.gpu
def test_the_devices_address_is_the_drivers():
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"], text=True)
    assert open_backend(settings_of("resnet", {"DEVICE": "cuda"}), Placement()).pci_address() in listed.lower()


def test_without_root_the_data_leaves_the_page_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(page_cache, "DROP_CACHES", tmp_path / "proc/drop_caches")
    if not shutil.which("fincore") or "tmpfs" in subprocess.getoutput(f"stat -fc %T '{tmp_path}'"):
        pytest.skip("needs util-linux's fincore, and a temporary folder on a disk")
    files = [tmp_path / f"part{index}" for index in range(21)]
    for file in files:
        file.write_bytes(os.urandom(20_000))

    def cached():
        return [int(pages) > 0 for pages in subprocess.check_output(["fincore", "-no", "PAGES", *files]).split()]

    assert all(cached())
    assert page_cache.clear_page_cache(iter(files[1:])) == "posix_fadvise"
    assert cached() == [True] + [False] * 20


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"BATCHSIZE": 400, "NUMEPOCHS": 37, "EVAL_PERIOD": 4}, "resnet"),
        ({"BATCHSIZE": 48, "OPT_LAMB_BETA_1": 0.6}, "bert"),
        ({"MINIBS": 4, "TP": 4}, "llama_lora"),
        ({"MINIBS": 288, "TENSOR_MODEL_PARALLEL": 8, "MODEL_SIZE": "405b"}, "llama31"),
        ({"BENCHMARK": "llama31", "TP": 4, "MODEL_SIZE": "8b"}, "llama31"),
    ],
)
def test_the_benchmark_is_told_by_its_variables(export, variables, expected):
    export(variables)
    assert trials.exported_benchmark() == expected


@pytest.mark.parametrize("variables", [{"BATCHSIZE": 8}, {"TP": 4, "MODEL_SIZE": "8b"}, {"BENCHMARK": "gpt3"}])
def test_an_unclear_benchmark_is_not_guessed(export, variables):
    export(variables)
    with pytest.raises(InputError, match=r"BENCHMARK.* one of resnet"):
        trials.exported_benchmark()


@pytest.fixture
def job(export, train, tiny, tmp_path, monkeypatch, capsys):
    """run.sub's calls, in this process."""
    export({"BENCHMARK": "resnet", "LOGDIR": tmp_path, "NEXP": 2, "SEED": 5})

    class Job:
        def ask(self, *arguments, number=1):
            export({"SLURM_JOB_ID": number})
            monkeypatch.setattr(sys, "argv", ["trials", *arguments])
            capsys.readouterr()
            self.status = trials.main()
            self.out = capsys.readouterr().out
            return dict(line[7:].split("=") for line in self.out.splitlines() if line.startswith("export "))

        def train(self, trial, **changes):
            export({"MLPERF_TRAIN_TRIAL": trial["MLPERF_TRAIN_TRIAL"]})
            settings = tiny["resnet"] | {"TARGET": 0.01, "SEED": trial["TRIAL_SEED"], "NEXP": 1} | changes
            return str(train("resnet", settings, logdir=tmp_path).status)

    return Job()


def test_two_jobs_in_one_folder_each_judge_their_own_log(job, export):
    export({"NEXP": 1, "SEED": ""})
    for number in (1, 2):
        job.ask("open", number=number)
    first, second = (job.ask("next", number=number) for number in (1, 2))
    assert first["TRIAL_SEED"] != second["TRIAL_SEED"]
    statuses = job.train(second, SEED=1), job.train(first, SEED=2)
    job.ask("judge", statuses[0], number=2)
    assert "passed" in job.out and "result_0.txt" in job.out
    job.ask("judge", statuses[1], number=1)
    assert "passed" in job.out and "result_1.txt" in job.out
    job.ask("score")
    assert job.status == 0 and "no score yet" in job.out  # Too few runs are no failure.


def test_a_requeue_just_after_run_stop_repeats_nothing(job, export):
    job.ask("open")
    job.train(job.ask("next"), TARGET=1)
    export({"SLURM_RESTART_COUNT": 1})
    job.ask("open")
    assert "trial 1: failed" in job.out  # A missed target gets no second chance.
    assert job.ask("next")["TRIAL_SEED"] == "6"


def test_a_cut_that_run_sub_took_for_a_failure_is_repeated(job, export):
    export({"SEED": ""})
    job.ask("open")
    seed = job.ask("next")["TRIAL_SEED"]
    job.ask("judge", "143")
    export({"SLURM_RESTART_COUNT": 1})
    job.ask("open")
    assert job.ask("next").items() >= {"TRIAL": "1", "TRIAL_SEED": seed}.items()


def test_good_trials_that_make_no_set_fail_the_job(job):
    job.ask("open")
    for size in (8, 16):
        job.ask("judge", job.train(job.ask("next"), BATCHSIZE=size))
    job.ask("score")
    assert job.status == 1 and "2 of 2 trials passed" in job.out and "global_batch_size" in job.out


def test_a_requeue_does_not_repeat_a_trial_that_diverged(job, export, tmp_path):
    job.ask("open")
    job.train(job.ask("next"), TARGET=1)
    log = next(tmp_path.glob("result_*.txt"))
    log.write_text(log.read_text().replace("target missed", "the loss is nan at step 1"))
    export({"SLURM_RESTART_COUNT": 1})
    job.ask("open")
    assert "trial 1: failed" in job.out and log.exists()


def test_another_jobs_unfinished_log_does_not_fail_this_one(job, tmp_path):
    job.ask("open")
    job.train(job.ask("next"))
    job.ask("judge", "0")
    (tmp_path / "result_9.txt").touch()
    job.ask("score")
    assert job.status == 0 and "result_9.txt is another job's" in job.out


def test_a_job_number_that_recurs_replaces_no_record(job, export, tmp_path):
    job.ask("open")
    first = job.ask("next")
    before = (tmp_path / "job_1.json").read_bytes()
    job.ask("open")
    second = job.ask("next")
    export({"SLURM_RESTART_COUNT": 1})
    job.ask("open")
    assert (first["TRIAL_OUTPUT"], second["TRIAL_OUTPUT"]) == ("job_1_trial_1.out", "job_1-2_trial_1.out")
    assert (tmp_path / "job_1.json").read_bytes() == before
    assert json.loads((tmp_path / "job_1-2.json").read_text())["trials"][0]["state"] == "cut"


def test_the_torch_of_nvidias_image_meets_the_requirement():
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    [torch] = [line for line in setup["options.extras_require"]["train"].split() if line.startswith("torch")]
    assert Requirement(torch).specifier.contains("2.9.0a0+50eac811a6.nv25.9", prereleases=True)
