"""How a benchmark reads configs that were written for other trainers. This module loads without torch."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import launcher_placement

_OFF = ("", "0", "false", "no", "off", "null", "none")


class Source(IntEnum):
    """Where a value comes from. The higher source takes precedence."""

    ENVIRONMENT = 0
    FILE = 1
    SET = 2


@dataclass
class Translation:
    """A config's variables, which rules rewrite in place. `ours` names a setting, and `theirs` another trainer's."""

    family: str
    texts: dict[str, str]
    sources: dict[str, Source]
    notes: list[str] = field(default_factory=list)
    respelled: dict[str, str] = field(default_factory=dict)  # Maps a setting to the name that the user wrote.
    superseded: list[str] = field(default_factory=list)  # Names that another spelling from a higher source overrides.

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

    def devices(self) -> int:
        """Return the number of ranks: the launcher's if there is one, and otherwise the config's."""
        placement = launcher_placement()
        return placement.size if placement else self.count("DGXNNODES") * self.count("DGXNGPU")

    def replicas(self) -> int:
        ranks_per_replica = math.prod(self.count(name) for name in ("TP", "PP", "CP"))
        if (devices := self.devices()) % ranks_per_replica:
            raise InputError(f"TP x PP x CP = {ranks_per_replica} does not divide the {devices} device(s)")
        return devices // ranks_per_replica

    def qualifier(self, name: str, of: str) -> str:
        """Return `name`, which changes the meaning of `of`. A leftover in the environment does not apply to a file."""
        return "" if self.source(name) == Source.ENVIRONMENT and self.source(of) == Source.FILE else self.get(name)

    def may_derive(self, ours: str, theirs: str) -> bool:
        """Return whether `ours` is empty or comes from a lower source than `theirs`."""
        return not self.get(ours) or self.source(ours) < self.source(theirs)

    def overrides(self, ours: str, theirs: str) -> bool:
        """Return whether `ours`, even if empty, comes from a higher source. If so, record `theirs` as superseded."""
        overridden = self.source(theirs) < self.source(ours)
        if overridden and theirs not in self.superseded:
            self.superseded.append(theirs)
        return overridden

    def respell(self, theirs: str, ours: str) -> None:
        """Copy `theirs` to `ours`. An empty value counts only from --set, because templates leave names blank."""
        if self.get(theirs) or self.source(theirs) == Source.SET:
            self.derive(ours, self.get(theirs), theirs)

    def derive(self, ours: str, value: str, theirs: str) -> None:
        """Set `ours` to the `value` that `theirs` implies. Raise if the same source sets `ours` to another value."""
        if self.overrides(ours, theirs):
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


Rule = Callable[[Translation], None]


@dataclass(frozen=True)
class Dialect:
    """What `benchmarks/NAME/dialect.py` exports as DIALECT. That file is optional, and must load without torch."""

    spellings: Mapping[str, str] = field(default_factory=dict)  # Maps another trainer's name to our setting.
    reads: Sequence[str] = ()  # The names that the rules read, besides settings and spellings.
    # Maps space-separated names to the only value that they may have, and the reason.
    fixed: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    # `rules` run after the spellings. The others run just before and after GBS is divided among the replicas.
    rules: Sequence[Rule] = ()
    before_global_batch: Sequence[Rule] = ()
    after_global_batch: Sequence[Rule] = ()
    trusts_exported_counts: bool = False  # Whether an exported NNODES or GPUS_PER_NODE fills in for an empty setting.

    # These identify a config that lacks BENCHMARK. Any one sign suggests the benchmark; all sure signs decide it.
    signs: Sequence[str] = ()
    sure_signs: Sequence[str] = ()

    # These patterns apply to the configs of every benchmark, since users copy lines between configs.
    kernel_switches: Sequence[str] = ()  # Names that select NVIDIA's kernels, and get a note.
    hyperparameter_words: Sequence[str] = ()  # Words that mark an unknown name as a hyperparameter, which is an error.


def are_equal(one: str, other: str) -> bool:
    try:
        return float(one) == float(other)
    except ValueError:
        return one.lower() == other.lower()


def derive_warmup_steps(config: Translation, name: str, rounded: Callable[[float], int]) -> None:
    """Set WARMUP_STEPS to the fraction `name` of MAX_STEPS, unless WARMUP_STEPS already asks for a warm-up."""
    text = config.get(name)
    if not text or config.is_on("WARMUP_STEPS") or config.source(name) < config.source("WARMUP_STEPS"):
        return
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction <= 1:
        raise InputError(f"{name}={text} must be a number from 0 to 1")
    if fraction:
        if not re.fullmatch("[0-9]{1,9}", config.get("MAX_STEPS")):
            raise InputError(f"{name}={text} is a fraction of MAX_STEPS, which must be set to a whole number")
        config.texts["WARMUP_STEPS"] = str(rounded(fraction * int(config.get("MAX_STEPS"))))
