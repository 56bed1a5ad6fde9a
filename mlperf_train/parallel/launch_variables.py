"""Detect from environment variables which launcher started this process."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.errors import InputError


@dataclass(frozen=True)
class Launcher:
    """The names of a launcher's variables. PyTorch's names are the defaults where it has none of its own."""

    name: str
    marker: str  # The variable whose presence identifies this launcher.
    rank: str = "RANK"
    size: str = "WORLD_SIZE"
    local_rank: str = "LOCAL_RANK"
    local_size: str = "LOCAL_WORLD_SIZE"
    nodes: str = ""  # Only a launcher that is itself started on each node has this.

    @property
    def is_detected(self) -> bool:
        return bool(os.environ.get(self.marker))


OURS = Launcher("mlperf-train", "MLPERF_TRAIN_LAUNCHER")  # The marker holds its process ID.
TORCHRUN = Launcher("torchrun", "TORCHELASTIC_RUN_ID", nodes="GROUP_WORLD_SIZE")
DEEPSPEED = Launcher("deepspeed", "CROSS_SIZE", local_size="LOCAL_SIZE", nodes="CROSS_SIZE")
BY_HAND = Launcher("the launcher", "RANK")
KUBEFLOW = Launcher("Kubeflow", "PET_NNODES", "PET_NODE_RANK", "PET_NNODES")  # Its ranks are pods.
SRUN = Launcher(
    "srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
_PARTS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_MPIS = (
    Launcher("mpirun", "OMPI_COMM_WORLD_SIZE", *(f"OMPI_COMM_WORLD_{part}" for part in _PARTS)),
    Launcher("mpirun_rsh", "MV2_COMM_WORLD_SIZE", *(f"MV2_COMM_WORLD_{part}" for part in _PARTS)),
    # MPICH, Intel MPI and MVAPICH all use this launcher, Hydra.
    Launcher("mpiexec", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# srun's plugins export these markers too.
_PROCESS_MANAGERS = (
    Launcher("PALS", "PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    Launcher("the PMI launcher", "PMI_RANK", *(f"PMI_{part}" for part in _PARTS)),
    Launcher("the PMIx launcher", "PMIX_RANK", "PMIX_RANK"),
)


def innermost_launcher() -> Launcher | None:
    """Return the launcher closest to this process. torchrun may run under mpirun, both under srun, and all in a pod.

    RANK and WORLD_SIZE do not show who exported them. Under srun or MPI they are usually stale, or copies such as
    pyxis makes, so there they count only if they fully describe a larger world.
    """
    if detected := next((each for each in (OURS, TORCHRUN, DEEPSPEED) if each.is_detected), None):
        return detected
    tasks = task_launcher()
    if tasks and tasks_started() != 1:
        complete = all(map(os.environ.get, ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        return BY_HAND if complete and 0 < (tasks_started() or 0) < (read_int("WORLD_SIZE") or 0) else tasks
    if KUBEFLOW.is_detected and not os.environ.get("LOCAL_RANK"):
        return KUBEFLOW
    return BY_HAND if _has_rank_by_hand() else tasks


def task_launcher() -> Launcher | None:
    """Return srun or an MPI launcher, if any. MPI takes precedence, since it starts its daemons with srun in a job."""
    if mpi := next((each for each in _MPIS if each.is_detected), None):
        return mpi
    manager = next((each for each in _PROCESS_MANAGERS if each.is_detected), None)
    if not SRUN.is_detected or not os.environ.get("PMIX_NAMESPACE", "slurm").startswith("slurm"):
        return manager
    if _in_batch_script() or _in_interactive_shell():
        return None if manager and _slurm_exported(manager.marker) else manager
    return SRUN


def tasks_started() -> int | None:
    """Return the number of tasks that srun or MPI started, or None if that is unknown."""
    tasks = task_launcher()
    return read_int(tasks.size) if tasks and tasks.size != BY_HAND.size else None


def read_int(name: str) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if name == SRUN.local_size:
        text = _tasks_on_each_node(text)
    if not text.isdecimal():
        raise InputError(f"the launcher's variable {name}={text} must be a whole number")
    return int(text)


def _tasks_on_each_node(compressed: str) -> str:
    """Expand Slurm's notation, in which `4(x2),3` means two nodes with four tasks and one with three."""
    counts = {part.partition("(")[0] for part in compressed.split(",")}
    if len(counts) > 1:
        raise InputError(f"srun placed unequal numbers of tasks on its nodes ({compressed}): set --ntasks-per-node")
    return counts.pop()


def _has_rank_by_hand() -> bool:
    get = os.environ.get
    if get("LOCAL_WORLD_SIZE") and get("RANK") and get("WORLD_SIZE"):
        return True
    # In a PyTorch image, pyxis and enroot copy Slurm's values even for a batch script or a shell.
    if get("SLURM_PROCID") and get("RANK") == get("SLURM_PROCID") and (get("PYTORCH_VERSION") or not get("WORLD_SIZE")):
        return False
    return bool(get("RANK") and (get("WORLD_SIZE") or get("LOCAL_RANK") or get("MASTER_ADDR")))


def _in_batch_script() -> bool:
    """Check the parent daemon, since a script that was submitted from a job step inherits that step's variables."""
    with suppress(OSError):
        daemon = (_slurm_task() / "stat").read_bytes().rpartition(b")")[2].split()[1]
        return b".batch]" in Path("/proc", daemon.decode(), "cmdline").read_bytes()
    return False


def _in_interactive_shell() -> bool:
    """Detect the shell of `srun --pty` or `salloc`. Steps started there inherit SLURM_PTY_PORT, but not its tty."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(OSError):
        has_terminal = (_slurm_task() / "fd/0").readlink().is_relative_to("/dev/pts")
        return has_terminal and os.getpgid(int(_slurm_task().name)) != os.getpgrp()  # A shell's job has its own group.
    return True


def _slurm_exported(name: str) -> bool:
    with suppress(OSError):
        return f"\0{name}=".encode() in b"\0" + (_slurm_task() / "environ").read_bytes()
    return False


def _slurm_task() -> Path:
    return Path("/proc", str(read_int("SLURM_TASK_PID") or 0))
