"""The state that the stages share, and the result that they add to."""

import time
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any, Literal

from mlperf_train.commands.qualify.cluster import Cluster, Outcome, Subject, Task
from mlperf_train.commands.qualify.readings import Limit, Limits, Readings, floor
from mlperf_train.commands.qualify.request import Request
from mlperf_train.errors import note
from mlperf_train.score.qualification.result import Figure, Finding, Qualification

Severity = Literal["error", "warning", "note"]


class Skipped(Exception):
    """The stage has nothing to measure."""


class Inspection:
    def __init__(self, request: Request, cluster: Cluster, result: Qualification) -> None:
        self.request, self.cluster, self.result = request, cluster, result
        self.began, self.stage = time.monotonic(), ""
        self.remarks: list[str] = []  # What the present stage could not cover.
        self.device, self.model, self.memory_gib = request.settings.device, "", 0.0
        self.inventory: dict[str, dict[str, Any]] = {}
        self.unusable: set[str] = set()  # These nodes take no further part.
        self.compared_with_baseline = False
        self.has_dead_link = False  # A job on all nodes would only wait for its deadline.
        self._reported_lost: set[str] = set()
        self._earlier: dict[tuple[str, str], list[float]] = {}
        for figure in request.baseline.figures if request.baseline else ():
            self._earlier.setdefault((figure.stage, figure.name), []).append(figure.value)

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def failed_nodes(self) -> set[str]:
        return {finding.node for finding in self.result.findings if finding.severity == "error" and finding.node}

    def nodes(self) -> list[str]:
        return [name for name in self.cluster.names if name not in self.cluster.lost and name not in self.unusable]

    def sound_nodes(self) -> list[str]:
        failed = self.failed_nodes
        return [name for name in self.nodes() if name not in failed]

    def each_node(self) -> list[Subject]:
        return [Subject((node,)) for node in self.nodes()]

    def each_device(self) -> list[Subject]:
        return [Subject((node,), device) for node in self.nodes() for device in range(self.cluster.devices)]

    def task(self, name: str, deadline: float, once_per_node: bool = False, **arguments: Any) -> Task:
        settings = {"DEVICE": self.device, "PRECISION": self.request.settings.precision}
        return Task(name, deadline, {"texts": settings, **arguments}, once_per_node)

    def measure(self, task: Task, subjects: Sequence[Subject]) -> dict[Subject, Outcome]:
        """Subjects with a lost node are left out, since the loss is a finding of its own."""
        outcomes = self.cluster.measure(task, subjects)
        self.report_losses()
        return {each: outcome for each, outcome in outcomes.items() if self.cluster.lost.keys().isdisjoint(each.nodes)}

    def report_losses(self) -> None:
        for node, cause in self.cluster.lost.items():
            if node not in self._reported_lost:
                self._reported_lost.add(node)
                self.find("error", Subject((node,)), f"it {cause}", "an answer", "none")

    def find(
        self,
        severity: Severity,
        subject: Subject | None,
        message: str,
        expected: float | str | None = None,
        measured: float | str | None = None,
    ) -> None:
        if subject and subject.device is not None:
            message = f"device {subject.device}: {message}"
        elif subject and len(subject.nodes) > 1:
            message = f"{subject}: {message}"
        self.result.findings.append(Finding(severity, self.stage, *self.place(subject), message, expected, measured))

    def progress(self, message: str) -> None:
        note(f"{self.stage}: {message}")

    def record(self, subject: Subject | None, readings: Readings) -> None:
        for name, each in readings.items():
            value, higher = each.shown(each.middle), each.kind != "latency"
            self.result.figures.append(Figure(self.stage, name, each.unit, value, *self.place(subject), higher))

    def baseline_limits(self, measured: Iterable[Readings]) -> Limits:
        limits = {}
        for name, kind in {name: each.kind for readings in measured for name, each in readings.items()}.items():
            if (values := self._earlier.get((self.stage, name))) and (value := median(values)) > 0:
                usual = 1 / value if kind == "latency" else value
                limits[name] = Limit(usual, usual * (1 - floor(kind, self.on_cpu)), "the baseline")
        self.compared_with_baseline |= bool(limits)
        return limits

    def place(self, subject: Subject | None) -> tuple[str | None, int | None]:
        """A rank is the one that the device would have in a job on all nodes."""
        if subject is None or len(subject.nodes) > 1:
            return None, None
        node = subject.nodes[0]
        if subject.device is None:
            return node, None
        return node, self.cluster.names.index(node) * self.cluster.devices + subject.device
