"""The parsed contents of a log."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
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


@dataclass
class Log:
    path: Path
    records: list[Record] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    # The first line with each harmless fault: "time_s" for time_ms, no "metadata", or a "marker" without a record.
    oddities: dict[str, int] = field(default_factory=dict)

    def all(self, key: str) -> list[Record]:
        return self._by_key.get(key, [])

    def among(self, keys: Container[str]) -> list[Record]:
        """Return the records that have any of these keys, in the order of the log."""
        return list(compress(self.records, map(keys.__contains__, self._record_keys)))

    def first(self, key: str) -> Record | None:
        records = self._by_key.get(key)
        return records[0] if records else None

    def firsts(self) -> list[Record]:
        return [records[0] for records in self._by_key.values()]

    def value(self, key: str) -> Any:
        record = self.first(key)
        return record.value if record else None

    def keys(self) -> list[str]:
        """Return the keys in the order of their first records."""
        return list(self._by_key)

    def precedes(self, earlier: str, later: str) -> bool:
        """Compare the order of each key's first record. Line numbers would not do, since records may share a line."""
        keys = self.keys()
        return earlier in keys and later in keys and keys.index(earlier) < keys.index(later)

    @cached_property
    def _record_keys(self) -> list[str]:
        """A search through these is faster, since it does not touch each record's memory."""
        return [record.key for record in self.records]

    @cached_property
    def _by_key(self) -> dict[str, list[Record]]:
        records = defaultdict(list)
        for record in self.records:
            records[record.key].append(record)
        return records


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is an int or a float, not NaN, and small enough that sums and products stay finite."""
    return (type(value) is int or type(value) is float) and abs(value) < 2**64
