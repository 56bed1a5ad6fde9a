"""slurm/run_and_time.sh under a launcher other than Slurm."""

import os
import socket
import subprocess
import sys

import pytest

from mlperf_train.score import read_log
from tests.support.helpers import ROOT
from tests.support.slurm_cluster import require

pytestmark = pytest.mark.slow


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
