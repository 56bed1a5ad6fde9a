"""Repeated measurements of a rate, and the thresholds below which one is too slow."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple

from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.score.qualification.result import Threshold


class Floor(NamedTuple):
    """The smallest shortfall that counts as a fault."""

    accelerator: float
    cpu: float  # The operating system and other programs share a CPU with the measurement. 1 means no verdict.
    reason: str


FLOORS = {
    "device": Floor(0.1, 0.5, "Sound chips of one model differ by a few percent under their power limit."),
    "host copy": Floor(
        0.3, 0.5, "Devices share PCIe switches and the host's memory. A link of half the width loses 50%."
    ),
    "network": Floor(0.2, 0.7, "Routes differ, and the pairs share switches. A port at half its rate loses 50%."),
    "latency": Floor(0.5, 1, "Each switch on the route adds to it. On CPUs, it mostly shows the scheduler."),
    "storage": Floor(0.5, 0.7, "File systems do not share their bandwidth evenly."),
    "training": Floor(0.1, 0.6, "The slowest device sets the pace of a node, and of any job on it."),
}
DEVIATIONS, WIDEST_TOLERANCE = 3, 0.8
REPEATS = 2
CONTROLS = 2  # The healthy peers beside a repeat. A single one could clear a bad suspect by a slow moment of its own.
# The least share of the data sheet's figure.
MATMUL_SHARE, MEMORY_SHARE, LINK_SHARE = 0.5, 0.6, 0.5
_PEERS_FOR_A_SPREAD = 8
_LEAST_SAMPLES, _SAMPLE_SECONDS = 9, 0.002


class Reading(NamedTuple):
    """The quartiles of repeated samples. Higher is better, so a latency is kept as its reciprocal."""

    kind: str
    unit: str
    low: float
    middle: float
    high: float

    def shown(self, value: float) -> float:
        return float(f"{1 / value if self.kind == 'latency' else value:.4g}")


class Limit(NamedTuple):
    usual: float
    least: float
    source: str  # It completes "expected from ...".

    def rejects(self, reading: Reading) -> bool:
        """Three samples in four must fall short, so that a brief disturbance blames nothing."""
        return reading.high < self.least


Readings = Mapping[str, Reading]
Limits = dict[str, Limit]


def reading(kind: str, unit: str, samples: Sequence[float]) -> Reading:
    values = [1 / sample for sample in samples] if kind == "latency" else list(samples)
    return Reading(kind, unit, *quantiles(values * 2 if len(values) == 1 else values, n=4, method="inclusive"))


def readings_of(answer: Message) -> dict[str, Reading]:
    return {name: Reading(*fields) for name, fields in answer.get("readings", {}).items()}


def sample_rates(
    call: Callable[[], object], synchronize: Callable[[], None], work: float, seconds: float
) -> list[float]:
    """Return `work` per second, again and again. Short samples mostly escape the operating system's interruptions."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - began) / calls

    timed(2)
    calls = max(1, int(max(_SAMPLE_SECONDS, seconds / 100) / min(timed(1), timed(1))))
    rates: list[float] = []
    end = time.perf_counter() + seconds
    while len(rates) < _LEAST_SAMPLES or time.perf_counter() < end:
        rates.append(work / timed(calls))
    return rates


def floor(kind: str, on_cpu: bool) -> float:
    return FLOORS[kind].cpu if on_cpu else FLOORS[kind].accelerator


def peer_limits(peers: Iterable[Readings], on_cpu: bool) -> Limits:
    by_name: dict[str, list[Reading]] = {}
    for readings in peers:
        for name, each in readings.items():
            by_name.setdefault(name, []).append(each)
    return {name: _peer_limit(readings, on_cpu) for name, readings in by_name.items()}


def _peer_limit(readings: Sequence[Reading], on_cpu: bool) -> Limit:
    """The usual value is the upper quartile, which is a sound one's even if half of the peers are slow."""
    values = sorted(each.middle for each in readings)
    usual, faster = values[3 * len(values) // 4], values[len(values) // 2 :]
    within = median((each.high - each.low) / each.middle for each in readings)
    # Only the faster half gives the spread, since faults widen the slower one. 2.5 scales it to a standard deviation.
    between = 2.5 * median(abs(value / usual - 1) for value in faster) if len(values) >= _PEERS_FOR_A_SPREAD else 0
    least = floor(readings[0].kind, on_cpu)
    tolerance = max(least, min(2 * least, WIDEST_TOLERANCE, max(within, DEVIATIONS * between)))
    return Limit(usual, usual * (1 - tolerance), "its peers")


def lower_of(first: Limits, second: Limits) -> Limits:
    return {name: min(limit, second.get(name, limit), key=lambda each: each.least) for name, limit in first.items()}


def thresholds(on_cpu: bool) -> list[Threshold]:
    rows = [
        Threshold(kind, f"{share:.0%} below its peers or the baseline" if share < 1 else "not judged", each.reason)
        for kind, each in FLOORS.items()
        for share in [floor(kind, on_cpu)]
    ]
    spread = f"{DEVIATIONS} deviations among peers, or the samples' interquartile range"
    sheet = f"{MATMUL_SHARE:.0%} for bf16 matmuls, {MEMORY_SHARE:.0%} for memory and {LINK_SHARE:.0%} for links"
    return [
        *rows,
        Threshold("spread", spread, f"Noise widens a threshold, to at most twice its size and {WIDEST_TOLERANCE:.0%}."),
        Threshold("repeats", f"{REPEATS}, beside healthy peers", "A suspect fails only if it falls short every time."),
        Threshold(
            "data sheet", sheet, "Peaks are not sustained. These tests run the vendor's libraries, not our models."
        ),
        Threshold("published throughput", "not judged", "It mostly shows the gap between our software and a vendor's."),
    ]
