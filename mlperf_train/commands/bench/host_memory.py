"""Measure the memory of this process and its children."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

_SECONDS_BETWEEN_READINGS = 0.02


def peak_during(work: Callable[[], object]) -> int:
    """Return the peak in bytes. Sampling slows `work`, so do not time it."""
    done = threading.Event()

    def watch() -> int:
        peak = _in_use()
        while not done.wait(_SECONDS_BETWEEN_READINGS):
            peak = max(peak, _in_use())
        return peak

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            work()
        finally:
            done.set()
    return watching.result()


def _in_use() -> int:
    """On Linux, PSS counts a shared page once. Elsewhere, RSS counts it in each process."""
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total
