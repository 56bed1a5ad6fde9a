"""Errors and warnings about a planned job."""

from dataclasses import dataclass
from functools import partial
from typing import Literal


@dataclass(frozen=True)
class PlanFinding:
    severity: Literal["error", "warning"]  # An error means that the job would fail or be wasted.
    rule: str
    message: str


error, warning = partial(PlanFinding, "error"), partial(PlanFinding, "warning")
