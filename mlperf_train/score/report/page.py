"""Gather what the page shows of each set, and fill the template."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from mlperf_train import __version__
from mlperf_train.mllog.records import Log
from mlperf_train.rules.convergence import reference_points
from mlperf_train.rules.samples import positions_of
from mlperf_train.score import text
from mlperf_train.score.accept import Criteria, Verdict, accept
from mlperf_train.score.entries import Entry, entry_of
from mlperf_train.score.published.table import peers
from mlperf_train.score.report import charts
from mlperf_train.score.report.curves import Standing, metrics_of, standings
from mlperf_train.score.results import ResultSet
from mlperf_train.score.sets import groups_under, result_set

SIGNATURE = '<meta name="generator" content="mlperf-score'
_MOST_PEERS = 8


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: str | None
    has_target: bool = False


@dataclass(frozen=True)
class Place:
    faster: int
    count: int
    same_size: bool
    shown: list[Entry]  # With the set's own.


@dataclass(frozen=True)
class Section:
    result: ResultSet
    entry: Entry
    standings: list[Standing]
    curves: list[Chart]
    convergence: Chart | None
    place: Place | None
    verdict: Verdict


def read_sections(paths: Sequence[Path], ruleset: str | None, table: Sequence[Entry]) -> list[Section]:
    sections = []
    for group in groups_under(paths):
        result = result_set(group, ruleset, strict=False)
        entry, verdict = entry_of(result), accept(result, Criteria(table))
        curves, convergence = _curves(result, group.logs), _convergence(result, group.logs[0])
        place = None if result.weak_scaling else _place(entry, table)
        sections.append(Section(result, entry, standings(result), curves, convergence, place, verdict))
    return sections


def render(sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.one_line(value) if type(value) is str else value,
    )
    page = environment.get_template("page.html")
    return page.render(sections=sections, text=text, figure=text.figure, styles=charts.STYLES, version=__version__)


def _curves(result: ResultSet, logs: list[Log]) -> list[Chart]:
    found = []
    for metric in metrics_of(result, logs):
        target = "" if metric.target is None else f", target {metric.target:g}"
        for against, words in (("samples", "samples"), ("minutes", "time")):
            svg = charts.quality_chart(metric, against)
            found.append(Chart(f"{metric.name} against {words}{target}", svg, bool(svg and target)))
    return found


def _convergence(result: ResultSet, log: Log) -> Chart | None:
    if not (result.convergence and result.rules and result.convergence.global_batch_size >= 1):
        return None
    positions = positions_of(log, result.benchmark, result.rules)
    unit = None if positions.origin else positions.samples_each
    runs = [run.to_converge for run in result.runs if run.to_converge is not None]
    svg = charts.convergence_chart(
        reference_points(result.rules, result.benchmark), result.convergence, runs, unit or 1
    )
    return Chart(f"{'samples' if unit else 'epochs'} to converge, against the reference's", svg)


def _place(own: Entry, table: Sequence[Entry]) -> Place | None:
    """Among results with as many accelerators, or else among all. Each kind of system shows its best."""
    if not (own.minutes and (others := peers(table, own.present_name))):
        return None
    same_size = [entry for entry in others if own.accelerators and entry.accelerators == own.accelerators]
    others = sorted(same_size or others, key=lambda entry: entry.minutes or 0)
    minutes = own.minutes
    best = {(entry.hardware, entry.round): entry for entry in reversed(others)}.values()
    nearest = sorted(best, key=lambda entry: max((entry.minutes or 1) / minutes, minutes / (entry.minutes or 1)))
    shown = sorted([own, *nearest[:_MOST_PEERS]], key=lambda entry: entry.minutes or 0)
    faster = sum((entry.minutes or 0) < minutes * (1 - 1e-6) for entry in others)
    return Place(faster, len(others), bool(same_size), shown)
