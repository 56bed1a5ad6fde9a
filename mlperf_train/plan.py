"""What a run is, derived from what was found: its tier, division and evaluation steps."""

from dataclasses import dataclass, is_dataclass
from itertools import takewhile
from typing import Any

from mlperf_train.benchmark import Benchmark
from mlperf_train.rules.facts import FACTS, Facts, Tier


@dataclass(frozen=True)
class Plan:
    facts: Facts
    tier: Tier
    departures: list[str]  # Why the run is custom, or, if it is official, why it is not closed.
    target: float
    evaluation_steps: list[int]

    @property
    def name(self) -> str:
        return self.facts.log_name(self.tier)

    @property
    def division(self) -> str:
        """Mini and custom runs belong to neither division, but the common rules want one named."""
        return "closed" if self.tier == "official" and not self.departures else "open"


def make_plan(benchmark: Benchmark[Any, Any], built_in_data: bool) -> Plan:
    settings = benchmark.settings
    facts = FACTS[settings.family]
    found = benchmark.traits() | {
        "target": settings.quality_target,
        "data": "built-in" if built_in_data else "your own",
        "training samples": len(benchmark.inputs.train),
        "evaluation samples": len(benchmark.inputs.evaluation),
    }
    not_official = _differences(found, benchmark.official_traits | {"target": facts.official_target}, "official")
    not_mini = _differences(found, benchmark.mini_traits | {"target": facts.mini_target, "data": "built-in"}, "mini")
    tier: Tier = "official" if not not_official else "mini" if not not_mini else "custom"
    departures = {
        "official": benchmark.closed_division_breaches(),
        "mini": [],
        "custom": not_mini if settings.mini else not_official,
    }[tier]
    return Plan(facts, tier, departures, settings.quality_target, _evaluation_steps(benchmark, tier))


def _differences(found: dict[str, Any], wanted: dict[str, Any], tier: str) -> list[str]:
    differences = []
    for name, expected in wanted.items():
        value = found[name]
        if is_dataclass(expected):
            differences += _differences(vars(value), vars(expected), tier)
        elif isinstance(expected, range):
            if value not in expected:
                differences.append(f"{name}: {value} ({tier}: {expected.start} to {expected[-1]})")
        elif value != expected:
            differences.append(f"{name}: {value} ({tier}: {expected})")
    return differences


def _evaluation_steps(benchmark: Benchmark[Any, Any], tier: Tier) -> list[int]:
    """An official run evaluates on the rules' cadence only, or a schedule cut to fit could stop the clock early.

    Other runs, and trial runs that end before their first evaluation, also evaluate after their last step.
    """
    last = benchmark.last_step
    steps = set(takewhile(lambda step: step <= last, benchmark.evaluation_steps()))
    return sorted(steps if steps and tier == "official" else steps | {last})
