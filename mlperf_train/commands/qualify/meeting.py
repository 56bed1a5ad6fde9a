"""Connect the agents to the coordinator.

The coordinator writes its port and a random key to a file that only the user can read. Each side proves that it has
the key before the other reads a message from it, and messages are JSON.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError, first_line
from mlperf_train.host.writing import writing

INVITATION = ".invitation"
JOIN_SECONDS = 600  # A node may first have to unpack a container's image.
_LONGEST_MESSAGE = 2**24

Message = dict[str, Any]


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    return json.loads(connection.recv_bytes(_LONGEST_MESSAGE))


@contextmanager
def inviting(folder: Path, host: str, admit: Callable[[Connection, str, str], None]) -> Iterator[None]:
    """Call `admit` in a new thread for each agent, with the agent's address and the one at which it reached us."""
    key, ended = secrets.token_bytes(32), threading.Event()

    def greet(peer: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            theirs, ours = (name[0].removeprefix("::ffff:") for name in (peer.getpeername(), peer.getsockname()))
            peer.setblocking(True)
            with Connection(peer.detach()) as connection:
                deliver_challenge(connection, key)
                answer_challenge(connection, key)
                admit(connection, theirs, ours)

    def accept() -> None:
        while not ended.is_set():
            with suppress(OSError):
                threading.Thread(target=greet, args=(server.accept()[0],), daemon=True).start()

    with _listen(host) as server:
        server.settimeout(0.2)
        with (
            writing(folder),
            os.fdopen(os.open(folder / INVITATION, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
        ):
            json.dump({"port": server.getsockname()[1], "key": key.hex()}, file)
        doorman = threading.Thread(target=accept, daemon=True)
        doorman.start()
        try:
            yield
        finally:
            ended.set()
            (folder / INVITATION).unlink(missing_ok=True)
            doorman.join()


def _listen(host: str) -> socket.socket:
    """A host's own name may resolve to loopback there, so only an explicit loopback address limits the listener."""
    if host == "localhost" or host.startswith("127."):
        return socket.create_server((host, 0), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def join(folder: Path, host: str) -> Connection:
    deadline = time.monotonic() + JOIN_SECONDS
    while not (invitation := _read_invitation(folder)):
        if time.monotonic() > deadline:
            raise InputError(f"the first node wrote nothing to {folder}, which must be on storage that all nodes share")
        time.sleep(0.2)
    try:
        peer = socket.create_connection((host, invitation["port"]))
        connection, key = Connection(peer.detach()), bytes.fromhex(invitation["key"])
        answer_challenge(connection, key)
        deliver_challenge(connection, key)
    except (OSError, EOFError, AuthenticationError) as error:
        raise InputError(f"cannot reach the first node at {host}:{invitation['port']}: {first_line(error)}") from error
    return connection


def _read_invitation(folder: Path) -> Message | None:
    with suppress(OSError, ValueError):
        if any(path.name == INVITATION for path in folder.iterdir()):  # Listing refreshes NFS's cache of absent names.
            return json.loads((folder / INVITATION).read_text())
    return None
