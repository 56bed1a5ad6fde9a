"""A user's benchmark under `sbatch`, on a real Slurm."""

import sys

import pytest

from mlperf_train.score import read_log
from tests.support.helpers import ROOT
from tests.support.own_benchmarks import register, write_example
from tests.support.slurm_cluster import running_cluster
from tests.support.slurm_jobs import Job, script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def submit(cluster, tmp_path):
    (folder := tmp_path / "work").mkdir()

    def run(nodes, name, *arguments, **variables):
        command = "sbatch", "--parsable", "-N", nodes, "-t", 15, ROOT / "slurm" / name, *arguments
        variables = {"MLPERF_PYTHON": sys.executable, "DEVICE": "cpu", "DGXNNODES": nodes} | variables
        return Job(cluster, cluster.call(*command, variables=variables, cwd=folder).strip(), folder)

    return run


def test_two_nodes_train_an_installed_benchmark(cluster, submit, tmp_path):
    register(site := write_example(tmp_path).parent, "mine", "mine_benchmark")
    path = f"{site}:{cluster.environment['PYTHONPATH']}"
    job = submit(2, "run.sub", BENCHMARK="mine", NEXP=1, WIDTH=48, CHECK_PLAN=0, PYTHONPATH=path)
    assert job.wait() == 0 and "1 of 1 trials passed" in job.output(), job.output()
    log = read_log(job.logdir / "result_0.txt")
    assert (log.value("global_batch_size"), log.value("settings")["WIDTH"]) == (128, 48)


@pytest.mark.parametrize("arguments", [["run.sub"], ["qualify.sub", "--benchmark", "../mine/mine_benchmark.py"]])
def test_a_container_mounts_the_folder_of_a_file(arguments, cluster, submit, tmp_path):
    file = write_example(tmp_path)
    script(tmp_path / "bin/apptainer", f'echo "$3" >{tmp_path}/mounts; exit 1')
    variables = {"PATH": f"{tmp_path / 'bin'}:{cluster.environment['PATH']}", "HF_HOME": tmp_path / "hub"}
    variables |= {"BENCHMARK": "../mine/mine_benchmark.py"} if arguments == ["run.sub"] else {}
    job = submit(1, *arguments, CONT="train.sif", **variables)
    assert job.wait() == 2 and f"{file.parent}:{file.parent}" in (tmp_path / "mounts").read_text().strip().split(",")
