"""Errors, warnings and notes about a log or a set of logs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Effect = Literal[
    "the score is unchanged",
    "the run counts as the slowest",
    "the run is left out",
    "the set has no score",
    "the set has no energy figure",
    "the score has the filed factor",
]
UNCHANGED: Effect = "the score is unchanged"
SLOWEST: Effect = "the run counts as the slowest"
LEFT_OUT: Effect = "the run is left out"
NO_SCORE: Effect = "the set has no score"
NO_ENERGY: Effect = "the set has no energy figure"
FILED_FACTOR: Effect = "the score has the filed factor"

Violation = tuple[str, int | None, str]  # A rule's name, the line that breaks it, and a message.

_MAX_VALUE_LENGTH = 200


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "note"]
    rule: str
    file: str | None  # None for the set as a whole.
    line: int | None  # None for something that is missing.
    message: str
    effect: Effect


def error(rule: str, file: Path | None, line: int | None, message: str, effect: Effect = SLOWEST) -> Finding:
    return Finding("error", rule, str(file) if file else None, line, message, effect)


def warning(rule: str, file: Path | None, line: int | None, message: str, effect: Effect = UNCHANGED) -> Finding:
    return Finding("warning", rule, str(file) if file else None, line, message, effect)


def as_left_out(findings: list[Finding]) -> list[Finding]:
    """Adapt findings to a score that is not olympic, which leaves out a failed run and has no slowest one."""
    return [replace(finding, effect=LEFT_OUT) if finding.effect == SLOWEST else finding for finding in findings]


def listed(names: list[str], limit: int = 10) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def shown(value: object) -> str:
    """Format a logged value for a message. Text is quoted, so that it cannot be mistaken for part of the message."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = repr(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
