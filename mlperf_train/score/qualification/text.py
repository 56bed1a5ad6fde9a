"""The words of a qualification, for the terminal and for every other output."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from mlperf_train.rules.findings import listed
from mlperf_train.score.qualification.result import Finding, Qualification
from mlperf_train.score.text import figure, one_line

STATUS_WORDS = {"passed": "passed", "failed": "failed", "skipped": "not run", "incomplete": "incomplete"}
_SEVERITIES = ("error", "warning", "note")
_MAX_FINDINGS = 15
_MAX_LINE = 400


def as_text(result: Qualification) -> str:
    lines = [line if len(line) <= _MAX_LINE else f"{line[:_MAX_LINE]}..." for line in _lines(result)]
    return "\n".join(map(one_line, lines + ["", exclude_option(result)] * bool(result.exclude)))


def _lines(result: Qualification) -> Iterator[str]:
    yield f"{outcome(result).upper()}: {subject(result)}"
    yield from reasons(result)
    yield ""
    width = max((len(stage.name) for stage in result.stages), default=0)
    for stage in result.stages:
        status, seconds = STATUS_WORDS[stage.status], duration(stage.seconds)
        yield f"  {stage.name:<{width}}  {status:<10}  {seconds:>8}  {stage.note}".rstrip()
    first, others = foremost(result.findings, _MAX_FINDINGS)
    if first:
        yield ""
    yield from (f"{finding.severity}: {finding.stage}: {described(finding)}" for finding in first)
    if others:
        yield f"and {len(others):,} more: {tally(others)}; see report.html"


def outcome(result: Qualification) -> Literal["passed", "failed", "incomplete"]:
    """A result that was written before the end has found no fault yet, and has not passed either."""
    statuses = {stage.status for stage in result.stages}
    if result.passed:
        return "passed" if "passed" in statuses else "incomplete"
    faulty = any(each.severity == "error" for each in result.findings) or any(faulty_nodes(result).values())
    return "incomplete" if "incomplete" in statuses and "failed" not in statuses and not faulty else "failed"


def subject(result: Qualification) -> str:
    parts = result.system, result.nodes and counted(len(result.nodes), "node"), duration(result.seconds)
    return ", ".join(str(part) for part in parts if part) or "no node was tested"


def reasons(result: Qualification) -> Iterator[str]:
    """Yield sentences on what failed, and on what the verdict does not cover."""
    for status, names in faulty_nodes(result).items():
        if names:
            verb = "failed" if status == "failed" else "stopped answering"
            yield f"{len(names):,} of {counted(len(result.nodes), 'node')} {verb}: {listed(names, 6)}."
    for status, words in (("failed", "Failed"), ("incomplete", "Incomplete"), ("skipped", "Not run")):
        if names := [stage.name for stage in result.stages if stage.status == status]:
            yield f"{words}: {listed(names)}."


def faulty_nodes(result: Qualification) -> dict[str, list[str]]:
    return {status: [node.name for node in result.nodes if node.status == status] for status in ("failed", "lost")}


def foremost(findings: list[Finding], limit: int) -> tuple[list[Finding], list[Finding]]:
    """Split off the gravest findings. The stages take turns, so that one with hundreds does not hide the others."""
    seen: Counter[tuple[str, str]] = Counter()
    turns = []
    for at, finding in enumerate(findings):
        seen[finding.severity, finding.stage] += 1
        turns.append((_SEVERITIES.index(finding.severity), seen[finding.severity, finding.stage], at))
    order = [(severity, at) for severity, _, at in sorted(turns)]
    return [findings[at] for _, at in sorted(order[:limit])], [findings[at] for _, at in sorted(order[limit:])]


def tally(findings: list[Finding]) -> str:
    counts = Counter[str](finding.severity for finding in findings)
    return ", ".join(counted(counts[severity], severity) for severity in _SEVERITIES if counts[severity])


def described(finding: Finding) -> str:
    values = zip(("expected", "measured"), compared(finding), strict=True)
    figures = ", ".join(f"{name} {value}" for name, value in values if value)
    named = finding.node in re.split(r"[\s,:]", finding.message)
    where = place(None if named else finding.node, finding.rank)
    return (where and f"{where}: ") + finding.message + (figures and f" ({figures})")


def compared(finding: Finding) -> tuple[str, str]:
    """Format what was expected and measured. Numbers that differ only in late digits keep all of them."""
    expected, measured = shown(finding.expected), shown(finding.measured)
    if expected and expected == measured and finding.expected != finding.measured:
        return str(finding.expected), str(finding.measured)
    return expected, measured


def shown(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return figure(value) if math.isfinite(value) and abs(value) < 1e15 else f"{value:.4g}"


def place(node: str | None, rank: int | None) -> str:
    return ", ".join(filter(None, (node, None if rank is None else f"rank {rank}")))


def exclude_option(result: Qualification) -> str:
    """This is pasted into a shell, so anything but a plain list of hosts is quoted."""
    plain = re.fullmatch(r"[\w.,\[\]-]+", result.exclude)
    return f"--exclude={result.exclude if plain else shlex.quote(result.exclude)}"


def duration(seconds: float) -> str:
    return "" if not seconds else f"{seconds:.1f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
