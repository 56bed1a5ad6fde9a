"""One row of facts for each benchmark that we train."""

from dataclasses import dataclass
from typing import Literal

Tier = Literal["official", "mini", "custom"]

UNCOUNTED_STEPS = 3  # The throughput of a benchmark without a target leaves out the first steps of a run.


@dataclass(frozen=True)
class Facts:
    family: str
    official_name: str
    ruleset: str | None  # The last ruleset with the benchmark, and a run's default. None if it is not MLPerf's.
    metric: str
    higher_is_better: bool
    official_target: float | None = None
    mini_target: float | None = None
    counts_epochs: bool = False  # Whether its reference convergence points are in epochs, and not in samples.
    model_size: str = ""  # The MODEL_SIZE that chooses this row, in a family with several.

    @property
    def has_target(self) -> bool:
        """A benchmark without one trains to its last step, and is scored by its throughput."""
        return self.official_target is not None

    def log_name(self, tier: Tier) -> str:
        return self.official_name if tier == "official" else f"{self.family}_{tier}"

    def reached(self, quality: float, target: float) -> bool:
        return quality >= target if self.higher_is_better else 0 < quality <= target


_ROWS = (
    Facts("resnet", "resnet", "4.0.0", "top-1", True, official_target=0.759, mini_target=0.97, counts_epochs=True),
    Facts("bert", "bert", "5.0.0", "MLM accuracy", True, official_target=0.720, mini_target=0.38),
    Facts("llama_lora", "llama2_70b_lora", "6.1.0", "loss", False, official_target=0.925, mini_target=3.15),
    Facts("llama31", "llama31_8b", "6.1.0", "loss", False, official_target=3.3, mini_target=2.35, model_size="8b"),
    Facts("llama31", "llama31_405b", "6.0.0", "loss", False, official_target=5.6, mini_target=2.35, model_size="405b"),
    Facts("bridgetower", "bridgetower", None, "retrieval accuracy", True),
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
    if log_name.endswith("_mini"):
        return "mini"
    return "custom" if log_name.endswith("_custom") else "official"
