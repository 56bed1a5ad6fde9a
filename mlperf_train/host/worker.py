"""A process that calls functions for a rank. A thread would hold the interpreter's lock, and delay the rank's steps."""

import gc
import multiprocessing
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import Any

from mlperf_train.errors import InputError
from mlperf_train.host.signals import STOP_SIGNALS, describe_exit


def become_worker() -> None:
    """Call this first in a process that a rank has started."""
    gc.freeze()  # A collection would write to every object inherited from the rank, and so copy its page.
    # A terminal or a scheduler signals every process. A worker that died of it would look like a crash.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)


class Worker(AbstractContextManager["Worker"]):
    """It calls one function at a time, and ends with its rank. `name` describes it in the message of its death."""

    def __init__(self, name: str) -> None:
        self._name, (self._connection, theirs) = name, multiprocessing.Pipe()
        self._process = multiprocessing.Process(target=_serve, args=(theirs, self._connection), daemon=True)
        self._process.start()
        theirs.close()

    def __exit__(self, *error: Any) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def start(self, function: Callable[[], Any]) -> None:
        with suppress(ConnectionError):  # `result` reports a worker that has died.
            self._connection.send(function)

    def is_done(self) -> bool:
        return self._connection.poll()

    def result(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise InputError(f"{self._name} {describe_exit(self._process.exitcode or 0)}") from None


def _serve(own: Connection, of_the_rank: Connection) -> None:
    become_worker()
    of_the_rank.close()  # Otherwise this process would not notice that the rank is gone.
    with suppress(EOFError, ConnectionError):
        while True:
            own.send(own.recv()())
