"""This process's place among the ranks, and where they meet."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from mlperf_train.errors import InputError
from mlperf_train.parallel.launch_variables import (
    BY_HAND,
    KUBEFLOW,
    OURS,
    SRUN,
    Launcher,
    innermost_launcher,
    number,
    task_launcher,
    tasks_started,
)

RENDEZVOUS_VARIABLE = "MLPERF_TRAIN_RENDEZVOUS"
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")  # In the order of Placement's fields.


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    counted_cores: int | None = None  # Known once the ranks have told each other where they are bound.

    @property
    def cores(self) -> int:
        """This rank's share of the cores that the process may use."""
        return self.counted_cores or max(1, len(usable_cpus()) // self.local_size)

    def as_variables(self) -> dict[str, str]:
        """Under torchrun's names, which other libraries read."""
        return dict(zip(_TORCHRUN, map(str, (self.rank, self.size, self.local_rank, self.local_size)), strict=True))


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def own_ranks(nodes: int, devices: int) -> list[Placement]:
    """The rank that this process is, or the ranks that it must start. The arguments are DGXNNODES and DGXNGPU."""
    launcher, task = innermost_launcher(), launcher_placement(nodes, devices)
    if task is None and nodes > 1:
        raise InputError(f"DGXNNODES={nodes} needs a launcher: start this under srun, mpirun or torchrun")
    if task and launcher and (task.local_size > 1 or _starts_every_rank(launcher)):
        return [task]
    task = task or Placement()
    count = devices if task.size == nodes else 1
    if launcher is KUBEFLOW and os.environ.get("PET_NPROC_PER_NODE", "").isdecimal():  # It may also be "auto".
        count = number("PET_NPROC_PER_NODE") or count
    return [Placement(task.rank * count + index, task.size * count, index, count) for index in range(count)]


def launcher_placement(nodes: int = 1, devices: int = 1) -> Placement | None:
    """None for a process that is alone: a lone task or pod, a batch script, or a shell's command."""
    launcher = innermost_launcher()
    placement = _read(launcher, nodes, devices) if launcher else Placement()
    _refuse_separate_worlds(launcher, placement, devices)
    return placement if launcher and (placement.size > 1 or _starts_every_rank(launcher)) else None


def launcher_rank() -> int:
    """For deciding who speaks, even when the variables are at fault."""
    with suppress(InputError):
        if launcher := innermost_launcher():
            return number(launcher.rank) or 0
    return 0


def _starts_every_rank(launcher: Launcher) -> bool:
    """The others may start one task for a whole node."""
    return launcher is OURS or bool(launcher.nodes) or (launcher is BY_HAND and bool(number(BY_HAND.local_size)))


def _read(launcher: Launcher, nodes: int, devices: int) -> Placement:
    if launcher is KUBEFLOW:
        return _pod()
    names = (launcher.rank, launcher.size, launcher.local_rank, launcher.local_size)
    sources = [name if os.environ.get(name) else usual for name, usual in zip(names, _TORCHRUN, strict=True)]
    size = number(sources[1])
    if size == 1 and launcher is not BY_HAND:
        return Placement()
    rank, local_rank, local_size = number(sources[0]), number(sources[2]), number(sources[3])
    if rank is None or size is None:
        raise _lacking(launcher, *(("this process's rank", "RANK") if size else ("the number of ranks", "WORLD_SIZE")))
    if local_size is None:
        if launcher is BY_HAND and local_rank is None:  # As in the pods of an operator.
            local_size = 1
        elif size == 1 or re.fullmatch(r"localhost|127\.[\d.]+|::1", os.environ.get("MASTER_ADDR", "")):
            local_size = size
        elif size == nodes * devices:
            local_size = devices
        else:
            raise _lacking(launcher, "the number of ranks on each node", "LOCAL_WORLD_SIZE")
    placement = Placement(rank, size, rank % max(1, local_size) if local_rank is None else local_rank, local_size)
    if not (rank < size and placement.local_rank < local_size and size % local_size == 0):
        found = ", ".join(f"{name}={os.environ[name]}" for name in sources if name in os.environ)
        raise InputError(f"the exported ranks do not fit together, with {local_size} on every node: {found}")
    return placement


def _lacking(launcher: Launcher, what: str, name: str) -> InputError:
    return InputError(
        f"{launcher.mark} is exported, but {launcher.name} does not tell {what}: export {name} for every rank, "
        f"or unset {launcher.mark} to train alone"
    )


def _pod() -> Placement:
    """Kubeflow's WORLD_SIZE counts pods in some releases and ranks in others, so it is not read."""
    fewest, _, most = os.environ[KUBEFLOW.size].partition(":")
    pod = os.environ.get(KUBEFLOW.rank) or os.environ.get("RANK") or ("0" if fewest == "1" else "")
    if most not in ("", fewest) or not (fewest.isdecimal() and pod.isdecimal() and int(pod) < int(fewest)):
        raise InputError(
            f"PET_NNODES={os.environ[KUBEFLOW.size]} and PET_NODE_RANK={pod} give this pod no fixed place: "
            "start it with `torchrun -m mlperf_train`"
        )
    return Placement(int(pod), int(fewest))


def _refuse_separate_worlds(launcher: Launcher | None, placement: Placement, devices: int) -> None:
    """Every process that an outer launcher has started must be part of this world."""
    tasks, pods = task_launcher(), os.environ.get(KUBEFLOW.size, "").partition(":")[0]
    if launcher and launcher.nodes and tasks:
        joined, started = number(launcher.nodes) or placement.size, tasks_started() or 1
        if joined < started:
            raise InputError(
                f"{tasks.name} started {started} tasks, and {launcher.name} joins only {joined} of them, so they would "
                f"train apart: start one task on each node and give {launcher.name} all nodes, or leave it out"
            )
    if pods.isdecimal() and placement.size // placement.local_size < int(pods):
        raise InputError(
            f"the job has {pods} pods (PET_NNODES), and these ranks span fewer, so the pods would train apart: "
            "start `mlperf-train` itself in each, or torchrun without --standalone and --nnodes"
        )
    # WORLD_SIZE alone proves nothing, since published configs export it.
    sign = next(filter(os.environ.get, ("NODE_RANK", "LOCAL_RANK", "MASTER_ADDR")), None)
    if sign and not (launcher or os.environ.get("RANK")) and (size := number("WORLD_SIZE") or 1) not in (1, devices):
        raise InputError(
            f"WORLD_SIZE={size} and {sign} are exported without RANK: start this under torchrun, "
            "or unset WORLD_SIZE to train alone"
        )


def meeting_point(placement: Placement) -> dict[str, str]:
    """MASTER_ADDR and MASTER_PORT. Not every launcher exports them, so they have defaults."""
    address, port = (os.environ.get(name) or os.environ.get(f"PET_{name}") for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not address and placement.local_size == placement.size:
        address = "127.0.0.1"
    if not address and task_launcher() is SRUN and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        address = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # The first of `gpu[07-09,12],big1`.
    if not address:
        raise InputError(
            "ranks on several nodes need MASTER_ADDR, the first rank's host "
            "(mpirun: -x MASTER_ADDR=HOST; mpiexec: -genv MASTER_ADDR HOST)"
        )
    return {"MASTER_ADDR": address, "MASTER_PORT": port or str(job_port())}


def job_port(attempt: int = 0) -> int:
    """A port that follows from the job and its step, below those that Linux gives to outgoing connections."""
    job, step = (os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    if not job.isdecimal():
        return 29500 + attempt
    if task_launcher() not in (SRUN, None):  # mpirun's ranks are in a step on some nodes only.
        step = ""
    # Jobs that run side by side have nearby numbers, so the strides are long.
    return 20000 + (int(job) + 3001 * int(step if step.isdecimal() else 0) + 1009 * attempt) % 10000
