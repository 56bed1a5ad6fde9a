"""This process's place among the ranks."""

import os
from dataclasses import dataclass

from mlperf_train.errors import InputError

RENDEZVOUS_VARIABLE = "MLPERF_TRAIN_RENDEZVOUS"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def cores(self) -> int:
        """This rank's share of the cores that the process may use."""
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, usable // self.local_size)


def launcher_placement() -> Placement | None:
    """What torchrun, or our own launcher, has exported; None when neither started this process."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if not all(name in os.environ for name in names[:2]):
        return None
    if missing := [name for name in names if not os.environ.get(name, "").isdecimal()]:
        raise InputError(f"RANK and WORLD_SIZE are exported, so {' and '.join(missing)} must be a whole number")
    placement = Placement(*(int(os.environ[name]) for name in names))
    if not (placement.rank < placement.size and placement.local_rank < placement.local_size <= placement.size):
        raise InputError(f"the exported ranks do not fit together: {', '.join(f'{n}={os.environ[n]}' for n in names)}")
    return placement
