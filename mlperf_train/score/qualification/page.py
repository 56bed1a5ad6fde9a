"""Gather what the page shows of qualifications."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mlperf_train.score.qualification.inventory import Item, inventory_of
from mlperf_train.score.qualification.matrix import Matrix, matrix_of
from mlperf_train.score.qualification.result import Qualification, Scaling
from mlperf_train.score.qualification.spread import Spread, spreads
from mlperf_train.score.qualification.trend import Named, Series, Trend, in_order, start_of, trend_of
from mlperf_train.score.report import charts
from mlperf_train.score.report.charts import Chart

_MAX_TREND_CHARTS = 6


@dataclass(frozen=True)
class View:
    """The latest run in full, and the trend that leads to it."""

    name: str
    result: Qualification
    states: dict[str, str]
    matrix: Matrix | None
    curves: list[Chart]
    spreads: list[Spread]
    inventory: list[Item]
    trend: Trend | None
    trend_charts: list[Chart]


def view_of(runs: Sequence[Named]) -> View:
    runs = in_order(runs)
    name, result = runs[-1]
    trend = trend_of(runs) if len(runs) > 1 else None
    changed_most = sorted(trend.series if trend else [], key=lambda series: -series.movement)[:_MAX_TREND_CHARTS]
    trend_charts = [_trend_chart(series, len(runs)) for series in changed_most]
    parts = _states(result), matrix_of(result), _curves(result.scaling), spreads(result), inventory_of(result.nodes)
    return View(name, result, *parts, trend, trend_charts)


def started(result: Qualification) -> str:
    start = start_of(result)
    return f"{start:%Y-%m-%d %H:%M %Z}" if start else result.started


def _states(result: Qualification) -> dict[str, str]:
    warned = {finding.node for finding in result.findings if finding.severity != "note"}
    return {
        node.name: "warned" if node.status == "passed" and node.name in warned else node.status for node in result.nodes
    }


def _curves(scaling: list[Scaling]) -> list[Chart]:
    """Plot the rate of a device, on which a loss of a few percent shows. One size alone gives no curve."""
    by_config = defaultdict(list)
    for each in sorted(scaling, key=lambda each: each.devices):
        if each.devices > 0:
            by_config[each.config].append(each)
    found = []
    for config, sizes in by_config.items():
        measured = [(each.devices, each.samples_per_second / each.devices) for each in sizes]
        published = [
            (size.devices, rate / size.devices) for size in sizes if (rate := size.published_samples_per_second)
        ]
        if sizes[0].devices < sizes[-1].devices:
            found.append(Chart(f"{config}: samples/s per device", charts.scaling_chart(measured, published)))
    return found


def _trend_chart(series: Series, runs: int) -> Chart:
    figure = series.last.worst
    points = {number: (spread.median, spread.worst.value) for number, spread in series.spreads.items()}
    caption = f"{figure.stage}: {figure.name}" + (figure.unit and f", {figure.unit}")
    return Chart(caption, charts.trend_chart(points, runs))
