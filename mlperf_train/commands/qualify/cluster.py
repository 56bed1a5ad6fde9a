"""The coordinator's view of the agents. It belongs to no process group, so no hung rank or node can stop it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import NamedTuple

from mlperf_train.commands.qualify.meeting import JOIN_SECONDS, Message, receive, send

SILENCE_SECONDS = 30  # An agent speaks every second.
_LATE_JOIN_SECONDS = 120
# Once most groups have finished, the others get this many times as long, and some seconds more.
_STRAGGLER_FACTOR, _STRAGGLER_SECONDS = 4, 30


class Subject(NamedTuple):
    """What one measurement is about: one device of a node, or all devices of some nodes."""

    nodes: tuple[str, ...]
    device: int | None = None

    def __str__(self) -> str:
        if self.device is not None:
            return f"device {self.device} of {self.nodes[0]}"
        return " and ".join(self.nodes) if len(self.nodes) <= 2 else f"{len(self.nodes)} nodes together"


class Task(NamedTuple):
    name: str
    seconds: float  # Its deadline.
    arguments: Message
    once_per_node: bool = False  # Otherwise each device has a process.


class Failure(NamedTuple):
    message: str
    timed_out: bool = False
    refused: bool = False  # The software said that it cannot do this here.


Outcome = Message | Failure


@dataclass
class _Agent:
    connection: Connection
    address: str
    port: int
    heard: float = field(default_factory=time.monotonic)
    hung_up: bool = False


@dataclass
class _Order:
    subject: Subject
    waiting: int  # The ranks that have not answered.
    value: Message = field(default_factory=dict)


class Cluster:
    def __init__(self, names: Sequence[str]) -> None:
        """An agent replaces its name in `names` as it joins."""
        self.names, self.devices = list(names), 1
        self.lost: dict[str, str] = {}  # The cause, by node.
        self._agents: dict[int, _Agent] = {}
        self._by_name: dict[str, _Agent] = {}
        self._answers: SimpleQueue[tuple[int, Message]] = SimpleQueue()
        self._ids, self._own_address = count(), "127.0.0.1"

    def listen_to(self, connection: Connection, address: str = "", own_address: str = "") -> None:
        """Read one agent's messages until it hangs up. A frozen node may stop in mid-message, so each has a thread."""
        agent = None
        with suppress(OSError, EOFError, ValueError, TypeError):
            hello = receive(connection)
            index, self._own_address = hello["index"], own_address or self._own_address
            if self._by_name:  # It came too late.
                return
            self.names[index] = hello["name"]
            agent = self._agents[index] = _Agent(connection, address, hello["port"])
            while True:
                message = receive(connection)
                agent.heard, agent.port = time.monotonic(), message["port"]
                if "id" in message:
                    self._answers.put((index, message))
        if agent:
            agent.hung_up = True

    def wait_for_agents(self) -> None:
        began = time.monotonic()
        deadline = began + JOIN_SECONDS
        while len(self._agents) < len(self.names) and (now := time.monotonic()) < deadline:
            if 2 * len(self._agents) > len(self.names):
                deadline = min(deadline, now + max(_LATE_JOIN_SECONDS, now - began))
            time.sleep(0.05)
        if len(set(self.names)) < len(self.names):  # Containers may all have one host name.
            self.names = [f"{name}#{index}" for index, name in enumerate(self.names)]
        self._by_name = {self.names[index]: agent for index, agent in list(self._agents.items())}
        cause = f"did not start within {time.monotonic() - began:.0f} s"
        self.lost |= {name: cause for name in self.names if name not in self._by_name}

    def measure(self, task: Task, subjects: Sequence[Subject]) -> dict[Subject, Outcome]:
        """Measure the subjects side by side, each in its own processes. A group's outcome is that of its rank 0."""
        began, outcomes = time.monotonic(), dict[Subject, Outcome]()
        deadline, checked, passed = began + task.seconds, 0.0, 0
        orders = dict(self._order(task, subject) for subject in subjects)

        def end(number: int, outcome: Outcome) -> None:
            subject = orders.pop(number).subject
            outcomes[subject] = outcome
            for node in subject.nodes if isinstance(outcome, Failure) else ():
                self._tell(node, {"stop": number})

        while orders:
            with suppress(Empty):
                index, answer = self._answers.get(timeout=0.1)
                if (order := orders.get(answer["id"])) and "error" in answer:
                    where = f"on {self.names[index]}, " * (len(order.subject.nodes) > 1)
                    end(answer["id"], Failure(where + answer["error"], refused=answer.get("refused", False)))
                elif order:
                    order.waiting -= 1
                    if answer["rank"] == 0 or order.subject.device is not None:
                        order.value = answer["value"]
                    if not order.waiting:
                        end(answer["id"], order.value)
                        passed += 1
            if (now := time.monotonic()) > checked + 0.1 and self._answers.empty():
                checked = now
                self.notice_losses()
                if 2 * passed > len(subjects):
                    deadline = min(deadline, began + _STRAGGLER_FACTOR * (now - began) + _STRAGGLER_SECONDS)
                for number, order in list(orders.items()):
                    if lost := next((node for node in order.subject.nodes if node in self.lost), None):
                        end(number, Failure(f"{lost} {self.lost[lost]}"))
                    elif now > deadline:
                        end(number, Failure(f"it did not finish within {now - began:.0f} s", timed_out=True))
        return {subject: outcomes[subject] for subject in subjects}

    def notice_losses(self) -> None:
        for name, agent in self._by_name.items():
            if agent.hung_up:
                self.lost.setdefault(name, "died: its connection closed")
            elif time.monotonic() > agent.heard + SILENCE_SECONDS:
                self.lost.setdefault(name, f"hangs: it was silent for {SILENCE_SECONDS} s")

    def dismiss(self) -> None:
        for node in self._by_name:
            self._tell(node, {"leave": True}, even_if_lost=True)

    def _order(self, task: Task, subject: Subject) -> tuple[int, _Order]:
        number, each = next(self._ids), 1 if task.once_per_node else self.devices
        devices = range(each) if subject.device is None else [subject.device]
        endpoint = None
        if len(subject.nodes) > 1 and (first := self._by_name.get(subject.nodes[0])):
            endpoint = first.address or self._own_address, first.port
        for position, node in enumerate(subject.nodes):
            placements = [(position * each + device, len(subject.nodes) * each, device, each) for device in devices]
            order = {"id": number, "task": task.name, "arguments": task.arguments}
            self._tell(node, order | {"placements": placements, "endpoint": endpoint})
        return number, _Order(subject, len(subject.nodes) * len(devices))

    def _tell(self, node: str, message: Message, even_if_lost: bool = False) -> None:
        if even_if_lost or node not in self.lost:
            with suppress(OSError):  # Its thread notices that it hung up.
                send(self._by_name[node].connection, message)
