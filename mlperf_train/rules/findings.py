"""What a check has to say about a log or a set of logs."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning"]
    rule: str
    file: str | None
    line: int | None
    message: str
