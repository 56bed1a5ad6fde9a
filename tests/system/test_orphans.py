"""Ranks end when their launcher gets SIGKILL, and a command without a launcher outlives its shell."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.slurm_cluster import require, wait_for

pytestmark = pytest.mark.slow

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
COMMAND = [sys.executable, "-m", "mlperf_train", "run", "llama31/mini"]
WRAPPER = ["bash", "-c", '"$@"; exit', "wrapper"]

# This replaces torch with an import that forks and never ends. Like a blocked collective, it ignores SIGTERM.
STUCK = """
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.fork()
pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").touch()
time.sleep(600)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def stuck(folder, launcher, arguments, count):
    """Yield the launcher's process, and the processes of the ranks and their children."""
    (folder / "torch.py").write_text(STUCK)
    command = [*launcher, "env", f"PYTHONPATH={folder}:{os.environ['PYTHONPATH']}", *COMMAND, *arguments]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    found = []
    try:
        wait_for(lambda: len(list(folder.glob("pid-*"))) == count, seconds=200)
        found = [psutil.Process(int(path.name[4:])) for path in folder.glob("pid-*")]
        yield process, found
    finally:
        process.kill()
        process.wait()
        for each in filter(is_alive, found):
            each.kill()


@pytest.mark.parametrize(
    ("launcher", "arguments"),
    [([], ["--devices", "2"]), ([*TORCHRUN, "--nproc-per-node=2"], []), ([*MPIRUN, *WRAPPER], [])],
    ids=["our own", "torchrun", "mpirun and a wrapper"],
)
def test_stuck_ranks_and_their_children_end_with_the_launcher(tmp_path, launcher, arguments):
    if "mpirun" in launcher:
        require("mpirun")
    with stuck(tmp_path, launcher, arguments, 4) as (process, ranks):
        process.kill()
        wait_for(lambda: not any(map(is_alive, ranks)), seconds=60)


@pytest.mark.parametrize("variables", ["", "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1"])
def test_a_command_under_nohup_outlives_its_shell(tmp_path, variables):
    shell = ["bash", "-c", f'{variables} nohup "$@" >/dev/null 2>&1 & wait', "shell"]
    with stuck(tmp_path, shell, [], 2) as (process, found):
        os.killpg(process.pid, signal.SIGHUP)
        process.wait()
        time.sleep(6)  # This is longer than a rank outlives its launcher.
        assert all(map(is_alive, found))
