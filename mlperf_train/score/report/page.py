"""Gather what the page shows of each set, and fill the template."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from mlperf_train import __version__
from mlperf_train.mllog.records import Log, Record
from mlperf_train.rules.convergence import reference_points
from mlperf_train.rules.findings import listed
from mlperf_train.rules.samples import positions_of
from mlperf_train.score import text
from mlperf_train.score.accept.verdict import Criteria, Verdict, accept
from mlperf_train.score.entries import Entry, entry_of
from mlperf_train.score.inputs.bench import BenchResult
from mlperf_train.score.inputs.discovery import Group, submission_root
from mlperf_train.score.inputs.files import absolute
from mlperf_train.score.inputs.skipped import Skipped
from mlperf_train.score.published.table import peers
from mlperf_train.score.qualification import text as wording
from mlperf_train.score.qualification.matrix import SHADES
from mlperf_train.score.qualification.page import started, view_of
from mlperf_train.score.qualification.spread import OUTLIER_GAP
from mlperf_train.score.qualification.trend import Named
from mlperf_train.score.report import charts
from mlperf_train.score.report.charts import Chart
from mlperf_train.score.report.curves import Standing, metrics_of, standings
from mlperf_train.score.results import ResultSet
from mlperf_train.score.sets import result_set
from mlperf_train.score.suite import suites_of

SIGNATURE = '<meta name="generator" content="mlperf-score'
_MAX_PEERS = 8


@dataclass(frozen=True)
class Place:
    faster: int
    count: int
    same_size: bool
    shown: list[Entry]  # Includes the set's own entry.


@dataclass(frozen=True)
class Section:
    result: ResultSet
    entry: Entry
    standings: list[Standing]
    curves: list[Chart]
    convergence: Chart | None
    place: Place | None
    verdict: Verdict


def read_sections(
    groups: Iterable[Group], paths: Sequence[Path], ruleset: str | None, table: Sequence[Entry]
) -> list[Section]:
    sections = []
    for group in groups:
        result = _with_short_paths(result_set(_without_reasons(group), ruleset, strict=False), group, paths)
        entry, verdict = entry_of(result), accept(result, Criteria(table))
        curves, convergence = _curves(result, group.logs), _convergence(result, group.logs[0])
        place = None if result.weak_scaling else _place(entry, table)
        sections.append(Section(result, entry, standings(result), curves, convergence, place, verdict))
    return sections


def _without_reasons(group: Group) -> Group:
    """Drop each record's `reason`. It is an exception's text, which may contain any path or URL."""

    def plain(record: Record) -> Record:
        metadata = {name: part for name, part in record.metadata.items() if name != "reason"}
        return Record(record.line, record.time_ms, record.key, record.value, metadata)

    return replace(group, logs=[replace(log, records=list(map(plain, log.records))) for log in group.logs])


def _with_short_paths(result: ResultSet, group: Group, paths: Sequence[Path]) -> ResultSet:
    """Hide the folders above the given PATH or the submission, since a report is meant to be shared."""
    place = absolute(group.path)
    tops = [place, submission_root(group.files, place) or place, *map(absolute, paths)]
    top = min(filter(place.is_relative_to, tops), key=lambda top: len(top.parts))
    spellings = [top, *(folder for folder in (group.path, *group.path.parents) if absolute(folder) == top)]

    def short(words: str) -> str:
        for folder in spellings:
            words = words.replace(f"{folder}/", f"{top.name}/") if folder.name else words
        return words

    def relative(file: str) -> str:
        return str(absolute(Path(file)).relative_to(top.parent))

    findings = [replace(f, file=f.file and relative(f.file), message=short(f.message)) for f in result.findings]
    return replace(result, path=place.relative_to(top.parent), findings=findings)


def render(
    sections: Sequence[Section] = (),
    skipped: Sequence[Skipped] = (),
    qualifications: Sequence[Named] = (),
    benches: Sequence[BenchResult] = (),
) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.one_line(value) if type(value) is str else value,
    )
    environment.globals |= {"text": text, "figure": text.figure, "styles": charts.STYLES, "version": __version__}
    environment.globals |= {"wording": wording, "listed": listed, "started": started}
    environment.globals |= {"shades": SHADES, "outlier_gap": OUTLIER_GAP}
    view = view_of(qualifications) if qualifications else None
    page = environment.get_template("report/page.html")
    suites = suites_of([section.result for section in sections])
    html = page.render(sections=sections, suites=suites, skipped=skipped, view=view, benches=_by_work(benches))
    return html.encode(errors="backslashreplace")


def _by_work(benches: Sequence[BenchResult]) -> list[list[BenchResult]]:
    """Group the results whose rates can be compared."""
    groups: list[list[BenchResult]] = []
    for bench in benches:
        if group := next((group for group in groups if group[0].same_work(bench)), None):
            group.append(bench)
        else:
            groups.append([bench])
    return groups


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
    points = reference_points(result.rules, result.benchmark)
    svg = charts.convergence_chart(points, result.convergence, runs, unit or 1)
    return Chart(f"{'samples' if unit else 'epochs'} to converge, against the reference's", svg)


def _place(own: Entry, table: Sequence[Entry]) -> Place | None:
    """Rank the set among results with as many accelerators, or else all. Show the best for each hardware and round."""
    if not (own.minutes and (others := peers(table, own.current_name))):
        return None
    same_size = [entry for entry in others if own.accelerators and entry.accelerators == own.accelerators]
    others = sorted(same_size or others, key=lambda entry: entry.minutes or 0)
    minutes = own.minutes
    best = {(entry.hardware, entry.round): entry for entry in reversed(others)}.values()
    nearest = sorted(best, key=lambda entry: max((entry.minutes or 1) / minutes, minutes / (entry.minutes or 1)))
    shown = sorted([own, *nearest[:_MAX_PEERS]], key=lambda entry: entry.minutes or 0)
    faster = sum((entry.minutes or 0) < minutes * (1 - 1e-6) for entry in others)
    return Place(faster, len(others), bool(same_size), shown)
