"""`sbatch run.sub` on a real Slurm. Every job runs in a folder whose name has a space."""

import os
import shlex
import shutil
import sys

import psutil
import pytest

from mlperf_train.score import check, read_log
from tests.support.assets import write_images
from tests.support.clicks import TINY_CLICKS, write_tiny_clicks
from tests.support.helpers import ROOT
from tests.support.slurm_cluster import cancel_jobs, require, running_cluster, wait_for
from tests.support.slurm_jobs import STAND_INS, Job, script

pytestmark = pytest.mark.slow

SLURM = ROOT / "slurm"
QUICK = {"TARGET": 0.01, "SEED": 40, "NUM_WORKERS": 0, "DEVICE": "cpu", "WALLTIME_RUNANDTIME": 10, "WALLTIME": 30}
QUICK |= {"IMAGE_SIZE": 8, "RESNET_WIDTH": 2, "BATCHSIZE": 3, "LR": 0.01, "WARMUP_TRAIN_STEPS": 0, "DGXNNODES": 2}
NO_PLAN = {"CHECK_PLAN": 0}  # Importing torch is most of what a rank or the plan costs, so the tests start few.
# This keeps a trial running without changing its settings, so that all trials still form one set.
ENDLESS_STEPS = """
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
step = DataParallelStepper.step
def forever(*arguments):
    while True:
        step(*arguments)
DataParallelStepper.step = forever
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), {"train": 4, "val": 3})


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my work").mkdir()
    return tmp_path / "my work"


@pytest.fixture
def submit(cluster, folder, images):
    """Submit a job as a user does: source a config, change some values, and call sbatch."""

    def run(settings, nodes='"$DGXNNODES"', family="resnet"):
        values = QUICK | {"MLPERF_PYTHON": sys.executable, "DATADIR": images} | settings
        exports = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in values.items())
        script = f'umask 027 && source "$0" && export {exports} && sbatch --parsable -N {nodes} -t "$WALLTIME" "$1"'
        number = cluster.call(
            "bash", "-c", script, ROOT / f"configs/{family}/config_mini.sh", SLURM / "run.sub", cwd=folder
        )
        return Job(cluster, number.strip(), folder)

    yield run
    cancel_jobs(cluster)


def endless_for(folder, *seeds):
    """Make the trials with these seeds run until they are stopped, for as long as their `endless-SEED` file exists."""
    for seed in seeds:
        (folder / f"endless-{seed}").touch()
    script(folder / "endless/sitecustomize.py", ENDLESS_STEPS)
    text = '[[ ! -e endless-$SEED ]] || export PYTHONPATH=$PWD/endless:$PYTHONPATH\nexec "$SHIPPED"'
    return {"RUN_AND_TIME": script(folder / "my rank.sh", text), "SHIPPED": SLURM / "run_and_time.sh"}


def last_record(path):
    record = read_log(path).records[-1]
    return record.key, record.metadata.get("status")


def test_two_nodes_of_two_ranks_train_together(submit, folder):
    job = submit({"DGXNGPU": 2, "NEXP": 1, "SAVE_DIR": folder / "my weights"})
    assert job.wait() == 0 and job.trials() == [(40, "passed", "result_0.txt")], job.output()
    assert check(job.logdir, strict=True)[0].runs[0].compliant
    log = read_log(job.logdir / "result_0.txt")
    assert log.value("global_batch_size") == 4 * QUICK["BATCHSIZE"]
    assert log.first("cache_clear").metadata["method"] == "posix_fadvise"
    assert "export DGXNNODES=2\nexport DGXNGPU=2\n" in (job.logdir / "config_0.sh").read_text()
    assert len(list(folder.glob("my weights/*.safetensors"))) == 1


def test_two_nodes_detect_objects_together(submit, tiny):
    until_it_finds_something = {"BATCHSIZE": 4, "LR": 0.003, "NUMEPOCHS": 60, "TARGET": 1e-6, "NEXP": 1}
    job = submit(NO_PLAN | tiny["retinanet"] | until_it_finds_something, family="retinanet")
    assert job.wait() == 0 and job.trials() == [(7, "passed", "result_0.txt")], job.output()
    assert read_log(job.logdir / "result_0.txt").value("devices")["count"] == 2


def test_two_nodes_divide_dlrms_tables(submit, folder):
    settings = write_tiny_clicks(folder / "my clicks") | {"BATCHSIZE": 8, "TARGET": 0.01, "IMAGE_SIZE": ""}
    job = submit(NO_PLAN | settings | {"NEXP": 1, "SAVE_DIR": folder / "my weights"}, family="dlrm")
    assert job.wait() == 0 and job.trials() == [(40, "passed", "result_0.txt")], job.output()
    assert read_log(job.logdir / "result_0.txt").value("global_batch_size") == 16
    assert len(list(folder.glob("my weights/tables/*.npy"))) == len(TINY_CLICKS.rows)


def test_two_nodes_share_a_graphs_features(submit, tiny):
    job = submit(NO_PLAN | tiny["rgat"] | {"TARGET": 0.01, "NEXP": 1}, family="rgat")
    assert job.wait() == 0 and job.trials() == [(7, "passed", "result_0.txt")], job.output()
    assert read_log(job.logdir / "result_0.txt").value("global_batch_size") == 16


def test_a_job_runs_three_trials_and_scores_them(submit, folder):
    job = submit(NO_PLAN | {"DGXNNODES": 1, "NEXP": 3, "SAVE_DIR": folder / "my weights"})
    assert job.wait() == 0, job.output()
    [result] = check(job.logdir, strict=True)
    assert result.passed and f"time to train: {result.minutes:.3f} min" in job.output()
    assert job.trials() == [(40 + index, "passed", f"result_{index}.txt") for index in range(3)]
    for index in range(3):
        log = read_log(job.logdir / f"result_{index}.txt")
        assert log.value("seed") == 40 + index and log.first("cache_clear")
    assert len(list(folder.glob("my weights/trial_[123]/*.safetensors"))) == 3
    assert {path.stat().st_mode & 0o777 for path in folder.rglob("*")} == {0o640, 0o750}


def test_a_killed_rank_fails_one_trial_and_a_requeue_repeats_the_interrupted_one(cluster, submit, folder):
    job = submit(NO_PLAN | {"NEXP": 3} | endless_for(folder, 41, 42))
    job.wait_until_training(1)
    finished = (job.logdir / "result_0.txt").read_bytes()
    job.rank(1).kill()
    job.wait_until_training(2)
    (folder / "endless-42").unlink()
    cluster.call("scontrol", "requeue", job.number)
    assert job.wait() == 1, job.output()

    cut = next(job.logdir.glob(".cut/*/result_2.txt"))
    assert job.trials() == [
        (40, "passed", "result_0.txt"),
        (41, "failed", "result_1.txt"),
        (42, "cut", str(cut.relative_to(job.logdir))),
        (42, "passed", "result_2.txt"),
    ]
    assert (job.logdir / "result_0.txt").read_bytes() == finished
    assert last_record(job.logdir / "result_1.txt") == ("run_stop", "aborted")
    assert read_log(cut).first("run_start") and last_record(cut) != ("run_stop", "success")
    [result] = check(job.logdir)
    assert result.valid and [run.converged for run in result.runs] == [True, False, True]
    assert "trial 1: passed" in job.output() and "2 of 3 trials passed" in job.output()


STALL_AFTER_A_CHECKPOINT = """
import os, time
from mlperf_train.mllog.run_log import RunLog
write = RunLog.write
def stall(log, key, *value, **metadata):
    write(log, key, *value, **metadata)
    if key == "checkpoint_saved":
        os.rename("stall", "stalled")
        time.sleep(900)
RunLog.write = stall
"""


def test_a_trial_continues_from_its_checkpoint_after_a_preemption_and_in_a_new_job(cluster, submit, folder):
    def stall(job):
        wait_for(lambda: job.ended() or (folder / "stalled").exists(), job.output)
        assert not job.ended(), job.output()
        (folder / "stalled").unlink()

    script(folder / "stalling/sitecustomize.py", STALL_AFTER_A_CHECKPOINT)
    rank = script(
        folder / "rank.sh", '[[ ! -e stall ]] || export PYTHONPATH=$PWD/stalling:$PYTHONPATH\nexec "$SHIPPED"'
    )
    settings = NO_PLAN | {"DGXNNODES": 1, "NEXP": 1, "SEED": "", "BATCHSIZE": 2, "RUN_AND_TIME": rank}
    settings |= {"SHIPPED": SLURM / "run_and_time.sh", "CHECKPOINT_DIR": "my checkpoints", "CHECKPOINT_EVERY": 1}
    (folder / "stall").touch()
    stall(first := submit(settings))
    (folder / "stall").touch()
    cluster.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true", cwd=folder)
    stall(first)
    assert cluster.describe(first.number)["Restarts"] == "1" and "trial 1: failed" not in first.output()
    cluster.call("scancel", first.number)
    first.wait()
    second = submit(settings)
    assert second.wait() == 0 and "1 of 1 trials passed" in second.output(), second.output()
    [log] = map(read_log, folder.glob("logs/**/result_*"))
    assert log.path.parent == first.logdir and len({each.value for each in log.all("seed")}) == 1
    assert [each.metadata["step"] for each in log.all("run_resume")] == [1, 2]


def test_a_failed_step_ends_its_task_though_another_task_of_the_array_is_preempted(cluster, folder):
    """The stand-in for Python makes the first step fail once the other task has been pre-empted."""
    python = script(
        folder / "python", 'touch "began-$SLURM_ARRAY_TASK_ID"; until [[ -e go ]]; do sleep 0.2; done; exit 1'
    )
    variables = {"DGXNNODES": 1, "MLPERF_PYTHON": python}
    array = cluster.call("sbatch", "--parsable", "--array=0-1", SLURM / "run.sub", variables=variables, cwd=folder)
    first, last = (Job(cluster, f"{array.strip()}_{task}", folder) for task in range(2))
    wait_for(lambda: len(list(folder.glob("began-*"))) == 2, first.output)
    node = cluster.describe(first.number)["NodeList"]
    cluster.call("sbatch", "--partition=urgent", f"--nodelist={node}", "--exclusive", "--wrap=true", cwd=folder)
    wait_for(lambda: "being pre-empted" in first.output(), first.output, 60)
    (folder / "go").touch()
    wait_for(lambda: "run.sub:" in last.output(), last.output, 60)
    output = last.output()
    cancel_jobs(cluster)
    assert "the nodes are not ready" in output and "pre-empted" not in output


def test_two_nodes_train_and_then_evaluate_offline(submit):
    brief = {"MAX_STEPS": 2, "CHECKPOINT_STEPS": 1, "SAMPLING_STEPS": 1, "TARGET": 1e6, "CLIP_TARGET": -1, "NEXP": 1}
    job = submit(NO_PLAN | brief | {"DATADIR": "", "RESNET_WIDTH": ""}, family="stable_diffusion")
    assert job.wait() == 0 and job.trials() == [(40, "passed", "result_0.txt")], job.output()
    assert check(job.logdir)[0].runs[0].samples_to_converge == 2 * QUICK["BATCHSIZE"]


def test_scancel_keeps_the_finished_log_and_starts_no_more(cluster, submit, folder):
    job = submit(NO_PLAN | {"NEXP": 3, "DGXNNODES": 1} | endless_for(folder, 41))
    job.wait_until_training(1)
    rank = job.rank(0)
    cluster.call("scancel", job.number)
    job.wait()
    assert not psutil.wait_procs([rank], 30)[1]
    assert job.trials()[0] == (40, "passed", "result_0.txt") and len(job.trials()) == 2
    assert last_record(job.logdir / "result_0.txt") == ("run_stop", "success")
    assert last_record(job.logdir / "result_1.txt") == ("run_stop", "aborted")


@pytest.mark.parametrize(
    ("settings", "nodes", "words"),
    [
        ({}, 1, "submit with -N 2"),
        ({"DGXNNODES": ""}, 2, "source a config"),
        ({"LR": "fast"}, 2, "LR=fast must be a number"),
        ({"CONTAINER_RUNTIME": "docker"}, 2, "must be none, pyxis or apptainer"),
        ({"FP8": 1}, 2, "CHECK_PLAN=0"),
        ({"DATADIR": "/no/such/folder"}, 2, "error: DATADIR=/no/such/folder is not a folder"),
    ],
)
def test_an_error_ends_the_job_before_any_trial(submit, settings, nodes, words):
    job = submit(settings, nodes)
    assert job.wait() == 2 and words in job.output(), job.output()
    assert "Beginning trial" not in job.output() and "Traceback" not in job.output()


def test_a_batch_script_without_srun_starts_its_own_ranks(cluster, folder):
    ask = "from mlperf_train.parallel.placement import launcher_placement; print(launcher_placement())"
    python = shlex.join([sys.executable, "-c", ask])
    steps = f"{python}; srun -N1 -n1 --ntasks-per-node=1 {python}; srun {python} | sort"
    cluster.call("sbatch", "--wait", "-N2", "--ntasks-per-node=2", "-o", "out", "--wrap", steps, cwd=folder)
    ranks = [f"Placement(rank={rank}, size=4, local_rank={rank % 2}, local_size=2" for rank in range(4)]
    assert [line.partition(", counted")[0] for line in (folder / "out").read_text().splitlines()] == [
        *("None", "None"),
        *ranks,
    ]


ASK = "from mlperf_train.parallel.placement import launcher_placement as p; print('size', p() and p().size)"


def test_the_shell_of_srun_pty_is_not_a_rank_but_its_srun_tasks_are(cluster, folder):
    """Steps and batch scripts inherit the shell's variables."""
    require("script")
    ask = shlex.quote(str(script(folder / "ask", shlex.join([sys.executable, "-c", ASK]))))
    lines = [f"{ask} >shell", f"srun --overlap -n2 {ask} >step", f"sbatch --wait -N1 -n1 -o batch {ask}"]
    script(folder / "session", "[[ $SLURM_PROCID == 0 ]] || exit 0\nset -m\n" + "\n".join(lines))
    cluster.call("script", "-qec", "srun -N1 -n2 --pty ./session", "/dev/null", cwd=folder)
    found = [(folder / name).read_text() for name in ("shell", "step", "batch")]
    assert found == ["size None\n", "size 2\n" * 2, "size None\n"]


@pytest.fixture
def in_container(cluster, submit, tmp_path):
    def run(programs, image, changes):
        for program in programs:
            script(tmp_path / "bin" / program, STAND_INS[program])
        settings = {"PATH": f"{tmp_path / 'bin'}:{cluster.environment['PATH']}", "CALLS": tmp_path}
        settings |= {"CONT": image, "EXTRA_MOUNTS": "/a:/b:ro", "HF_HOME": tmp_path / "hub"}
        settings |= {"TRITON_CACHE_DIR": "", "TORCHINDUCTOR_CACHE_DIR": ""}  # Importing torch sets one in this process.
        return submit(settings | {"NEXP": 1, "SEED": "", "SEED_BASE": 900} | changes)

    return run


def mounts(*places):
    return ",".join([*(f"{place}:{place}" for place in places), "/a:/b:ro"])


def test_two_nodes_train_with_the_variables_of_pyxis_and_enroot(in_container, folder, images, tmp_path, ask):
    for node in ("n1", "n2"):
        script(tmp_path / node / "pyxis_another_job", "")
    job = in_container(["srun", "pyxis", "enroot"], "nvcr.io#me/train:1", {"DGXNGPU": 2, "NCCL_DEBUG": "WARN"})
    assert job.wait() == 0 and job.trials() == [(900, "passed", "result_0.txt")], job.output()
    assert "skipped" not in job.output() + ask(job.logdir).err
    assert read_log(job.logdir / "result_0.txt").value("global_batch_size") == 4 * QUICK["BATCHSIZE"]

    container, caches = f"mlperf_train_{job.number}", f"/var/tmp/mlperf_train_{job.number}"
    expected = {"RANK=3", "LOCAL_RANK=1", "WORLD_SIZE=4", "NCCL_DEBUG=WARN"}
    expected |= {f"TRITON_CACHE_DIR={caches}/triton", f"TORCHINDUCTOR_CACHE_DIR={caches}/inductor"}
    shutil.rmtree(caches, ignore_errors=True)  # The stand-in has no file system of its own.
    assert expected <= set((tmp_path / "variables-3").read_text().splitlines())
    assert [path.name for path in tmp_path.glob("n[12]/*")] == ["pyxis_another_job"] * 2

    words = (tmp_path / "srun").read_text().splitlines()
    options = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
    assert {"SEED", "LR", "MASTER_ADDR", "MASTER_PORT", "LOGDIR"} <= set(options.pop("--container-env").split(","))
    assert words[-2] == "bash" and options["--time"] == "10" and options["--kill-on-bad-exit"] == "1"
    # tmp_path is mounted in place of "my work", whose name has a space.
    places = [tmp_path, os.environ["MLPERF_TRAIN_CACHE"], tmp_path / "hub", images]
    assert {name: value for name, value in options.items() if "container" in name} == {
        "--container-image": "nvcr.io#me/train:1",
        "--container-name": container,
        "--container-mounts": mounts(*places),
        "--container-workdir": str(folder),
        "--container-writable": "",
        "--no-container-mount-home": "",
    }


def test_a_job_that_fails_removes_its_container_too(in_container, tmp_path):
    for node in ("n1", "n2"):
        (tmp_path / node).mkdir()
    job = in_container(["srun", "pyxis", "enroot"], "train.sqsh", {"LR": "fast"})
    assert job.wait() == 2 and "LR=fast" in job.output() and not list(tmp_path.glob("n[12]/*")), job.output()


def test_the_command_line_for_apptainer(in_container, folder, tmp_path):
    (data := tmp_path / "download/part").mkdir(parents=True)
    (tmp_path / "download/.mlperf-train").mkdir()
    rank = script(tmp_path / "ranks/idle.sh", "exit 3")
    changes = {"DATADIR": data, "RUN_AND_TIME": rank, "MLPERF_TRAIN_CACHE": tmp_path / "cache"}
    changes["CHECKPOINT_DIR"] = tmp_path / "checkpoints"
    job = in_container(["apptainer"], "my image.sif", changes | NO_PLAN | {"DEVICE": "auto"})
    assert job.wait() == 2 and "trial 1: failed: no record of a run, exit status 3" in job.output(), job.output()
    bound = mounts(tmp_path, tmp_path / "cache", tmp_path / "hub", tmp_path / "checkpoints", data, data.parent, rank)
    words = ["exec", "--bind", bound, "--pwd", str(folder), "--nv", "my image.sif", "bash", str(rank), "900"]
    assert (tmp_path / "apptainer-900").read_text().splitlines() == words
