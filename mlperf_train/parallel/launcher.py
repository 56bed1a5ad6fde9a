"""Start one process for each local device, and make sure that they all end together."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mlperf_train.errors import note
from mlperf_train.host.signals import STOP_SIGNALS, describe_exit, handling
from mlperf_train.parallel.launch_variables import OURS
from mlperf_train.parallel.placement import RENDEZVOUS_VARIABLE, Placement

_GRACE_SECONDS = 20


def launch(arguments: Sequence[str], placements: Sequence[Placement]) -> int:
    """Run `mlperf-train ARGUMENTS` as each of these ranks. Return the exit status of the first one to fail."""
    received: list[int] = []
    with tempfile.TemporaryDirectory() as scratch, handling(STOP_SIGNALS, lambda number, _: received.append(number)):
        ranks = [_start(arguments, placement, Path(scratch)) for placement in placements]
        while not received and (codes := [rank.poll() for rank in ranks]).count(None) and not any(codes):
            time.sleep(0.05)
        failure = next(((index, code) for index, rank in enumerate(ranks) if (code := rank.poll())), None)
        _end(ranks, received[0] if received else signal.SIGTERM)
    if received:
        return 128 + received[0]
    if failure and failure[1] < 0:
        note(f"mlperf-train: rank {placements[failure[0]].rank} {describe_exit(failure[1])}")
        return 1
    return failure[1] if failure else 0


def _start(arguments: Sequence[str], placement: Placement, scratch: Path) -> subprocess.Popen[bytes]:
    environment = os.environ | placement.as_variables() | {OURS.marker: str(os.getpid())}
    if placement.local_size == placement.size:
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        environment[RENDEZVOUS_VARIABLE] = f"file://{scratch}/store"  # torch does not unquote URLs.
    return subprocess.Popen([sys.executable, "-m", "mlperf_train", *arguments], env=environment)


def _end(ranks: list[subprocess.Popen[bytes]], signal_number: int) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for rank in ranks:
        rank.send_signal(signal_number)
    for rank in ranks:
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()
