"""A real Slurm cluster of several nodes on this machine, in a folder of its own."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"

# As root, a job would drop the page cache of the whole machine. This makes it use the method of other users.
WITHOUT_ROOT = """
import os
try:
    from mlperf_train.host import page_cache
    page_cache.DROP_CACHES = page_cache.Path(os.devnull, "drop_caches")
except BaseException:
    os._exit(99)
"""

# The daemons listen only on the address of the machine's name, which usually is a loopback one.
CONFIG = """
ClusterName=local
SlurmctldHost=localhost({address})
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=test Nodes=ALL Default=YES MaxTime=INFINITE State=UP GraceTime=5
PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP PriorityTier=2 PreemptMode=OFF
"""
NODE = "NodeName={} NodeHostname=localhost NodeAddr={} Port={} CPUs=4 RealMemory=8000"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program, path=SEARCH_PATH)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {missing[0]}; .ci/install-tools installs it")


def wait_for(condition, explain=lambda: "", seconds=900):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return result


@dataclass
class Cluster:
    folder: Path

    @property
    def environment(self):
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_"))}
        return inherited | {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "PATH": SEARCH_PATH,
            "PYTHONPATH": f"{self.folder / 'site'}:{os.environ['PYTHONPATH']}",
            "OMP_NUM_THREADS": "1",
        }

    def call(self, *command, variables=None, cwd=None):
        environment = self.environment | {name: str(value) for name, value in (variables or {}).items()}
        done = subprocess.run(list(map(str, command)), env=environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def describe(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def daemon_logs(self):
        return "\n".join(path.read_text()[-2000:] for path in self.folder.glob("*.log"))


@contextmanager
def running_cluster(count=2):
    names = [f"n{number}" for number in range(1, count + 1)]
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    with ExitStack() as stack:
        # pytest's folder is too deep, since a socket's path is limited to about a hundred characters.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True)))
        cluster = Cluster(folder)
        _write_files(folder, names)

        def start(name, *command):
            with (folder / f"{name}.log").open("w") as log:
                daemon = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        cluster.call("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        places = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        start("munge", "munged", "--foreground", "--force", "--origin=127.0.0.1", *places)
        wait_for((folder / "munge.sock").exists, cluster.daemon_logs, 60)
        start("controller", "slurmctld", "-D", "-c")
        for node in names:
            start(node, "slurmd", "-D", "-N", node)
        wait_for(lambda: cluster.call("sinfo", "-h", "-o", "%D %t") == f"{count} idle\n", cluster.daemon_logs, 60)
        try:
            yield cluster
        finally:
            cancel_jobs(cluster)


def cancel_jobs(cluster):
    cluster.call("scancel", "--partition=test")
    wait_for(lambda: not cluster.call("squeue", "-h"), cluster.daemon_logs, 60)


def _write_files(folder, names):
    address = socket.gethostbyname(socket.gethostname())
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server((address, 0))).getsockname()[1] for _ in range(1 + len(names))]
    for name in ("state", "site", *(f"spool-{name}" for name in names)):
        (folder / name).mkdir()
    nodes = "\n".join(NODE.format(name, address, port) for name, port in zip(names, ports[1:], strict=True))
    settings = CONFIG.format(folder=folder, address=address, ports=ports, nodes=nodes, user=getpass.getuser())
    (folder / "slurm.conf").write_text(settings)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Otherwise slurmd exits if no cgroup is mounted.
    (folder / "site/sitecustomize.py").write_text(WITHOUT_ROOT)
