"""Time collectives. Sizes and bus bandwidth are defined as in nccl-tests' doc/PERFORMANCE.md."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist

from mlperf_train.host.fabric import ip_bytes_received, rdma_rates
from mlperf_train.parallel.compat import all_gather
from mlperf_train.parallel.world import World

COLLECTIVES = ("all-reduce", "all-gather", "all-to-all")
TCP_ADVICE = (
    "Check NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA, and that the container has /dev/infiniband and libibverbs"
)
_CPU_BYTES, _ACCELERATOR_BYTES = 2**22, 2**29  # Large enough that latency hardly counts.
_SAMPLES, _SAMPLE_SECONDS, _MOST_CALLS = 7, 0.02, 50
_TCP_SHARE = 0.25  # Over TCP, a node receives at least half of each buffer through its IP stack.


class Timed(NamedTuple):
    bus_gb_per_second: list[float]  # One value for each sample.
    latency_microseconds: list[float]
    over_tcp: bool


def bus_bandwidth(collective: str, ranks: int, size: int, seconds: float) -> float:
    """Return GB/s. `size` is the bytes of the whole array, which for all-gather is the result."""
    return size / seconds / 1e9 * (ranks - 1) / ranks * (2 if collective == "all-reduce" else 1)


def time_collective(collective: str, world: World, device: torch.device, synchronize: Callable[[], None]) -> Timed:
    """Every rank must call this. Latency is the time for one element from each rank."""

    def timed(call: Callable[[], object], calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - began) / calls

    def samples(elements_per_rank: int) -> tuple[list[float], int]:
        call = _call(collective, world.size, elements_per_rank, device)
        timed(call, 1)  # The first call opens connections.
        slowest = torch.tensor([timed(call, 1)], device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)  # All ranks must make equally many calls.
        calls = max(1, min(_MOST_CALLS, int(_SAMPLE_SECONDS / slowest.item())))
        return [timed(call, calls) for _ in range(_SAMPLES)], 2 + calls * _SAMPLES

    latencies = [seconds * 1e6 for seconds in samples(1)[0]]
    # NCCL is slower on parts that are not aligned.
    elements = max(1, (_CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES) // 4 // world.size // 32) * 32
    size, before = 4 * elements * world.size, ip_bytes_received()
    seconds, calls = samples(elements)
    over_tcp = ip_bytes_received() - before > _TCP_SHARE * size * calls
    return Timed([bus_bandwidth(collective, world.size, size, each) for each in seconds], latencies, over_tcp)


def describe_bandwidth(collective: str, world: World, device: torch.device, synchronize: Callable[[], None]) -> str:
    timed = time_collective(collective, world, device, synchronize)
    text = f"{median(timed.bus_gb_per_second):.3g} GB/s of bus bandwidth"
    text += f" and a latency of {median(timed.latency_microseconds):.0f} us on {world.size} ranks"
    # gloo has only TCP.
    if timed.over_tcp and device.type != "cpu" and world.size > world.placement.local_size and rdma_rates():
        text += f". Warning: it goes over TCP, although this node has RDMA ports. {TCP_ADVICE}"
    return text


def _call(collective: str, ranks: int, elements_per_rank: int, device: torch.device) -> Callable[[], object]:
    whole = torch.zeros(ranks * elements_per_rank, device=device)
    if collective == "all-reduce":
        return lambda: dist.all_reduce(whole)
    if collective == "all-gather":
        own = torch.zeros(elements_per_rank, device=device)
        return lambda: all_gather(whole, own)
    traded = torch.zeros_like(whole)
    return lambda: dist.all_to_all_single(traded, whole)
