"""The content of qualify.json. Later releases must read every earlier `format`."""

from dataclasses import dataclass, field
from typing import Any, Literal

FILE_NAME = "qualify.json"


@dataclass
class Stage:
    name: str
    status: Literal["passed", "failed", "skipped", "incomplete"]
    seconds: float = 0.0
    note: str = ""  # Why it was skipped, or what it could not cover.


@dataclass
class Finding:
    severity: Literal["error", "warning", "note"]
    stage: str
    node: str | None
    rank: int | None
    message: str
    expected: float | str | None = None
    measured: float | str | None = None


@dataclass
class Node:
    name: str
    status: Literal["passed", "failed", "lost"]
    inventory: dict[str, Any] = field(default_factory=dict)


@dataclass
class Figure:
    """One measurement, of a device if it has a rank, else of a node, else of the whole cluster."""

    stage: str
    name: str
    unit: str
    value: float
    node: str | None = None
    rank: int | None = None
    higher_is_better: bool = True


@dataclass
class Link:
    """An all-reduce between two nodes, or inside one. Only some of the pairs are measured."""

    a: str
    b: str
    bus_gb_per_second: float
    latency_microseconds: float


@dataclass
class Scaling:
    """One benchmark's training on some number of nodes."""

    config: str
    nodes: int
    devices: int
    samples_per_second: float
    efficiency: float | None = None  # The rate for each device, over that on one node.
    projected_minutes: float | None = None
    published_samples_per_second: float | None = None


@dataclass
class Threshold:
    name: str
    value: str
    reason: str


@dataclass
class Qualification:
    passed: bool
    stages: list[Stage]
    findings: list[Finding]
    system: str | None = None
    started: str = ""  # In ISO 8601, with its time zone.
    seconds: float = 0.0
    exclude: str = ""  # The failed nodes, as Slurm's --exclude takes them.
    nodes: list[Node] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    scaling: list[Scaling] = field(default_factory=list)
    thresholds: list[Threshold] = field(default_factory=list)
    format: int = 1
