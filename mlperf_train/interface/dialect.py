"""A config's variables while they are being translated, and which of two spellings wins."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

from mlperf_train.errors import InputError

_OFF = ("", "0", "false", "no", "off", "null", "none")


class Source(IntEnum):
    """Where a value comes from. The higher one wins."""

    ENVIRONMENT = 0
    FILE = 1
    SET = 2


@dataclass
class Translation:
    family: str
    texts: dict[str, str]
    sources: dict[str, Source]
    notes: list[str] = field(default_factory=list)
    respelled: dict[str, str] = field(default_factory=dict)  # Our name, and the one that the user wrote.
    superseded: list[str] = field(default_factory=list)  # Names that lost to another spelling of a higher rank.

    def get(self, name: str) -> str:
        return self.texts.get(name, "").strip()

    def shown(self, name: str) -> str:
        return f"{name}={self.get(name)}"

    def source(self, name: str) -> Source:
        return self.sources.get(name, Source.ENVIRONMENT)

    def is_on(self, name: str) -> bool:
        return self.get(name).lower() not in _OFF

    def is_turned_off(self, name: str) -> bool:
        return bool(self.get(name)) and not self.is_on(name)

    def count(self, name: str, default: int = 1, at_least: int = 1) -> int:
        text = self.get(name) or str(default)
        if not re.fullmatch("[0-9]{1,18}", text) or int(text) < at_least:
            raise InputError(f"{self.respelled.get(name, name)}={text} must be a whole number of at least {at_least}")
        return int(text)

    def qualifier(self, name: str, of: str) -> str:
        """A name that changes what another means. Left in the shell, it must not change what a file says."""
        return "" if self.source(name) == Source.ENVIRONMENT and self.source(of) == Source.FILE else self.get(name)

    def is_open(self, name: str, to: str) -> bool:
        """Whether `name` may be derived from `to`: nothing of the same or a higher rank sets it."""
        return not self.get(name) or self.source(name) < self.source(to)

    def outranks(self, ours: str, theirs: str) -> bool:
        """Whether `ours` is set, even to nothing, in a place that wins. `theirs` is then out of play."""
        lost = self.source(theirs) < self.source(ours)
        if lost and theirs not in self.superseded:
            self.superseded.append(theirs)
        return lost

    def respell(self, theirs: str, ours: str) -> None:
        """An empty `theirs` is a blank in somebody's template, unless it comes from --set."""
        if self.get(theirs) or self.source(theirs) == Source.SET:
            self.derive(ours, self.get(theirs), theirs)

    def derive(self, ours: str, value: str, theirs: str) -> None:
        """`theirs` says that `ours` is `value`."""
        if self.outranks(ours, theirs):
            return
        written = self.respelled.get(ours, ours)
        if self.get(ours) and self.source(ours) == self.source(theirs):
            if value and not are_equal(value, self.get(ours)):
                meaning = "" if value == self.get(theirs) else f" ({theirs} means {ours}={value})"
                raise InputError(
                    f"{written}={self.get(ours)} and {self.shown(theirs)} are one setting with two values{meaning}: "
                    "unset one, or choose with --set"
                )
            return
        if self.get(ours):
            self.superseded.append(written)
        self.texts[ours], self.sources[ours], self.respelled[ours] = value, self.source(theirs), theirs


def are_equal(one: str, other: str) -> bool:
    try:
        return float(one) == float(other)
    except ValueError:
        return one.lower() == other.lower()
