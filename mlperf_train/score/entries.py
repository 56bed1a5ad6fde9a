"""Summarise a result in a few figures, so that scored sets and published ones can be compared."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from mlperf_train.errors import NoAnswer
from mlperf_train.rules.facts import Tier
from mlperf_train.rules.findings import listed
from mlperf_train.rules.goals import is_users, tier_of_runs
from mlperf_train.rules.samples import current_name
from mlperf_train.score.inputs.bench import BenchResult
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.summary import typical_runs, usable_runs
from mlperf_train.score.scoring.traits import Traits, differing_traits

OF_SCORED_SETS = ("valid", "interrupted_runs", "lost_share", "traits")  # A published entry has no such fields.


@dataclass(frozen=True)
class Entry:
    name: str  # A folder, or round/submitter/system/benchmark.
    round: str | None  # Such as v5.0. A folder has the round of its ruleset.
    benchmark: str
    division: str | None
    accelerator: str | None
    accelerators: int | None
    global_batch_size: float | None
    precision: str | None
    minutes: float | None  # The score, or an estimate if there is no score.
    scaling_factor: float
    runs: int  # The number of usable runs.
    deviation: float | None  # The standard deviation of log(run time): 0.1 is about 10%.
    samples_to_converge: float | None
    samples_per_second: float | None
    evaluation_share: float | None  # The fraction of time in evaluation. If None, the rate includes evaluation.
    valid: bool = True
    interrupted_runs: int = 0
    lost_share: float = 0.0  # The fraction of `minutes` that was lost to interruptions.
    traits: Traits = field(default_factory=dict, compare=False, repr=False)  # Never written to a table or JSON.

    @property
    def tier(self) -> Tier:
        return tier_of_runs(self.benchmark)

    @property
    def current_name(self) -> str:
        return current_name(self.benchmark, self.round and self.round.removeprefix("v"))

    @property
    def rate_with_evaluation(self) -> float | None:
        return self.samples_per_second and self.samples_per_second * (1 - (self.evaluation_share or 0))

    @property
    def hardware(self) -> str:
        return hardware_name(self.accelerator, self.accelerators)


@dataclass(frozen=True, kw_only=True)
class BenchEntry(Entry):
    """A result of `bench`. It has a rate, but no time to train."""

    bench: BenchResult
    measured: str  # What the rate is.


def entry_of_bench(bench: BenchResult) -> BenchEntry:
    return BenchEntry(
        name=bench.path,
        round=None,
        benchmark=bench.benchmark,
        division=None,
        accelerator=bench.accelerator,
        accelerators=bench.accelerators,
        global_batch_size=bench.global_batch_size,
        precision=bench.precision,
        minutes=None,
        scaling_factor=1.0,
        runs=0,
        deviation=None,
        samples_to_converge=None,
        samples_per_second=bench.samples_per_second,
        evaluation_share=0.0,
        valid=False,
        bench=bench,
        measured=bench.label,
    )


def whole_model(entry: BenchEntry) -> BenchEntry:
    """Return the entry to hold against runs, which for a slice is its projection. Raise NoAnswer if there is none."""
    bench, projection = entry.bench, entry.bench.projection
    if entry.tier == "custom" or (bench.is_slice and not projection):
        what = "a slice without a projection" if entry.tier != "custom" else "a custom or unnamed model"
        raise NoAnswer(f"{entry.name} times {what}, so only another result of `bench` on that model compares with it")
    if not projection:
        return entry
    return replace(
        entry,
        accelerators=projection.devices,
        global_batch_size=projection.global_batch_size,
        samples_per_second=projection.samples_per_second,
        measured=f"not measured but projected, without communication, from {bench.label}",
    )


def entry_of(result: ResultSet) -> Entry:
    typical, usable = typical_runs(result), usable_runs(result)
    minutes = fmean(run.minutes or 0 for run in typical) if typical else None
    lost = fmean(run.lost_minutes for run in typical) if typical else 0
    spread = [math.log((run.samples_per_second if result.metric else run.minutes) or 1) for run in usable]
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
        runs=len(usable),
        deviation=stdev(spread) if len(spread) > 1 else None,
        samples_to_converge=result.samples_to_converge,
        samples_per_second=result.samples_per_second,
        evaluation_share=paused / (minutes - lost) if minutes and minutes > lost and paused is not None else None,
        valid=result.valid,
        interrupted_runs=result.interrupted_runs,
        lost_share=lost / minutes if minutes else 0.0,
        traits=result.traits,
    )


def hardware_name(model: str | None, number: int | None) -> str:
    return f"{number or '?'} x {model or 'unknown accelerator'}"


def round_number(name: str | None) -> tuple[int, ...]:
    return tuple(map(int, name.removeprefix("v").split("."))) if name else ()


def _states_its_model(entry: Entry) -> bool:
    return is_users(entry.benchmark) or any(name.startswith("model.") for name in entry.traits)


def caveats(entry: Entry, subject: str) -> Iterator[str]:
    """Say what keeps a result from being taken for an official one."""
    if is_users(entry.benchmark):
        yield f"{subject} is not an MLPerf result"
    if entry.interrupted_runs:
        effect = f"its time is wall time, of which {entry.lost_share:.1%} was lost"
        effect = "they are left out" if entry.tier == "official" else effect
        yield f"{subject} has {entry.interrupted_runs} interrupted run(s), so it is not an official result; {effect}"


def differences(first: Entry, second: Entry, known: Collection[str] = ()) -> list[str]:
    """List the differences, other than hardware and `known` traits, that may explain a gap between two results."""
    found = []
    names = {"precision": "precision", "global_batch_size": "global batch", "round": "ruleset"}
    for figure, words in (names | {"division": "division", "tier": "tier"}).items():
        values = getattr(first, figure), getattr(second, figure)
        if values[0] != values[1] and (None not in values or figure == "precision"):
            texts = ("not logged" if v is None else v if isinstance(v, str) else f"{v:,.10g}" for v in values)
            found.append("the {} differs: {} and {}".format(words, *texts))
    covered = ("global_batch_size", "lowest_numerical_precision_in_linear", "submission_platform", "devices", "host")
    differing = [name for name in differing_traits(first.traits, second.traits) if name not in known]
    if further := [name for name in differing if not name.startswith(covered)]:
        found.append(f"the runs differ in {listed(further)}")
    elif first.tier == second.tier == "custom" and not all(map(_states_its_model, (first, second))):
        found.append("both are of the custom tier, and may have trained different things")
    return found
