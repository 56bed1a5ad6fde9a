"""The ranks of a run, and the few collectives that the engine needs. With one rank they do nothing."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mlperf_train.errors import InputError, first_line, note
from mlperf_train.parallel.binding import share_of_cores
from mlperf_train.parallel.network import advice, allow_open_files, choose_gloo_interface
from mlperf_train.parallel.placement import RENDEZVOUS_VARIABLE, Placement, meeting_point, usable_cpus

T = TypeVar("T")

# NCCL's own 10 minutes are too few for a pipeline whose stages compile one after the other.
DEVICE_PATIENCE = timedelta(minutes=30)
_HOST_PATIENCE = timedelta(hours=6)  # The first rank may download weights or index data while the others wait.
_SECONDS_UNTIL_REMINDER = 60


@dataclass(frozen=True)
class World:
    placement: Placement = Placement()  # noqa: RUF009 (it is frozen)
    host_group: Any = None

    @property
    def rank(self) -> int:
        return self.placement.rank

    @property
    def size(self) -> int:
        return self.placement.size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.host_group)

    def gather(self, own: T) -> list[T]:
        """Every rank's value, on every rank, by way of the hosts."""
        values = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(values, own, group=self.host_group)
        return values

    def broadcast_from_rank0(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank and give every rank its result, or its complaint."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (InputError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.host_group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


@contextmanager
def connected(placement: Placement, collectives: str, device: torch.device) -> Iterator[World]:
    if placement.size == 1:
        yield World(placement)
        return
    with _libraries_on_standard_error():
        yield _join(placement, collectives, device)
        gc.collect()  # NCCL would wait for ever for a CUDA graph that still holds its collectives.
        dist.destroy_process_group()  # Not after a failure, when it would wait for ranks that are gone.


@contextmanager
def _libraries_on_standard_error() -> Iterator[None]:
    """gloo and NCCL write to standard output, which is for results. What Python prints still goes there."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors) as results, redirect_stdout(results):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(results.fileno(), 1)


def _join(placement: Placement, collectives: str, device: torch.device) -> World:
    allow_open_files(placement.size)
    if not (url := os.environ.get(RENDEZVOUS_VARIABLE)):
        os.environ.update(meeting_point(placement))
    os.environ.update(placement.as_variables())
    # Intel's plugin wraps this function in one that has no `device_id`.
    bound: dict[str, Any] = {} if device.index is None else {"device_id": device}
    place: dict[str, Any] = {"rank": placement.rank, "world_size": placement.size, "timeout": DEVICE_PATIENCE}
    try:
        store = next(dist.rendezvous(url, **place))[0] if url else _meet_on_the_network(placement)
        store.set_timeout(DEVICE_PATIENCE)
        dist.init_process_group(collectives, store=dist.PrefixStore("ranks", store), **place, **bound)
        host_group = dist.new_group(backend="gloo", timeout=_HOST_PATIENCE)
        cores = _count_cores(placement, host_group)
    except (ValueError, RuntimeError, OSError) as error:
        cause = first_line(error).rstrip(".")
        raise InputError(f"rank {placement.rank} cannot join the others: {cause}.{advice(error)}") from error
    return World(replace(placement, counted_cores=cores), host_group)


def _meet_on_the_network(placement: Placement) -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    waiting = f"rank {placement.rank} is still waiting for all {placement.size} ranks to meet at {address}:{port}"
    reminder = threading.Timer(_SECONDS_UNTIL_REMINDER, note, [waiting])
    if placement.local_rank == 0:
        reminder.start()
    try:
        store = next(dist.rendezvous("env://", placement.rank, placement.size, timeout=DEVICE_PATIENCE))[0]
        choose_gloo_interface(address, dist.PrefixStore("addresses", store), placement)
    finally:
        reminder.cancel()
    return store


def _count_cores(placement: Placement, host_group: Any) -> int:
    """A rank may be bound, by us or by its launcher, so its own CPUs do not tell how many others use them."""
    host, own = socket.gethostname(), usable_cpus()
    ranks: list[Any] = [None] * placement.size
    dist.all_gather_object(ranks, (host, own), group=host_group)
    return share_of_cores(own, [cpus for name, cpus in ranks if name == host])


def lost_a_rank(error: BaseException) -> bool:
    # gloo reports a closed connection as a plain RuntimeError.
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
