"""One row of facts for each benchmark that we train."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Tier = Literal["official", "mini", "custom"]

UNCOUNTED_STEPS = 3  # The throughput of a benchmark without a target leaves out the first steps of a run.


@dataclass(frozen=True)
class Facts:
    """A user's benchmark sets only the first five fields."""

    family: str
    metric: str
    higher_is_better: bool
    target: float | None = None  # For a benchmark of ours, this is the official target.
    runs: int | None = None  # How many runs make a score. For MLPerf's benchmarks, its rules decide.
    official_name: str = ""
    ruleset: str | None = None  # The last ruleset with the benchmark, and a run's default. None if it is not MLPerf's.
    mini_target: float | None = None
    counts_epochs: bool = False  # Whether its logs and reference convergence points count epochs, and not samples.
    model_size: str = ""  # The MODEL_SIZE that chooses this row, in a family with several.
    other_metrics: tuple["Facts", ...] = ()  # Each must reach its own target, in the same evaluation as `metric`.
    evaluated_offline: bool = False  # Whether checkpoints are saved on the clock, and evaluated after training.

    @property
    def has_target(self) -> bool:
        """A benchmark without one trains to its last step, and is scored by its throughput."""
        return self.target is not None

    @property
    def is_built_in(self) -> bool:
        return bool(self.official_name)

    def log_name(self, tier: Tier) -> str:
        if not self.is_built_in:
            return self.family
        return self.official_name if tier == "official" else f"{self.family}_{tier}"

    def reached(self, quality: float, target: float) -> bool:
        """Our benchmarks' losses are positive, so one that is not shows a fault. A user's metric may have any sign."""
        if self.higher_is_better:
            return quality >= target
        return quality <= target and (quality > 0 or not self.is_built_in)

    @property
    def metrics(self) -> tuple["Facts", ...]:
        return self, *self.other_metrics

    def all_reached(self, qualities: Mapping[str, float], targets: Mapping[str, float]) -> bool:
        """Both map metrics' names to values, and `qualities` are those of one evaluation."""
        return all(
            each.metric in qualities and each.reached(qualities[each.metric], targets[each.metric])
            for each in self.metrics
        )


def _row(family: str, official_name: str, ruleset: str | None, metric: str, higher: bool, **rest: Any) -> Facts:
    return Facts(family, metric, higher, official_name=official_name, ruleset=ruleset, **rest)


_CLIP_SCORE = Facts("stable_diffusion", "CLIP", True, target=0.15, mini_target=0.9)
_DIFFUSION: dict[str, Any] = {"other_metrics": (_CLIP_SCORE,), "evaluated_offline": True}
_ROWS = (
    _row("resnet", "resnet", "4.0.0", "top-1", True, target=0.759, mini_target=0.97, counts_epochs=True),
    _row("bert", "bert", "5.0.0", "MLM accuracy", True, target=0.720, mini_target=0.38),
    _row("llama_lora", "llama2_70b_lora", "6.1.0", "loss", False, target=0.925, mini_target=3.15),
    _row("llama31", "llama31_8b", "6.1.0", "loss", False, target=3.3, mini_target=2.35, model_size="8b"),
    _row("llama31", "llama31_405b", "6.0.0", "loss", False, target=5.6, mini_target=2.35, model_size="405b"),
    _row("retinanet", "retinanet", "5.1.0", "mAP", True, target=0.34, mini_target=0.6, counts_epochs=True),
    _row("dlrm", "dlrm_dcnv2", "6.0.0", "AUC", True, target=0.80275, mini_target=0.77, counts_epochs=True),
    _row("rgat", "rgat", "5.1.0", "accuracy", True, target=0.72, mini_target=0.8, counts_epochs=True),
    _row("stable_diffusion", "stable_diffusion", "5.0.0", "FID", False, target=90.0, mini_target=60.0, **_DIFFUSION),
    _row("bridgetower", "bridgetower", None, "retrieval accuracy", True, counts_epochs=True),
)
# This holds each family's first row. The other rows differ only in what an official run needs.
FACTS = {row.family: next(first for first in _ROWS if first.family == row.family) for row in _ROWS}


def facts_for(family: str, model_size: str = "") -> Facts:
    return next(facts for facts in _ROWS if facts.family == family and model_size in ("", facts.model_size))


def facts_of(log_name: str) -> Facts | None:
    """Return the row for a `submission_benchmark` value, or None if we do not train that benchmark."""
    tier = tier_of(log_name)
    return next((facts for facts in _ROWS if facts.log_name(tier) == log_name), None)


def scored_by_throughput(log_name: str) -> bool:
    return bool((facts := facts_of(log_name)) and not facts.has_target)


def tier_of(log_name: str) -> Tier:
    """Read the suffix alone. `goals.tier_of_runs` also knows that a user's name is never official."""
    if log_name.endswith("_mini"):
        return "mini"
    return "custom" if log_name.endswith("_custom") else "official"
