"""`sbatch qualify.sub` on a real Slurm, with faults that are planted from outside the package."""

import json
import sys

import pytest

from tests.support.helpers import ROOT
from tests.support.slurm_cluster import running_cluster
from tests.support.slurm_jobs import STAND_INS, Job, script

pytestmark = pytest.mark.slow

# Each fault is far larger than the noise of nodes that share two cores. n1 and n7 are healthy.
FAULTS = """
import os, signal, sys, time

node, forks = os.environ.get("SLURMD_NODENAME"), []

def wrap(module, name, change):
    original = getattr(module, name)
    setattr(module, name, lambda *inputs, **options: change(original(*inputs, **options), *inputs))

def on_second_device():
    return os.environ.get("LOCAL_RANK") == "1"

def slow_rank(result, *_):
    time.sleep(0.1 * on_second_device())
    return result

def slow_link(result, tensor, *_):
    time.sleep(0.7 * (tensor.nbytes > 2**20 and os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]))
    return result

def plant():
    torch = sys.modules["torch"]
    if node == "n2":
        wrap(torch, "mm", slow_rank)
    if node == "n3":
        wrap(torch.distributed, "all_reduce", slow_link)
    if node == "n4":
        wrap(torch.nn.functional, "linear", lambda result, *_: result + 0.01 * on_second_device())

def hang():
    forks.append(1)
    if node == "n6" and len(forks) == 4:  # The compute stage has just begun.
        os.kill(os.getpid(), signal.SIGSTOP)

if node == "n5":
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "older"))
os.register_at_fork(after_in_child=plant, after_in_parent=hang)
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster(7) as cluster:
        yield cluster


@pytest.fixture
def submit(cluster, tmp_path):
    (folder := tmp_path / "my work").mkdir()

    def run(nodes, *arguments, **variables):
        command = "sbatch", "--parsable", "-N", nodes, "-t", 15, ROOT / "slurm/qualify.sub", *arguments
        variables = {"MLPERF_PYTHON": sys.executable, "DEVICE": "cpu"} | variables
        return Job(cluster, cluster.call(*command, variables=variables, cwd=folder).strip(), folder)

    return run


def test_five_planted_faults_are_named_and_no_healthy_node_is(submit, tmp_path):
    (older := tmp_path / "site/older/numpy-1.26.4.dist-info").mkdir(parents=True)
    (older / "METADATA").write_text("Name: numpy\nVersion: 1.26.4\n")
    (tmp_path / "site/sitecustomize.py").write_text(FAULTS)
    options = "--out", "the result", "--devices", 2, "--only", "inventory,compute,correctness,network"
    job = submit(7, *options, PYTHONPATH=f"{tmp_path / 'site'}:{ROOT}")
    assert job.wait() == 1, job.output()

    result = json.loads((job.folder / "the result/qualify.json").read_text())
    errors = {
        (each["stage"], each["node"], each["rank"]): each for each in result["findings"] if each["severity"] == "error"
    }
    assert set(errors) == {
        ("inventory", "n5", None),
        ("compute", "n2", 3),
        ("compute", "n6", None),
        ("correctness", "n4", 7),
        ("network", "n3", None),
    }, job.output()
    assert (
        errors["inventory", "n5", None]["measured"] == "1.26.4" and "hangs" in errors["compute", "n6", None]["message"]
    )
    assert errors["network", "n3", None]["measured"] < errors["network", "n3", None]["expected"] / 3
    assert "--exclude=n2,n3,n4,n5,n6" in job.output() and "Traceback" not in job.output()
    assert [node["status"] for node in result["nodes"]] == ["passed", *["failed"] * 4, "lost", "passed"]
    assert {each["node"] for each in result["figures"] if each["stage"] == "compute"} == {f"n{n}" for n in "123457"}
    assert sorted(path.name for path in (job.folder / "the result").iterdir()) == [
        "junit.xml",
        "qualify.json",
        "report.html",
    ]


def test_a_healthy_node_passes_in_a_container_which_is_then_removed(cluster, submit, tmp_path):
    for program in ("srun", "pyxis", "enroot"):
        script(tmp_path / "bin" / program, STAND_INS[program])
    (tmp_path / "n1").mkdir()
    variables = {"PATH": f"{tmp_path / 'bin'}:{cluster.environment['PATH']}", "CALLS": tmp_path, "HF_HOME": tmp_path}
    job = submit(1, "--only=inventory", CONT="train.sqsh", NCCL_DEBUG="WARN", **variables)
    assert job.wait() == 0, job.output()
    assert json.loads((job.folder / f"logs/qualify-{job.number}/qualify.json").read_text())["passed"]
    assert "--container-image=train.sqsh" in (tmp_path / "srun").read_text().splitlines()
    assert "NCCL_DEBUG=WARN" in (tmp_path / "variables-0").read_text().splitlines()
    assert not list(tmp_path.glob("n1/*"))


def test_wrong_usage_ends_the_job_with_status_2(submit):
    job = submit(2, "--only", "speed")
    assert job.wait() == 2 and "--only speed is not a stage" in job.output(), job.output()
