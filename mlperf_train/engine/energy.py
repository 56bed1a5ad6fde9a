"""Measure the energy that the devices draw during a run, with their own power sensors."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import NamedTuple

from mlperf_train.backends.base import Backend
from mlperf_train.errors import InputError, first_line
from mlperf_train.parallel.world import World

_SECONDS_BETWEEN_READINGS = 0.1
_LONGEST_GAP = 5.0  # Two readings more seconds apart than this leave the time between them unmeasured.
_MAX_UNMEASURED = 0.05  # Up to this fraction of a run is filled in with the mean power.


class Reading(NamedTuple):
    time: float
    watts: float | None  # None if the meter failed.


class Energy(NamedTuple):
    joules: float | None
    failure: str = ""  # This says why `joules` is None.


def require_meters(backend: Backend, world: World) -> None:
    """Raise the same error on every rank if any rank cannot read its device's power."""
    failure = ""
    try:
        with backend.open_power_meter() as read_watts:
            _checked(read_watts())
    except Exception as error:  # Each vendor's binding has its own exception types.
        failure = first_line(error)
    for rank, found in enumerate(world.gather(failure)):
        if found:
            raise InputError(f"ENERGY=1 cannot read the power of rank {rank}'s device: {found}")


class Recorder:
    """Reads the device's meter from a thread. `start` only notes the time, so the run waits for no reading."""

    def __init__(self, backend: Backend) -> None:
        self._meter = ExitStack()
        self._read_watts = self._meter.enter_context(backend.open_power_meter())
        self._readings: list[Reading] = []
        self._failure = "the meter stopped answering"
        self._done = threading.Event()
        self._read()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)
        self._thread.start()

    def start(self) -> None:
        self._start = time.monotonic()

    def energy(self) -> Energy:
        """Stop reading, and return the energy since `start`."""
        stop = time.monotonic()
        self._stop_reading()
        joules = integrate(list(self._readings), self._start, stop)
        return Energy(joules, self._failure if joules is None else "")

    def close(self) -> None:
        self._stop_reading()
        with suppress(Exception):  # A meter that has failed may also fail to close.
            self._meter.close()

    def _stop_reading(self) -> None:
        if not self._done.is_set():
            self._done.set()
            self._thread.join(_LONGEST_GAP)

    def _keep_reading(self) -> None:
        while not self._done.wait(_SECONDS_BETWEEN_READINGS):
            self._read()
        self._read()

    def _read(self) -> None:
        try:
            watts = _checked(self._read_watts())
        except Exception as error:  # A failing meter must not stop the run.
            watts, self._failure = None, first_line(error)
        self._readings.append(Reading(time.monotonic(), watts))


def integrate(readings: Sequence[Reading], start: float, stop: float) -> float | None:
    """Return the joules by linear interpolation, or None if too much of the time has no readings."""
    joules = measured = 0.0
    for before, after in pairwise(readings):
        first, last, gap = max(before.time, start), min(after.time, stop), after.time - before.time
        if first < last and gap <= _LONGEST_GAP and before.watts is not None and after.watts is not None:
            middle = ((first + last) / 2 - before.time) / gap
            joules += (before.watts + middle * (after.watts - before.watts)) * (last - first)
            measured += last - first
    if not measured or measured < (1 - _MAX_UNMEASURED) * (stop - start):
        return None
    return joules * (stop - start) / measured


def total(of_ranks: Sequence[Energy]) -> Energy:
    """Sum over the ranks. If one has no figure there is no sum, since it would look like a saving."""
    for rank, energy in enumerate(of_ranks):
        if energy.joules is None:
            return Energy(None, f"rank {rank}: {energy.failure}")
    return Energy(sum(energy.joules or 0 for energy in of_ranks))


def _checked(watts: float) -> float:
    if not 0 < watts < math.inf:
        raise ValueError(f"the meter reads {watts} W")
    return watts
