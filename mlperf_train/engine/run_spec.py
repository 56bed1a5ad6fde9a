"""What a run is, derived from what was found: its tier, division and evaluation steps."""

import sys
from dataclasses import dataclass, is_dataclass
from itertools import takewhile
from typing import Any

from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.rules.facts import Facts, Tier, facts_for


@dataclass(frozen=True)
class RunSpec:
    facts: Facts
    tier: Tier
    departures: list[str]  # Why the run is custom, or, if it is official, why it is not closed.
    target: float | None
    evaluation_steps: list[int]

    @property
    def name(self) -> str:
        return self.facts.log_name(self.tier)

    @property
    def wrong_counts(self) -> list[str]:
        """A run that aims at the official target on other data most likely has half a download."""
        counts = [departure for departure in self.departures if departure.partition(":")[0].endswith(" samples")]
        return counts if self.target and self.target == self.facts.official_target else []

    @property
    def is_mlperf(self) -> bool:
        return self.tier == "official" and self.facts.ruleset is not None

    @property
    def division(self) -> str:
        """Runs that are not MLPerf's belong to neither division, but the common rules want one named."""
        return "closed" if self.is_mlperf and not self.departures else "open"


def make_run_spec(benchmark: Benchmark[Any, Any], built_in_data: bool) -> RunSpec:
    settings = benchmark.settings
    facts = facts_for(settings.family, getattr(settings, "model_size", ""))
    found = benchmark.traits() | {
        "target": settings.quality_target,
        "data": "built-in" if built_in_data else "your own",
        "training samples": len(benchmark.inputs.train),
        "evaluation samples": len(benchmark.inputs.evaluation),
        "steps": benchmark.last_step,
    }
    fewest_steps = next(benchmark.evaluation_steps()) if facts.has_target else 1
    rules = {"target": facts.official_target, "steps": range(fewest_steps, sys.maxsize)}
    not_official = _differences(found, benchmark.rules_traits() | rules, "official")
    not_mini = _differences(found, benchmark.mini_traits | {"target": facts.mini_target, "data": "built-in"}, "mini")
    tier: Tier = "official" if not not_official else "mini" if not not_mini else "custom"
    departures = {
        "official": benchmark.closed_division_breaches(),
        "mini": [],
        "custom": not_mini if settings.mini else not_official,
    }[tier]
    steps = _evaluation_steps(benchmark, on_cadence_only=tier == "official" and facts.has_target)
    return RunSpec(facts, tier, departures, settings.quality_target, steps)


def _differences(found: dict[str, Any], wanted: dict[str, Any], tier: str) -> list[str]:
    differences = []
    for name, expected in wanted.items():
        value = found[name]
        if is_dataclass(expected):
            differences += _differences(vars(value), vars(expected), tier)
        elif isinstance(expected, range):
            if value not in expected:
                upper = "or more" if expected.stop == sys.maxsize else f"to {expected[-1]}"
                differences.append(f"{name}: {value} ({tier}: {expected.start} {upper})")
        elif value != expected:
            differences.append(f"{name}: {value} ({tier}: {expected})")
    return differences


def _evaluation_steps(benchmark: Benchmark[Any, Any], on_cadence_only: bool) -> list[int]:
    """An official run to a target evaluates on the rules' cadence only, or a shorter schedule could stop its clock.

    Other runs also evaluate after their last step.
    """
    last = benchmark.last_step
    steps = set(takewhile(lambda step: step <= last, benchmark.evaluation_steps()))
    return sorted(steps if on_cadence_only else steps | {last})
