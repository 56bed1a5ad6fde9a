"""The parsed contents of a log."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import msgspec


class Record(msgspec.Struct, frozen=True, gc=False):  # It is built several times faster than a named tuple.
    line: int
    time_ms: float
    key: str
    value: Any
    metadata: dict[str, Any]


class Damage(NamedTuple):
    line: int
    cause: str


@dataclass(frozen=True)
class Interruption:
    line: int  # Where the run resumes.
    step: float | None  # The step that it resumes from.
    cause: str | None  # "signal" or "error". None if the attempt left no run_stop, as after SIGKILL.
    checkpoint_ms: float
    resume_ms: float
    lost_minutes: float  # From the checkpoint to the resumption, without what an earlier interruption already lost.
    devices: int | None  # How many it resumes on.
    problem: str | None  # Why the log does not show a proper resumption.


@dataclass
class Log:
    path: Path
    records: list[Record] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    # The first line with each harmless fault: "time_s" for time_ms, no "metadata", or a "marker" without a record.
    oddities: dict[str, int] = field(default_factory=dict)
    interruptions: list[Interruption] = field(default_factory=list)  # `attempts.joined` fills this.

    def all(self, key: str) -> list[Record]:
        positions = self._positions.get(key)
        return [self.records[at] for at in positions] if positions else []

    def among(self, keys: Set[str]) -> list[Record]:
        """Return the records that have any of these keys, in the order of the log."""
        positions = chain.from_iterable(filter(None, map(self._positions.get, keys)))
        return [self.records[at] for at in sorted(positions)]

    def first(self, key: str) -> Record | None:
        positions = self._positions.get(key)
        return self.records[positions[0]] if positions else None

    def firsts(self) -> list[Record]:
        return [self.records[positions[0]] for positions in self._positions.values()]

    def value(self, key: str) -> Any:
        positions = self._positions.get(key)
        return self.records[positions[0]].value if positions else None

    def keys(self) -> list[str]:
        """Return the keys in the order of their first records."""
        return list(self._positions)

    def precedes(self, earlier: str, later: str) -> bool:
        """Compare the order of each key's first record. Line numbers would not do, since records may share a line."""
        keys = self.keys()
        return earlier in keys and later in keys and keys.index(earlier) < keys.index(later)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        """Return where each key's records are. A search through these does not touch the other records' memory."""
        positions = defaultdict(list)
        for at, record in enumerate(self.records):
            positions[record.key].append(at)
        return positions


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is an int or a float, not NaN, and small enough that sums and products stay finite."""
    return (type(value) is int or type(value) is float) and abs(value) < 2**64
