"""Follow the verdicts, the failed nodes and each figure over several qualifications."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from mlperf_train.score.qualification.matrix import link_kinds
from mlperf_train.score.qualification.result import Figure, Qualification
from mlperf_train.score.qualification.spread import Spread, gap, identity, spreads
from mlperf_train.score.qualification.text import counted

Named = tuple[str, Qualification]


@dataclass(frozen=True)
class Series:
    spreads: dict[int, Spread]  # By the number of each run that measured the figure.

    @property
    def first(self) -> Spread:
        return self.spreads[min(self.spreads)]

    @property
    def last(self) -> Spread:
        return self.spreads[max(self.spreads)]

    @property
    def loss(self) -> float:
        """The fraction by which the last median is worse than the first."""
        return gap(replace(self.last.worst, value=self.last.median), self.first.median)

    @property
    def movement(self) -> float:
        """The largest change since the first run, of the median or of the worst value."""
        first, every = self.first, self.spreads.values()
        medians = (gap(replace(each.worst, value=each.median), first.median) for each in every)
        return max(map(abs, [*medians, *(gap(each.worst, first.worst.value) for each in every)]))

    @property
    def change(self) -> str:
        if not math.isfinite(self.loss):
            return "worse" if self.loss > 0 else "better"
        return "same" if abs(self.loss) < 0.0005 else f"{abs(self.loss):.1%} {'worse' if self.loss > 0 else 'better'}"


@dataclass(frozen=True)
class Trend:
    runs: Sequence[Named]
    stages: list[str]
    alike: bool  # Whether all runs tested the same nodes.
    faults: list[tuple[str, list[int]]]  # Each node that ever failed, with those runs. The most frequent comes first.
    series: list[Series]


def in_order(runs: Sequence[Named]) -> list[Named]:
    """Sort by the start. Runs without a readable date come first, in the order given."""
    return sorted(runs, key=lambda run: start.timestamp() if (start := start_of(run[1])) else -math.inf)


def start_of(result: Qualification) -> datetime | None:
    try:
        start = datetime.fromisoformat(result.started.replace("Z", "+00:00"))
    except ValueError:
        return None
    return start if start.tzinfo else start.replace(tzinfo=timezone.utc)


def trend_of(runs: Sequence[Named]) -> Trend:
    faults = defaultdict(list)
    found: dict[object, dict[int, Spread]] = defaultdict(dict)
    for number, (_, result) in enumerate(runs, 1):
        for node in result.nodes:
            if node.status != "passed":
                faults[node.name].append(number)
        for spread in spreads(replace(result, figures=[*result.figures, *_other_figures(result)])):
            found[identity(spread.worst)][number] = spread
    stages = list(dict.fromkeys(stage.name for _, result in runs for stage in result.stages))
    alike = len({frozenset(node.name for node in result.nodes) for _, result in runs}) == 1
    series = [Series(each) for each in found.values() if len(each) > 1]
    return Trend(runs, stages, alike, sorted(faults.items(), key=lambda pair: -len(pair[1])), series)


def _other_figures(result: Qualification) -> Iterator[Figure]:
    for kind in link_kinds(result):
        for cell in kind.cells:
            yield Figure("network", f"bus bandwidth {kind.name}", "GB/s", cell.link.bus_gb_per_second)
    for each in result.scaling:
        name = f"{each.config} on {counted(each.devices, 'device')}"
        yield Figure("training", name, "samples/s", each.samples_per_second)
