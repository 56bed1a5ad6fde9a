"""Errors and warnings about a planned job."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PlanFinding:
    severity: Literal["error", "warning"]  # An error means that the job would fail or be wasted.
    rule: str
    message: str


def error(rule: str, message: str) -> PlanFinding:
    return PlanFinding("error", rule, message)


def warning(rule: str, message: str) -> PlanFinding:
    return PlanFinding("warning", rule, message)
