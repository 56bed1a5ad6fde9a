"""Draw SVG charts. They contain only numbers and fixed labels; text from logs stays in the escaped HTML."""

import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from mlperf_train.rules.convergence import Convergence, Point
from mlperf_train.score.report.curves import Metric, Standing

# Okabe and Ito's blue and vermilion are colour-blind safe. The dashes distinguish the lines in greyscale.
STYLES: dict[Standing, tuple[str, str]] = {
    "dropped": ("#767676", "--"),
    "failed": ("#d55e00", ":"),
    "counted": ("#0072b2", "-"),
}
_INK = "#1a1a1a"
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9.5, "axes.unicode_minus": False}


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: str | None
    has_target: bool = False


def quality_chart(metric: Metric, against: str) -> str | None:
    """Plot quality against "samples" or "minutes". Return None if the logs lack that axis."""
    lines: dict[Standing, list[tuple[float, float]]] = {standing: [] for standing in STYLES}
    ends: dict[Standing, list[int]] = {standing: [] for standing in STYLES}
    for standing, points in metric.runs:
        if known := [(x, point.quality) for point in points if (x := getattr(point, against)) is not None]:
            lines[standing] += [*known, (math.nan, math.nan)]  # One line with gaps draws faster than many.
            ends[standing].append(len(lines[standing]) - 2)
    if not any(ends.values()):
        return None
    with _axes() as axes:
        for standing, (colour, dashes) in STYLES.items():
            if lines[standing]:
                xs, ys = zip(*lines[standing], strict=True)
                axes.plot(xs, ys, dashes, color=colour, lw=1.2, marker="o", ms=3.5, markevery=ends[standing])
        if metric.target is not None:
            axes.axhline(metric.target, color=_INK, lw=1.6, zorder=1, gid="target")
        return _svg(axes, against)


def convergence_chart(points: Sequence[Point], found: Convergence, runs: Sequence[float], unit: float) -> str:
    """Plot the runs and the reference over a logarithmic batch axis. `unit` converts positions to samples."""
    batch = math.log2(found.global_batch_size)
    above = sum(point.batch <= found.global_batch_size for point in points)
    points = points[max(0, min(above, len(points) - 1) - 1) : above + 1]  # Distant points would flatten the chart.
    with _axes() as axes:
        means = [point.mean * unit for point in points]
        axes.plot([math.log2(point.batch) for point in points], means, "s-", color=_INK, lw=1.2, ms=4)
        blue, each_run = STYLES["counted"][0], [each * unit for each in runs]
        axes.plot([batch] * len(runs), each_run, "o", color=blue, mfc="none", ms=5)
        axes.plot(batch, found.mean * unit, "D", color=blue, ms=7)
        if found.lowest_mean is not None:
            axes.plot(batch, found.lowest_mean * unit, "_", color=STYLES["failed"][0], ms=26, mew=2.5)
        axes.set_xlim(min(batch, math.log2(points[0].batch)) - 0.6, max(batch, math.log2(points[-1].batch)) + 0.6)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda power, _: f"{2**power:,.0f}"))
        return _svg(axes, "global batch")


def scaling_chart(measured: Sequence[tuple[int, float]], published: Sequence[tuple[int, float]]) -> str:
    """Plot the rate of a device over a logarithmic axis of devices. Perfect scaling keeps the first rate."""
    perfect = [(devices, measured[0][1]) for devices, _ in measured]
    lines = (perfect, "--", STYLES["dropped"][0]), (measured, "o-", STYLES["counted"][0]), (published, "s", _INK)
    with _axes() as axes:
        for points, style, colour in lines:
            xs, ys = [math.log2(devices) for devices, _ in points], [rate for _, rate in points]
            axes.plot(xs, ys, style, color=colour, lw=1.4, ms=5, mfc="none" if style == "s" else colour)
        axes.xaxis.set_major_locator(FixedLocator([math.log2(devices) for devices, _ in measured], nbins=6))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda power, _: f"{2**power:,.0f}"))
        _start_at_zero(axes)
        return _svg(axes, "devices")


def trend_chart(points: Mapping[int, tuple[float, float]], runs: int) -> str:
    """Plot a figure's median and worst value by run. A run that did not measure it leaves a gap."""
    numbers = range(1, runs + 1)
    medians, worst = zip(*(points.get(number, (math.nan, math.nan)) for number in numbers), strict=True)
    with _axes() as axes:
        for values, (colour, dashes) in ((worst, STYLES["failed"]), (medians, STYLES["counted"])):
            axes.plot(numbers, values, dashes, color=colour, lw=1.4, marker="o", ms=3.5, clip_on=False)
        axes.set_xlim(0.8, runs + 0.2)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _start_at_zero(axes)
        return _svg(axes, "run")


def _start_at_zero(axes: Axes) -> None:
    """Otherwise noise would fill the chart, and look like a fault."""
    axes.set_ylim(min(0, axes.dataLim.y0), 1.1 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)


@contextmanager
def _axes() -> Iterator[Axes]:
    """Yield the shared axes and clear them afterwards. Creating a figure costs more than drawing one."""
    with matplotlib.rc_context(_SETTINGS):  # type: ignore[arg-type]
        axes = _shared_axes()
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(FuncFormatter(_short))
        try:
            yield axes
        finally:
            for line in list(axes.lines):
                line.remove()
            axes.relim()
            axes.autoscale()


@cache
def _shared_axes() -> Axes:
    axes = Figure((3.9, 2.5)).add_axes((0.16, 0.18, 0.78, 0.79))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(color="#e2e2e2", lw=0.6)
    axes.tick_params(length=0)
    axes.xaxis.set_label_coords(0.5, -0.13)  # Automatic placement would measure every tick.
    axes.yaxis.set_label_coords(0, 0)
    axes.set_title("", y=1)
    return axes


def _svg(axes: Axes, label: str) -> str:
    axes.set_xlabel(label)
    file = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = file.getvalue()
    svg = re.sub(r'<svg [^>]*?(viewBox="[^"]*")[^>]*>', r"<svg \1>", svg[svg.index("<svg") :], count=1)
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="(?!target)[^"]*"|font-family:[^;"]*;?', "", svg, flags=re.DOTALL)
    return re.sub(r"(?<=\.\d\d)\d{3,}", "", " ".join(svg.replace('id="target"', 'class="target"').split()))


def _short(number: float, _: object = None) -> str:
    for least, size, letter in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(number) >= least:
            return f"{number / size:.4g}{letter}"
    return f"{number:,.4g}"
