"""Turn Ctrl-C, SIGTERM and SIGHUP into an exception that unwinds the run."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM) if _UNDER_NOHUP else (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_UNWIND = 3


class Stopped(BaseException):
    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.exit_status = 128 + signal_number


@contextmanager
def handling(signals: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = [signal.signal(number, handler) for number in signals]
    try:
        yield
    finally:
        for number, old in zip(signals, previous, strict=True):
            signal.signal(number, old)


@contextmanager
def raising_stopped() -> Iterator[None]:
    """Raise Stopped on a signal. Ignore quick repeats: a rank gets Ctrl-C from both the terminal and its launcher."""
    ignore_until = 0.0

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + _SECONDS_TO_UNWIND
            raise Stopped(number)

    with handling(STOP_SIGNALS, stop):
        yield


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"ended with status {exit_code}"
    usual_cause = {"SIGKILL": ", as when memory runs out", "SIGBUS": ", as when /dev/shm is full"}
    name = {number.value: number.name for number in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    return f"was killed by {name}{usual_cause.get(name, '')}"
