"""What `plan` has to say about a job."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PlanFinding:
    severity: Literal["error", "warning"]  # An error would stop the job, or waste it.
    rule: str
    message: str


def error(rule: str, message: str) -> PlanFinding:
    return PlanFinding("error", rule, message)


def warning(rule: str, message: str) -> PlanFinding:
    return PlanFinding("warning", rule, message)
