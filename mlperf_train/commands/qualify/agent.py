"""Carry out the coordinator's orders on one node.

The agent has imported torch but never opens a device. It forks a process for each rank of a measurement, which
therefore starts at once and can be killed when it hangs.
"""

import json
import os
import signal
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from mlperf_train.commands.qualify.meeting import Message, receive, send
from mlperf_train.errors import InputError, first_line, note
from mlperf_train.host.signals import STOP_SIGNALS, describe_exit
from mlperf_train.parallel.placement import RENDEZVOUS_VARIABLE, Placement
from mlperf_train.parallel.world import lost_a_rank

_HEARTBEAT_SECONDS, _POLL_SECONDS = 1, 0.02
_SECONDS_TO_DIE = 10  # A killed process holds its device for a moment, or for ever if the driver hangs.
_LOG_LINES = 15

Tasks = Mapping[str, Callable[..., Message]]


class _Rank(NamedTuple):
    order: int
    rank: int
    file: Path  # For the answer. The process's output is beside it.


def serve(connection: Connection, index: int, name: str, tasks: Tasks) -> None:
    """Return when the coordinator says so, or hangs up."""
    running: dict[int, _Rank] = {}

    def tell(message: Message) -> None:
        with socket.socket() as probe:  # A group of several nodes meets at a free port of its first node.
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        send(connection, message | {"port": port})

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, suppress(EOFError, ConnectionError):
        try:
            tell({"index": index, "name": name})
            last_word = time.monotonic()
            while True:
                if connection.poll(_POLL_SECONDS):
                    order = receive(connection)
                    if "leave" in order:
                        return
                    if "task" in order:
                        running |= _start(order, tasks, Path(scratch), connection)
                    else:
                        _kill(running, [pid for pid, rank in running.items() if rank.order == order["stop"]])
                for pid in list(running):
                    if (status := _exit_status(pid)) is not None:
                        tell(_answer(running.pop(pid), status, name))
                if time.monotonic() > last_word + _HEARTBEAT_SECONDS:
                    tell({})
                    last_word = time.monotonic()
        finally:
            _kill(running, list(running))


def _start(order: Message, tasks: Tasks, scratch: Path, connection: Connection) -> dict[int, _Rank]:
    started, agent = {}, os.getpid()
    for placement in (Placement(*fields) for fields in order["placements"]):
        rank = _Rank(order["id"], placement.rank, scratch / f"{order['id']}-{placement.rank}.json")
        if not (pid := os.fork()):
            try:
                connection.close()
                _isolate(agent, rank.file.with_suffix(".log"))
                _set_rendezvous(placement, order["endpoint"], scratch / f"{order['id']}.store")
                rank.file.write_text(json.dumps(_attempt(tasks[order["task"]], placement, order["arguments"])))
            finally:
                os._exit(0)
        started[pid] = rank
    return started


def _isolate(agent: int, log: Path) -> None:
    def end_with_agent() -> None:
        while os.getppid() == agent:
            time.sleep(1)
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)  # Killing the group also ends a compiler's workers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (1, 2):
        os.dup2(output, stream)
    threading.Thread(target=end_with_agent, daemon=True).start()


def _set_rendezvous(placement: Placement, endpoint: list | None, store: Path) -> None:
    for name in (RENDEZVOUS_VARIABLE, "TORCHELASTIC_USE_AGENT_STORE"):
        os.environ.pop(name, None)
    os.environ.update(placement.as_variables())
    if endpoint:
        os.environ.update(MASTER_ADDR=endpoint[0], MASTER_PORT=str(endpoint[1]))
    else:
        os.environ[RENDEZVOUS_VARIABLE] = f"file://{store}"
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # The first interface is loopback.


def _attempt(task: Callable[..., Message], placement: Placement, arguments: Message) -> Message:
    try:
        return {"value": task(placement, **arguments)}
    except InputError as refusal:
        return {"error": str(refusal), "refused": not lost_a_rank(refusal.__cause__ or refusal)}
    except Exception as crash:
        traceback.print_exc()
        return {"error": f"{type(crash).__name__}: {first_line(crash)}"}


def _exit_status(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _answer(rank: _Rank, status: int, node: str) -> Message:
    answer: Message = {"error": f"its process {describe_exit(status)}"}
    with suppress(OSError, ValueError):
        answer = json.loads(rank.file.read_text())
    with suppress(OSError):
        lines = rank.file.with_suffix(".log").read_text(errors="replace").splitlines()
        if lines and "error" in answer and not answer.get("refused"):
            note("\n".join(f"{node}, rank {rank.rank}: {line}" for line in lines[-_LOG_LINES:]))
    return answer | {"id": rank.order, "rank": rank.rank}


def _kill(running: dict[int, _Rank], pids: list[int]) -> None:
    for pid in pids:
        del running[pid]
        for kill in (os.killpg, os.kill):  # It may not have made its group yet.
            with suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (pids := [pid for pid in pids if _exit_status(pid) is None]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
