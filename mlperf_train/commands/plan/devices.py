"""Choose the device that a job is planned for, and look up the throughput of MLPerf entries on it."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import ACCELERATORS, find_accelerator
from mlperf_train.score.entries import Entry
from mlperf_train.score.published.table import all_entries, nearest_round, peers, read_table
from mlperf_train.settings import Settings

UNNAMED = "device"  # Only its memory is known.
_OUTRUN = 1.25  # An entry that took this many times as long as one on no more devices was held back by something else.


class Rate(NamedTuple):
    per_device: float  # Samples per second.
    source: str
    devices: int  # The size of the job that it was found for.
    batch: float | None = None  # That job's samples for each device and step, if it is an entry that states them.


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float


def target_device(settings: Settings, asked: str | None, memory_gib: float | None) -> Device | None:
    """Return None for a CPU, or if neither the options nor the settings name a device."""
    name = found.name if (found := find_accelerator(asked or settings.dgxsystem)) else None
    if asked and not name and not memory_gib:
        raise InputError(f"--accelerator {asked} is not one of {', '.join(ACCELERATORS)}: give its --memory too")
    if not asked:
        name = {"hpu": "Gaudi2", "cpu": None}.get(settings.device, name)
    if memory_gib:
        return Device(name or asked or UNNAMED, memory_gib)
    return Device(name, ACCELERATORS[name].memory_gib) if name else None


def published_rate(benchmark: str, device: Device | None, count: int) -> Rate | None:
    """Return the median rate of the closed entries on this device: those nearest in size, from their latest round."""
    if device is None:
        return None
    closed = peers(all_entries(read_table()), benchmark)
    entries = _not_outrun([entry for entry in closed if entry.accelerator == device.name and entry.samples_per_second])
    if not (sizes := sorted({entry.accelerators for entry in entries if entry.accelerators})):
        return None
    size = min(sizes, key=lambda size: max(size / count, count / size))
    chosen = nearest_round([entry for entry in entries if entry.accelerators == size], None)
    label = f"MLPerf {chosen[0].round}"
    which = f"the median of {len(chosen)} {label} entries" if len(chosen) > 1 else f"the {label} entry"
    rate = median(entry.samples_per_second or 0 for entry in chosen) / size
    batches = [entry.global_batch_size / size for entry in chosen if entry.global_batch_size]
    source = f"{which} on {chosen[0].hardware}, with a vendor's code"
    return Rate(float(f"{rate:.4g}"), source, size, median(batches) if batches else None)


def _not_outrun(entries: list[Entry]) -> list[Entry]:
    """A size or a round often has one entry, so a median alone does not keep a slow system out."""
    results = [(entry, entry.accelerators, entry.minutes) for entry in entries if entry.accelerators and entry.minutes]
    return [
        entry
        for entry, size, minutes in results
        if minutes <= _OUTRUN * min(theirs for _, devices, theirs in results if devices <= size)
    ]
