"""Work out this process's rank from its launcher, and the address at which the ranks rendezvous."""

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
    read_int,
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
    counted_cores: int | None = None  # It is set once the ranks have exchanged their CPU affinities.

    @property
    def cores(self) -> int:
        """Return how many of the usable cores belong to this rank."""
        return self.counted_cores or max(1, len(usable_cpus()) // self.local_size)

    def as_variables(self) -> dict[str, str]:
        """Return the placement as torchrun's variables, which other libraries read."""
        return dict(zip(_TORCHRUN, map(str, (self.rank, self.size, self.local_rank, self.local_size)), strict=True))


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def own_ranks(nodes: int, devices: int) -> list[Placement]:
    """Return the rank that this process is, or the ranks that it must start. Pass DGXNNODES and DGXNGPU."""
    launcher, task = innermost_launcher(), launcher_placement(nodes, devices)
    if task is None and nodes > 1:
        raise InputError(f"DGXNNODES={nodes} needs a launcher: start this under srun, mpirun or torchrun")
    if task and launcher and (task.local_size > 1 or _starts_every_rank(launcher)):
        return [task]
    task = task or Placement()
    count = devices if task.size == nodes else 1
    if launcher is KUBEFLOW and os.environ.get("PET_NPROC_PER_NODE", "").isdecimal():  # It may also be "auto".
        count = read_int("PET_NPROC_PER_NODE") or count
    return [Placement(task.rank * count + index, task.size * count, index, count) for index in range(count)]


def launcher_placement(nodes: int = 1, devices: int = 1) -> Placement | None:
    """Return the launcher's placement, or None for a single task or pod, a batch script or a shell command."""
    launcher = innermost_launcher()
    placement = _read(launcher, nodes, devices) if launcher else Placement()
    _refuse_separate_worlds(launcher, placement, devices)
    return placement if launcher and (placement.size > 1 or _starts_every_rank(launcher)) else None


def launcher_rank() -> int:
    """Return the rank, to decide who prints messages. Invalid variables give 0 instead of an error."""
    with suppress(InputError):
        if launcher := innermost_launcher():
            return read_int(launcher.rank) or 0
    return 0


def _starts_every_rank(launcher: Launcher) -> bool:
    """Return whether the launcher starts one process per rank. Others may start one task for a whole node."""
    return launcher is OURS or bool(launcher.nodes) or (launcher is BY_HAND and bool(read_int(BY_HAND.local_size)))


def _read(launcher: Launcher, nodes: int, devices: int) -> Placement:
    if launcher is KUBEFLOW:
        return _pod()
    names = (launcher.rank, launcher.size, launcher.local_rank, launcher.local_size)
    sources = [name if os.environ.get(name) else usual for name, usual in zip(names, _TORCHRUN, strict=True)]
    size = read_int(sources[1])
    if size == 1 and launcher is not BY_HAND:
        return Placement()
    rank, local_rank, local_size = read_int(sources[0]), read_int(sources[2]), read_int(sources[3])
    if rank is None or size is None:
        raise _lacking(launcher, *(("this process's rank", "RANK") if size else ("the number of ranks", "WORLD_SIZE")))
    if local_size is None:
        if launcher is BY_HAND and local_rank is None:  # A Kubernetes operator starts one rank per pod.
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
        f"{launcher.marker} is exported, but {launcher.name} does not export {what}: export {name} for every rank, "
        f"or unset {launcher.marker} to train alone"
    )


def _pod() -> Placement:
    """Kubeflow's WORLD_SIZE counts pods in some releases and ranks in others, so it is not read."""
    fewest, _, most = os.environ[KUBEFLOW.size].partition(":")
    pod = os.environ.get(KUBEFLOW.rank) or os.environ.get("RANK") or ("0" if fewest == "1" else "")
    if most not in ("", fewest) or not (fewest.isdecimal() and pod.isdecimal() and int(pod) < int(fewest)):
        raise InputError(
            f"PET_NNODES={os.environ[KUBEFLOW.size]} and PET_NODE_RANK={pod} do not give this pod a fixed rank: "
            "start it with `torchrun -m mlperf_train`"
        )
    return Placement(int(pod), int(fewest))


def _refuse_separate_worlds(launcher: Launcher | None, placement: Placement, devices: int) -> None:
    """Raise InputError unless every process that an outer launcher started belongs to this world."""
    tasks, pods = task_launcher(), os.environ.get(KUBEFLOW.size, "").partition(":")[0]
    if launcher and launcher.nodes and tasks:
        joined, started = read_int(launcher.nodes) or placement.size, tasks_started() or 1
        if joined < started:
            raise InputError(
                f"{tasks.name} started {started} tasks, and {launcher.name} joins only {joined} of them, so they would "
                f"train separately: start one task on each node and give {launcher.name} all nodes, or leave it out"
            )
    if pods.isdecimal() and placement.size // placement.local_size < int(pods):
        raise InputError(
            f"the job has {pods} pods (PET_NNODES), and these ranks span fewer, so the pods would train separately: "
            "start `mlperf-train` itself in each, or torchrun without --standalone and --nnodes"
        )
    # WORLD_SIZE alone does not indicate a launcher, since published configs export it.
    hint = next(filter(os.environ.get, ("NODE_RANK", "LOCAL_RANK", "MASTER_ADDR")), None)
    if hint and not (launcher or os.environ.get("RANK")) and (size := read_int("WORLD_SIZE") or 1) not in (1, devices):
        raise InputError(
            f"WORLD_SIZE={size} and {hint} are exported without RANK: start this under torchrun, "
            "or unset WORLD_SIZE to train alone"
        )


def rendezvous_endpoint(placement: Placement) -> dict[str, str]:
    """Return MASTER_ADDR and MASTER_PORT, with defaults for launchers that do not export them."""
    address, port = (os.environ.get(name) or os.environ.get(f"PET_{name}") for name in ("MASTER_ADDR", "MASTER_PORT"))
    if not address and placement.local_size == placement.size:
        address = "127.0.0.1"
    if not address and task_launcher() is SRUN and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        address = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # `gpu[07-09,12],big1` gives `gpu07`.
    if not address:
        raise InputError(
            "ranks on several nodes need MASTER_ADDR, the host of rank 0 "
            "(mpirun: -x MASTER_ADDR=HOST; mpiexec: -genv MASTER_ADDR HOST)"
        )
    return {"MASTER_ADDR": address, "MASTER_PORT": port or str(job_port())}


def job_port(attempt: int = 0) -> int:
    """Derive a port from the Slurm job and step. It lies below Linux's range of ephemeral ports."""
    job, step = (os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    if not job.isdecimal():
        return 29500 + attempt
    if task_launcher() not in (SRUN, None):  # Under mpirun, only some nodes' ranks are inside a step.
        step = ""
    # Concurrent jobs have nearby IDs, so steps and attempts use long strides to avoid collisions.
    return 20000 + (int(job) + 3001 * int(step if step.isdecimal() else 0) + 1009 * attempt) % 10000
