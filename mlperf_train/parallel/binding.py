"""Bind a rank and its loader workers, and thus their memory, to the CPUs nearest to its device."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlperf_train.parallel.placement import Placement, usable_cpus

PCI_DEVICES = Path("/sys/bus/pci/devices")


def bind_near(pci_address: str | None, placement: Placement) -> None:
    """Narrow the CPU affinity that the launcher set. A node's only rank keeps every core for its loader workers."""
    if pci_address is None or placement.local_size == 1 or os.environ.get("MLPERF_TRAIN_BIND") == "0":
        return
    if near := _cpus_near(pci_address) & usable_cpus():
        for thread in Path("/proc/self/task").iterdir():  # The device driver has already started threads.
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), near)


def _cpus_near(pci_address: str) -> set[int]:
    """Return the device's local CPUs, or an empty set if a container or a virtual machine hides the topology."""
    try:
        ranges = [part.split("-") for part in (PCI_DEVICES / pci_address / "local_cpulist").read_text().split(",")]
        return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
    except (OSError, ValueError):
        return set()


def cores_per_rank(own: set[int], on_this_node: Sequence[set[int]]) -> int:
    """Return this rank's number of cores, dividing each core equally among the ranks that may run on it."""
    users = Counter(cpu for cpus in on_this_node for cpu in cpus)
    return max(1, sum(count // sharers for sharers, count in Counter(users[cpu] for cpu in own).items()))
