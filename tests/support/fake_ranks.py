"""One rank of a job of any size, whose collectives do nothing."""

from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed._tools import fake_collectives  # noqa: F401  torch 2.9 fakes none without it.
from torch.testing._internal.distributed.fake_pg import FakeStore

from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World


@contextmanager
def fake_rank(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield World(Placement(rank=rank, size=size))
    finally:
        dist.destroy_process_group()
