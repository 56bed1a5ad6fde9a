"""The ranks of a run, and the few collectives that the engine needs. With one rank, they do nothing."""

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
from mlperf_train.parallel.binding import cores_per_rank
from mlperf_train.parallel.network import advice, allow_open_files, choose_gloo_interface
from mlperf_train.parallel.placement import RENDEZVOUS_VARIABLE, Placement, rendezvous_endpoint, usable_cpus

T = TypeVar("T")

# NCCL's default of 10 minutes is too short for a pipeline whose stages compile one after another.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_HOST_TIMEOUT = timedelta(hours=6)  # Rank 0 may download weights or index data while the others wait.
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

    def note(self, message: str) -> None:
        """Print a message once, from rank 0."""
        if self.rank == 0:
            note(message)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def host_max(self, values: list[int]) -> list[int]:
        """Return the largest of each value over the ranks. This waits for their hosts, and not for any device."""
        if self.size == 1:
            return values
        dist.all_reduce(tensor := torch.tensor(values), dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()

    def all_reduce_on_host(self, tensor: Tensor) -> None:
        """Sum a CPU tensor in place, in any precision."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.host_group)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.host_group)

    def gather(self, own: T) -> list[T]:
        """Return every rank's value on every rank, using the CPU process group."""
        values = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(values, own, group=self.host_group)
        return values

    def broadcast_from_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0. Every rank returns its result, or raises its InputError or OSError."""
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
        gc.collect()  # NCCL would hang on a live CUDA graph that contains its collectives.
        dist.destroy_process_group()  # This is skipped after a failure, when it would wait for dead ranks.


@contextmanager
def _libraries_on_standard_error() -> Iterator[None]:
    """Send gloo's and NCCL's output to standard error. Python's own output still goes to standard output."""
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
        os.environ.update(rendezvous_endpoint(placement))
    os.environ.update(placement.as_variables())
    # Intel's plugin replaces init_process_group with a wrapper that has no `device_id`.
    bound: dict[str, Any] = {} if device.index is None else {"device_id": device}
    place: dict[str, Any] = {"rank": placement.rank, "world_size": placement.size, "timeout": COLLECTIVE_TIMEOUT}
    try:
        store = next(dist.rendezvous(url, **place))[0] if url else _tcp_rendezvous(placement)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        dist.init_process_group(collectives, store=dist.PrefixStore("ranks", store), **place, **bound)
        world = World(placement, dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT))
        return replace(world, placement=replace(placement, counted_cores=_count_cores(world)))
    except (ValueError, RuntimeError, OSError) as error:
        cause = first_line(error).rstrip(".")
        raise InputError(f"rank {placement.rank} cannot join the others: {cause}.{advice(error)}") from error


def _tcp_rendezvous(placement: Placement) -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    waiting = f"rank {placement.rank} is still waiting for all {placement.size} ranks to meet at {address}:{port}"
    reminder = threading.Timer(_SECONDS_UNTIL_REMINDER, note, [waiting])
    if placement.local_rank == 0:
        reminder.start()
    try:
        store = next(dist.rendezvous("env://", placement.rank, placement.size, timeout=COLLECTIVE_TIMEOUT))[0]
        choose_gloo_interface(address, dist.PrefixStore("addresses", store), placement)
    finally:
        reminder.cancel()
    return store


def _count_cores(world: World) -> int:
    """Count this rank's cores. Ranks may be bound to CPUs, so one affinity does not show how many ranks share it."""
    host, own = socket.gethostname(), usable_cpus()
    return cores_per_rank(own, [cpus for name, cpus in world.gather((host, own)) if name == host])


def lost_a_rank(error: BaseException) -> bool:
    # gloo reports a closed connection as a plain RuntimeError.
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
