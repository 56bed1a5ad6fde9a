"""Summarise each figure over the devices or nodes that measured it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median, median_high, median_low

from mlperf_train.score.qualification.result import Figure, Qualification

OUTLIER_GAP = 0.1
_DEVIATIONS = 3 * 1.4826  # Three standard deviations, in units of the median absolute deviation.
_WIDEST_GAP = 0.5


@dataclass(frozen=True)
class Spread:
    median: float
    figures: list[Figure]  # The worst comes first.
    outliers: list[Figure]

    @property
    def worst(self) -> Figure:
        return self.figures[0]

    def marks(self, figures: list[Figure]) -> list[int]:
        """Return the distinct positions on a scale from 0, half worse than the median, to 200, half better."""
        gaps = (max(-1, min(1, gap(each, self.median) / _WIDEST_GAP)) for each in figures)
        return sorted({round(100 * (1 - each)) for each in gaps})


def gap(figure: Figure, reference: float) -> float:
    """Return how much worse the figure is, as a fraction of the reference. NaN is worse than any number."""
    if not (math.isfinite(figure.value) and math.isfinite(reference)):
        return math.inf
    worse = reference - figure.value if figure.higher_is_better else figure.value - reference
    return worse / abs(reference) if reference else worse and math.copysign(math.inf, worse)


def spreads(result: Qualification) -> list[Spread]:
    groups = defaultdict(list)
    for figure in result.figures:
        groups[identity(figure)].append(figure)
    blamed = {(each.stage, each.node) for each in result.findings if each.severity != "note"}
    return [_spread(figures, blamed) for figures in groups.values()]


def identity(figure: Figure) -> tuple[str, str, str, bool, bool]:
    """A total for the cluster may have the name of its parts, and must not join their spread."""
    return figure.stage, figure.name, figure.unit, figure.node is None, figure.rank is None


def _spread(figures: list[Figure], blamed: set[tuple[str, str | None]]) -> Spread:
    values = [figure.value for figure in figures if math.isfinite(figure.value)] or [math.nan]
    middle = (median_high if figures[0].higher_is_better else median_low)(values)  # Of two, the healthy one.
    noise = _DEVIATIONS * median(abs(value - middle) for value in values)
    figures = sorted(figures, key=lambda each: (gap(each, middle), abs(each.value - middle)), reverse=True)
    behind = (each for each in figures if gap(each, middle) > OUTLIER_GAP)
    outliers = [each for each in behind if (each.stage, each.node) in blamed or not abs(each.value - middle) <= noise]
    return Spread(middle, figures, outliers)
