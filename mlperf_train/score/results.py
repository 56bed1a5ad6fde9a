"""A scored and checked set."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from mlperf_train.rules.convergence import Convergence
from mlperf_train.rules.facts import Tier, facts_of
from mlperf_train.rules.findings import Finding
from mlperf_train.rules.goals import Goal, tier_of_runs
from mlperf_train.rules.rulesets import Ruleset, rulesets_of
from mlperf_train.score.scoring.breakdown import Breakdown
from mlperf_train.score.scoring.runs import Run
from mlperf_train.score.scoring.selection import Window
from mlperf_train.score.scoring.traits import Traits


@dataclass(frozen=True)
class WeakScaling:
    models: int
    accelerators_per_model: float | None


@dataclass(frozen=True)
class ResultSet(Breakdown):
    path: Path
    benchmark: str
    runs: list[Run]
    findings: list[Finding]  # The runs' findings come first, then the set's own.
    usage: str | None = None
    ruleset: str | None = None
    ruleset_reason: str | None = None
    division: str | None = None
    required_runs: int | None = None
    minutes_unscaled: float | None = None
    scaling_factor: float = 1.0
    scaling_source: str | None = None
    estimate_minutes: float | None = None
    energy_joules: float | None = None
    device_energy_joules: float | None = None
    convergence: Convergence | None = None
    weak_scaling: WeakScaling | None = None
    accelerator: str | None = None
    accelerators: int | None = None
    global_batch_size: float | None = None
    precision: str | None = None
    # For a benchmark without a target: the mean quality of the counted runs, and the metric's name.
    quality: float | None = None
    metric: str | None = None
    windows: list[Window] = field(default_factory=list)  # Filled if an official set has more runs than needed.
    rehearsal: bool = False  # Whether the set lies in a tree that `pack --rehearsal` wrote.
    goals: list[Goal] = field(default_factory=list)  # What a user's benchmark aims at, or what `--target` asks for.
    other_target: bool = False  # Whether the runs are timed to `--target`, and not to their own.
    traits: Traits = field(default_factory=dict, repr=False)

    @property
    def tier(self) -> Tier:
        return "custom" if self.other_target else tier_of_runs(self.benchmark)

    @property
    def interrupted_runs(self) -> int:
        return sum(bool(run.interruptions) for run in self.runs)

    @property
    def lost_minutes(self) -> float | None:
        """Return how much of the raw score was lost to interruptions."""
        counted = [run.lost_minutes for run in self.runs if run.counted]
        return fmean(counted) if counted else None

    @property
    def lost_share(self) -> float | None:
        return (self.lost_minutes or 0) / self.minutes_unscaled if self.minutes_unscaled else None

    @property
    def rules(self) -> Ruleset | None:
        """Return the MLCommons ruleset that the set was checked against."""
        return Ruleset(self.usage, self.ruleset) if self.usage and self.ruleset else None

    @property
    def mlperf_benchmark(self) -> bool:
        """Return whether the benchmark is one of MLPerf's, whatever the tier of these runs."""
        facts = facts_of(self.benchmark)
        return facts.ruleset is not None if facts else bool(rulesets_of(self.benchmark))

    @property
    def minutes(self) -> float | None:
        return None if self.minutes_unscaled is None else self.minutes_unscaled * self.scaling_factor

    @property
    def valid(self) -> bool:
        return self.minutes is not None

    @property
    def passed(self) -> bool:
        """Return the verdict of `check`."""
        return self.valid and not any(finding.severity == "error" for finding in self.findings)
