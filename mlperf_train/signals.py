"""Ctrl-C and SIGTERM, as an exception that unwinds the run."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    """Raise for the first signal only: a rank hears Ctrl-C from the terminal and again from its launcher."""
    heard: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        heard.append(number)
        if len(heard) == 1:
            raise Stopped(number)

    with handling(STOP_SIGNALS, stop):
        yield


@contextmanager
def on_stop_signal(react: Callable[[Stopped], None]) -> Iterator[None]:
    """Call `react` from a thread. Python's own handlers wait while a collective blocks on a rank that is gone."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def watch() -> None:
        while (number := receiver.recv(1)[0]) != 0:
            if number in STOP_SIGNALS:
                react(Stopped(number))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    previous = signal.set_wakeup_fd(sender.fileno())
    with receiver, sender:
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            sender.send(b"\0")
            watcher.join()
