"""What a device's management library tells about it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Health:
    facts: dict[str, Any] = field(default_factory=dict)  # Like devices have the same values.
    errors: dict[str, int] = field(default_factory=dict)  # A sound device has only zeros.
    throttled: list[str] = field(default_factory=list)  # The power limit is left out, since any heavy load meets it.
    celsius: int | None = None
    domain: str | None = None  # The NVLink domain, which may span nodes.


def answers(queries: Mapping[str, Callable[[], Any]], refusal: type[Exception]) -> dict[str, Any]:
    """Leave out each query that this device, its driver or an older binding lacks."""
    found = {}
    for name, query in queries.items():
        with suppress(refusal, AttributeError):
            found[name] = query()
    return found
