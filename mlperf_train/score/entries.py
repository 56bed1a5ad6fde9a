"""A result as a few figures: the form in which scored sets and published ones are held against each other."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from mlperf_train.rules.facts import Tier, tier_of
from mlperf_train.rules.findings import listed
from mlperf_train.rules.samples import present_name, same_benchmark
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.summary import sound_runs, typical_runs
from mlperf_train.score.scoring.traits import Traits, unlike


@dataclass(frozen=True)
class Entry:
    name: str  # A folder, or round/submitter/system/benchmark.
    round: str | None  # Such as v5.0. For a folder, that of its ruleset.
    benchmark: str
    division: str | None
    accelerator: str | None
    accelerators: int | None
    global_batch_size: float | None
    precision: str | None
    minutes: float | None  # The score, or without one an estimate.
    scaling_factor: float
    runs: int  # The sound ones.
    deviation: float | None  # Of the logarithm of a run's time: 0.1 is about 10%.
    samples_to_converge: float | None
    samples_per_second: float | None
    evaluation_share: float | None  # Of the time. Where it is unknown, the rate includes evaluation.
    valid: bool = True
    traits: Traits = field(default_factory=dict, compare=False, repr=False)  # Of logs; no table or JSON has them.

    @property
    def tier(self) -> Tier:
        return tier_of(self.benchmark)

    @property
    def present_name(self) -> str:
        return present_name(self.benchmark, self.round and self.round.removeprefix("v"))

    @property
    def rate_on_the_clock(self) -> float | None:
        return self.samples_per_second and self.samples_per_second * (1 - (self.evaluation_share or 0))

    @property
    def hardware(self) -> str:
        return hardware_name(self.accelerator, self.accelerators)

    def is_like(self, other: "Entry") -> bool:
        return same_benchmark(self.present_name, other.present_name)


def entry_of(result: ResultSet) -> Entry:
    typical, sound = typical_runs(result), sound_runs(result)
    minutes = fmean(run.minutes or 0 for run in typical) if typical else None
    spread = [math.log((run.samples_per_second if result.metric else run.minutes) or 1) for run in sound]
    paused = 0 if result.metric else result.evaluation_minutes  # A score by throughput leaves evaluation out.
    return Entry(
        name=str(result.path),
        round=result.ruleset and f"v{result.ruleset.rpartition('.')[0]}",
        benchmark=result.benchmark,
        division=result.division,
        accelerator=result.accelerator,
        accelerators=result.accelerators,
        global_batch_size=result.global_batch_size,
        precision=result.precision,
        minutes=result.minutes or minutes,
        scaling_factor=result.scaling_factor if result.valid else 1.0,
        runs=len(sound),
        deviation=stdev(spread) if len(spread) > 1 else None,
        samples_to_converge=result.samples_to_converge,
        samples_per_second=result.samples_per_second,
        evaluation_share=paused / minutes if minutes and paused is not None else None,
        valid=result.valid,
        traits=result.traits,
    )


def without_traits(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `asdict`."""
    return {name: value for name, value in fields if name != "traits"}


def hardware_name(model: str | None, number: int | None) -> str:
    return f"{number or '?'} x {model or 'unknown accelerator'}"


def round_number(name: str | None) -> tuple[int, ...]:
    return tuple(map(int, name.removeprefix("v").split("."))) if name else ()


def _states_its_model(entry: Entry) -> bool:
    return any(name.startswith("model.") for name in entry.traits)


def differences(first: Entry, second: Entry) -> list[str]:
    """What, beside the systems, may explain a gap between two results."""
    found = []
    names = {"precision": "precision", "global_batch_size": "global batch", "round": "ruleset"}
    for figure, words in (names | {"division": "division", "tier": "tier"}).items():
        values = getattr(first, figure), getattr(second, figure)
        if values[0] != values[1] and (None not in values or figure == "precision"):
            spelt = ("not logged" if v is None else v if isinstance(v, str) else f"{v:,.10g}" for v in values)
            found.append("the {} differs: {} and {}".format(words, *spelt))
    said = ("global_batch_size", "lowest_numerical_precision_in_linear", "submission_platform", "devices", "host")
    if further := [name for name in unlike(first.traits, second.traits) if not name.startswith(said)]:
        found.append(f"the runs differ in {listed(further)}")
    elif first.tier == second.tier == "custom" and not all(map(_states_its_model, (first, second))):
        found.append("both are of the custom tier, and may have trained different things")
    return found
