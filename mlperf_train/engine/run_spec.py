"""Derive a run's tier, division and evaluation steps from its settings, data and weights."""

import sys
from dataclasses import dataclass, is_dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from mlperf_train.data.listing import listed
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.sources import Verified
from mlperf_train.rules.facts import Facts, Tier
from mlperf_train.settings import Settings

_CHECKSUMS = "checksums"
_SIGNS_OF_DAMAGE = ("training samples", "evaluation samples", "evaluation tokens", "evaluation checksum", _CHECKSUMS)


class Departure(NamedTuple):
    """One reason why a run is custom or, if it is official, why it is not in the closed division."""

    trait: str
    message: str


@dataclass(frozen=True)
class RunSpec:
    facts: Facts
    tier: Tier
    departures: list[Departure]
    target: float | None
    evaluation_steps: list[int]
    verified: Verified
    refusal: str | None  # Why the run must not start, if its inputs look like an incomplete or damaged download.

    @property
    def name(self) -> str:
        return self.facts.log_name(self.tier)

    @property
    def reasons(self) -> list[str]:
        return [departure.message for departure in self.departures]

    @property
    def unverified(self) -> str | None:
        """A warning, if the official tier rests on files that have published checksums and were never compared."""
        if self.tier != "official" or not self.verified.unread:
            return None
        count = len(self.verified.unread)
        return f"{count:,} file(s) are official by their names alone; `mlperf-train prepare` checks their MD5s"

    @property
    def is_mlperf(self) -> bool:
        return self.tier == "official" and self.facts.ruleset is not None

    @property
    def division(self) -> str:
        """A run that is not MLPerf's belongs to neither division, but MLCommons' common rules require one."""
        return "closed" if self.is_mlperf and not self.departures else "open"


def make_run_spec(benchmark: Benchmark, built_in_data: bool, verified: Verified | None = None) -> RunSpec:
    settings, facts, verified = benchmark.settings, benchmark.settings.facts, verified or Verified()
    if not facts.is_built_in:
        steps = _evaluation_steps(benchmark, on_cadence_only=False)
        return RunSpec(facts, "custom", [], settings.quality_target, steps, verified, None)
    found = benchmark.traits() | {
        "target": settings.quality_target,
        "data": "built-in" if built_in_data else "your own",
        "training samples": len(benchmark.inputs.train),
        "evaluation samples": len(benchmark.inputs.evaluation),
        "steps": benchmark.last_step,
    }
    fewest_steps = next(benchmark.evaluation_steps()) if facts.has_target else 1
    rules = {"target": facts.target, "steps": range(fewest_steps, sys.maxsize)}
    not_official = _departures(found, benchmark.rules_traits() | rules, "official") + checksum_departures(verified)
    not_mini = _departures(found, benchmark.mini_traits | {"target": facts.mini_target, "data": "built-in"}, "mini")
    tier: Tier = "official" if not not_official else "mini" if not not_mini else "custom"
    departures = {
        "official": [Departure("hyperparameter", message) for message in benchmark.closed_division_breaches()],
        "mini": [],
        "custom": not_mini if settings.mini else not_official,
    }[tier]
    steps = _evaluation_steps(benchmark, on_cadence_only=tier == "official" and facts.has_target)
    return RunSpec(facts, tier, departures, settings.quality_target, steps, verified, refusal(settings, departures))


def checksum_departures(verified: Verified) -> list[Departure]:
    if not verified.different:
        return []
    names = listed([path.name for path in verified.different])
    return [Departure(_CHECKSUMS, f"files without their published MD5 ({names})")]


def refusal(settings: Settings, departures: list[Departure]) -> str | None:
    """Without TARGET, a config that is not a mini aims at the official target, and that needs the official inputs."""
    signs = [message for trait, message in departures if trait in _SIGNS_OF_DAMAGE]
    if not signs or settings.target or settings.mini or not settings.facts.has_target:
        return None
    return (
        f"these are not the official inputs: {'; '.join(signs)}. If a file is damaged or incomplete, delete it and "
        "download it again. To train on other inputs, set TARGET."
    )


def _departures(found: dict[str, Any], wanted: dict[str, Any], tier: str) -> list[Departure]:
    departures = []
    for name, expected in wanted.items():
        value = found[name]
        if is_dataclass(expected) and is_dataclass(value):
            departures += _departures(vars(value), vars(expected), tier)
        elif isinstance(expected, range):
            if value not in expected:
                upper = "or more" if expected.stop == sys.maxsize else f"to {expected[-1]}"
                departures.append(Departure(name, f"{name}: {value} ({tier}: {expected.start} {upper})"))
        elif value != expected:
            departures.append(Departure(name, f"{name}: {value} ({tier}: {expected})"))
    return departures


def _evaluation_steps(benchmark: Benchmark, on_cadence_only: bool) -> list[int]:
    """An official run evaluates only on the rules' cadence, since an extra evaluation could stop its clock early.

    Other runs also evaluate after their last step.
    """
    last = benchmark.last_step
    steps = set(takewhile(lambda step: step <= last, benchmark.evaluation_steps()))
    return sorted(steps if on_cadence_only else steps | {last})
