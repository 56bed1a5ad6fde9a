"""Format result sets for programs and CI systems. Text from users' logs is escaped in every format."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mlperf_train.rules.findings import FILED_FACTOR, UNCHANGED, Finding
from mlperf_train.score import text
from mlperf_train.score.inputs.skipped import Skipped
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.runs import Run
from mlperf_train.score.text import described, one_line, title

_SET_FIELDS = (
    *("path", "benchmark", "tier", "usage", "ruleset", "ruleset_reason", "division", "required_runs"),
    *("valid", "passed"),
    *("minutes", "minutes_unscaled", "scaling_factor", "scaling_source", "estimate_minutes", "energy_joules"),
)
_FIGURES = ("samples_per_second", "samples_per_second_per_device", "quality")
_TIMES = ("init_minutes", "training_minutes", "evaluation_minutes", "samples_to_converge")
# Programs read CSV columns by position, so add new ones at the end.
_LAST_FIELDS = (
    *("device_energy_joules", "mlperf_benchmark", *_FIGURES, "metric"),
    *("accelerator", "accelerators", "global_batch_size", "precision", *_TIMES),
)
_LOST = ("lost_minutes", "lost_share")
_NEWEST_FIELDS = ("interrupted_runs", *_LOST, "other_target")
_RUN_FIELDS = (
    *("file", "minutes", "status", "converged", "compliant", "counted", "standing", "to_converge"),
    *("energy_joules", "device_energy_joules", *_FIGURES, *_TIMES, *_LOST, "unknown"),
)


def as_json(sets: Sequence[ResultSet], checking: bool = False, skipped: Sequence[Skipped] = ()) -> str:
    content = {"sets": [_fields(result) for result in sets], "skipped": [each.fields() for each in skipped]}
    return json.dumps(content, indent=2, default=str)


def _fields(result: ResultSet) -> dict[str, Any]:
    convergence = result.convergence
    names = (*_SET_FIELDS, *_LAST_FIELDS, *_NEWEST_FIELDS, "rehearsal", "unknown")
    return {name: getattr(result, name) for name in names} | {
        "caveat": text.caveat(result) or None,
        "goals": [vars(goal) for goal in result.goals],
        "convergence": convergence and asdict(convergence) | {"factor": convergence.factor},
        "weak_scaling": result.weak_scaling and asdict(result.weak_scaling),
        "selection": text.selection(result) or None,
        "windows": [vars(window) for window in result.windows],
        "runs": list(map(_run_fields, result.runs)),
        "findings": [vars(finding) for finding in result.findings],
    }


def _run_fields(run: Run) -> dict[str, Any]:
    return {name: getattr(run, name) for name in _RUN_FIELDS} | {"interruptions": list(map(vars, run.interruptions))}


def as_csv(sets: Sequence[ResultSet], checking: bool, skipped: Sequence[Skipped] = ()) -> str:
    rows: list[list[object]] = [[*_SET_FIELDS, "runs", "findings", "run_figures", *_LAST_FIELDS, "selection"]]
    rows[0] += [*_NEWEST_FIELDS, "goals", "caveat"]
    for result in sets:
        first, last = ([getattr(result, name) for name in names] for names in (_SET_FIELDS, _LAST_FIELDS))
        findings = " | ".join(described(finding, result) for finding in result.findings)
        run_figures = " | ".join(_run_figures(result))
        rows.append([*first, len(result.runs), findings, run_figures, *last, text.selection(result)])
        rows[-1] += [getattr(result, name) for name in _NEWEST_FIELDS]
        rows[-1] += [" and ".join(map(str, result.goals)), text.caveat(result)]
    return csv_text(rows)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return table.getvalue().removesuffix("\n")


def _run_figures(result: ResultSet) -> list[str]:
    return [f"{run.file.name}: {words}" for run in result.runs if (words := _remarks(run, result))]


def _remarks(run: Run, result: ResultSet) -> str:
    return ", ".join(filter(None, (text.figures(run, result.metric), text.interrupted(run))))


def _csv_cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return str(value).lower() if isinstance(value, bool) else value
    # A spreadsheet evaluates a cell that looks like a formula, and in many locales a semicolon starts a cell.
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", one_line(str(value)))


def as_markdown(sets: Sequence[ResultSet], checking: bool, skipped: Sequence[Skipped] = ()) -> str:
    lines = ["| Set | Ruleset | Runs | Raw score, min | Factor | Score, min | Energy, kJ | Verdict |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|---|")
    for result in sets:
        minutes = [""] * 3
        if result.valid and not result.metric:
            minutes = [f"{result.minutes_unscaled:.3f}", f"{result.scaling_factor:.4f}", f"{result.minutes:.3f}"]
        energies = (result.energy_joules, ""), (result.device_energy_joules, " (devices only)")
        energy = "; ".join(f"{joules / 1000:.1f}{scope}" for joules, scope in energies if joules is not None)
        cells = [_escaped(title(result)), result.ruleset or "", str(len(result.runs)), *minutes, energy]
        lines.append(f"| {' | '.join(cells)} | {_verdict(result, checking)} |")
    for result in sets:
        findings = [described(finding, result) for finding in result.findings]
        if remarks := list(filter(None, [*_run_figures(result), text.selection(result), *findings])):
            lines += ["", f"### {_escaped(title(result))}", ""]
            lines += [f"- {_escaped(remark)}" for remark in remarks]
    if skipped:
        lines += ["", "### Skipped", "", *(f"- {_escaped(f'{each.file}: {each.reason}')}" for each in skipped)]
    return "\n".join([*lines, "", text.summary(sets, checking)])


def _verdict(result: ResultSet, checking: bool) -> str:
    words = "valid" if result.valid else text.outcome(result)
    if result.valid and checking:
        words = "passed" if result.passed else "**failed**"
    score = text.outcome(result) if result.valid and result.metric else ""  # The columns are for minutes.
    return "; ".join(filter(None, (words, score, _escaped(text.goal(result)), text.caveat(result).replace(":", ","))))


def _escaped(words: str) -> str:
    """Escape Markdown. An underscore inside a word is not markup, so it is left alone."""
    words = re.sub(r"[\\`*\[\]|~#$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", r"\\\g<0>", one_line(words))
    return words.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def as_junit(sets: Sequence[ResultSet], checking: bool, skipped: Sequence[Skipped] = ()) -> str:
    from xml.etree import ElementTree  # It is imported late so that plain scoring starts sooner.

    root = ElementTree.Element("testsuites", name="mlperf-score")
    for result in sets:
        suite = ElementTree.SubElement(root, "testsuite", name=one_line(title(result)))
        for name, findings, remark in _cases(result):
            case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=one_line(name))
            if failures := [one_line(described(each, result)) for each in findings if _fails(each, result, checking)]:
                ElementTree.SubElement(case, "failure", message=failures[0]).text = "\n".join(failures)
            notes = [described(each, result) for each in findings if not _fails(each, result, checking)]
            if notes := notes + [remark] * bool(remark):
                ElementTree.SubElement(case, "system-out").text = "\n".join(map(one_line, notes))
    if skipped:
        suite = ElementTree.SubElement(root, "testsuite", name="skipped files")
        for each in skipped:
            case = ElementTree.SubElement(suite, "testcase", classname="skipped files", name=one_line(str(each.file)))
            ElementTree.SubElement(case, "skipped", message=one_line(each.reason))
    return junit_text(root)


def junit_text(root: Any) -> str:
    """Add the counts of cases to a `testsuites` element, and serialise it."""
    from xml.etree import ElementTree

    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        element.set("failures", str(len(element.findall(".//failure"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode()


def _cases(result: ResultSet) -> Iterator[tuple[str, list[Finding], str]]:
    run_findings = {finding for run in result.runs for finding in run.findings}
    for run in result.runs:
        remarks = _remarks(run, result), text.shown_standing(run, result)
        yield run.file.name, run.findings, ", ".join(filter(None, remarks))
    yield "score", [finding for finding in result.findings if finding not in run_findings], _score_summary(result)


def as_github(sets: Sequence[ResultSet], checking: bool, skipped: Sequence[Skipped] = ()) -> str:
    lines = []
    for result in sets:
        for finding in result.findings:
            level = "error" if _fails(finding, result, checking) else "warning"
            words = text.sentence(finding) if finding.file else f"{title(result)}: {text.sentence(finding)}"
            lines.append(_annotation(level, words, file=finding.file, line=finding.line, title=finding.rule))
        for remark in (*_run_figures(result), _score_summary(result)):
            lines.append(_annotation("notice", f"{title(result)}: {remark}", title="mlperf-score"))
    lines += [_annotation("warning", str(each), file=each.file, title="skipped-file") for each in skipped]
    return "\n".join([*lines, text.summary(sets, checking)])


def _annotation(level: str, message: str, **properties: object) -> str:
    def escaped(value: object, special: str) -> str:
        return re.sub(special, lambda match: f"%{ord(match[0]):02X}", one_line(str(value)))

    fields = ",".join(f"{name}={escaped(value, '[%:,]')}" for name, value in properties.items() if value)
    return f"::{level} {fields}::{escaped(message, '%')}"


def _fails(finding: Finding, result: ResultSet, checking: bool) -> bool:
    """Return whether this finding causes exit status 1."""
    costs_the_score = not result.valid and finding.effect not in (UNCHANGED, FILED_FACTOR)
    return finding.severity == "error" and (checking or costs_the_score)


def _score_summary(result: ResultSet) -> str:
    words = [text.outcome(result)]
    if result.valid and result.scaling_factor != 1:
        words.append(f"raw score {result.minutes_unscaled:.3f} min, scaling factor {result.scaling_factor:.4f}")
    if result.ruleset_reason:
        words.append(f"ruleset {result.ruleset} ({result.ruleset_reason})")
    return "; ".join(filter(None, (*words, text.goal(result), text.caveat(result), text.selection(result))))


FORMATS: dict[str, Callable[..., str]] = {
    "text": lambda sets, checking, skipped=(): text.as_text(sets, checking),
    "json": as_json,
    "csv": as_csv,
    "markdown": as_markdown,
    "junit": as_junit,
    "github": as_github,
}
