"""Run another command to its end."""

import subprocess
from typing import Any

from mlperf_train.host.signals import STOP_SIGNALS, Stopped, handling


def call(command: list[str], **options: Any) -> int:
    """Return the exit status. A signal is passed on, and raises Stopped once the command has ended its log."""
    received: list[int] = []
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)

    def forward(number: int, _: object) -> None:
        received.append(number)
        child.send_signal(number)

    with handling(STOP_SIGNALS, forward):
        status = child.wait()
    if received:
        raise Stopped(received[0])
    return status
