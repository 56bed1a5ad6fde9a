"""This process's place among the ranks, as torchrun, Open MPI or Slurm tells it."""

import os
import re
from dataclasses import dataclass

from mlperf_train.errors import InputError

RENDEZVOUS_VARIABLE = "MLPERF_TRAIN_RENDEZVOUS"

# Each in the order of Placement's fields.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")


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


def launcher_placement() -> Placement | None:
    """None when no launcher made this process one of several ranks.

    The innermost launcher counts: torchrun may run under mpirun, and both under srun. A lone task of mpirun or srun
    starts its own ranks. So does a batch script, which has no step, and the shell of `srun --pty`.
    """
    if all(name in os.environ for name in _TORCHRUN[:2]):
        return _read(_TORCHRUN)
    if _OPEN_MPI[1] in os.environ:
        return None if os.environ[_OPEN_MPI[1]] == "1" else _read(_OPEN_MPI)
    if os.environ.get(_SLURM[1], "1") == "1" or "SLURM_PTY_PORT" in os.environ:
        return None
    return _read(_SLURM)


def _read(names: tuple[str, ...]) -> Placement:
    texts = {name: os.environ.get(name, "") for name in names}
    if names is _SLURM:
        texts[names[3]] = _tasks_on_each_node(texts[names[3]])
    if missing := [name for name, text in texts.items() if not text.isdecimal()]:
        raise InputError(f"{names[0]} and {names[1]} are exported, so {' and '.join(missing)} must be a whole number")
    placement = Placement(*map(int, texts.values()))
    if not (placement.rank < placement.size and placement.local_rank < placement.local_size <= placement.size):
        raise InputError(f"the exported ranks do not fit together: {', '.join(f'{n}={t}' for n, t in texts.items())}")
    return placement


def _tasks_on_each_node(compressed: str) -> str:
    """Slurm writes two nodes of four tasks and one of three as `4(x2),3`."""
    counts = {part.partition("(")[0] for part in compressed.split(",")}
    if len(counts) > 1:
        raise InputError(f"srun placed {compressed} tasks on its nodes, and each needs as many: give --ntasks-per-node")
    return counts.pop()


def meeting_point(placement: Placement) -> dict[str, str]:
    """MASTER_ADDR and MASTER_PORT. Only torchrun exports them, so for the other launchers they have defaults."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not address and placement.local_size == placement.size:
        address = "127.0.0.1"
    if not address and (nodes := os.environ.get("SLURM_STEP_NODELIST")) and _OPEN_MPI[1] not in os.environ:
        address = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # The first of `gpu[07-09,12],big1`.
    if not address:
        raise InputError("ranks on several nodes need MASTER_ADDR, the first rank's host (mpirun: -x MASTER_ADDR=HOST)")
    return {"MASTER_ADDR": address, "MASTER_PORT": port or str(job_port())}


def job_port(attempt: int = 0) -> int:
    """A port that follows from the job and its step, below those that Linux gives to outgoing connections."""
    job, step = (os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    if not job.isdecimal():
        return 29500 + attempt
    # Jobs that run side by side have nearby numbers, so the strides are long.
    return 20000 + (int(job) + 3001 * int(step if step.isdecimal() else 0) + 1009 * attempt) % 10000
