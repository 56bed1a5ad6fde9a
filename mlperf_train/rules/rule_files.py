"""Run MLCommons' YAML rule files on a log, and reach the same verdict as their compliance checker.

The files contain Python, and come only from the installed mlperf-logging. Logged values reach that code only as data.
"""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

import yaml

from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import Finding, error, shown, warning
from mlperf_train.rules.plain_words import explain, explain_target, holds
from mlperf_train.rules.rulesets import INSTALLED, Ruleset

# Rule files that were edited after their round, to ask for a key under a new name.
_RENAMED_KEYS = {"training_2.1.0/closed_bert.yaml": {"opt_epsilon": "opt_lamb_epsilon"}}
_QUALITY = r"v\['value'\](?:\['(\w+)'\])?"  # A rule file's name for an evaluation's result, or for one metric in it.


@dataclass(slots=True)
class _Line:
    """A record as the rule files' code expects it."""

    key: str
    timestamp: float
    value: dict[str, Any]
    lineno: int
    full_string: str = ""


def run_rule_files(log: Log, ruleset: Ruleset) -> list[Finding]:
    old = ruleset.folder == "training_0.6.0"  # It counts seconds, and has a root file for minigo.
    unit = 1000 if old else 1
    lines = [_Line(r.key, r.time_ms / unit, {"value": r.value, "metadata": r.metadata}, r.line) for r in log.records]
    root = "minigo" if old and log.value("submission_benchmark") == "minigo" else "common"
    queue = [f"{ruleset.folder}/{root}.yaml"]
    findings: list[tuple[str | None, Finding]] = []
    for name in queue:  # A file adds the files of its division, benchmark and optimizer.
        check = _FileCheck(name, log, ruleset, queue)
        # What a later file says about a key replaces what an earlier one found.
        findings = [(key, finding) for key, finding in findings if key not in check.rules] + check.run(lines)
    return [finding for _, finding in findings]


@cache
def targets(ruleset: Ruleset, benchmark: str) -> dict[str, float]:
    """Return the closed division's targets by metric name. A benchmark's only metric has the empty name.

    Targets that depend on the run are omitted.
    """
    path = _installed_files().get(f"{ruleset.folder}/closed_{benchmark}.yaml")
    rules = _load(path)[1].values() if path else ()
    test = next((rule["ATLEAST_ONE_CHECK"] for rule in rules if "ATLEAST_ONE_CHECK" in rule), "")
    bounds = re.findall(rf"{_QUALITY} *[<>]= *(\d+\.?\d*)", test)
    bounds += [(name, bound) for bound, name in re.findall(rf"(\d+\.?\d*) *<= *{_QUALITY}", test)]
    real = [(name, float(bound)) for name, bound in bounds if float(bound) not in (0, 1)]  # These only bound the range.
    return {name: bound for name, bound in real if [other for other, _ in real].count(name) == 1}


def vocabulary() -> tuple[set[str], set[str]]:
    """Return the log keys and the quoted strings of all installed rule files."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in _installed_files().values())
    return set(re.findall(r"NAME: *(\w+)", text)), set(re.findall(r"""(?=['"]([\w ./-]+)['"])""", text))


@cache
def _installed_files() -> dict[str, Path]:
    """Return the rule files of all rulesets, since one ruleset may use a file of another."""
    return {f"{path.parent.name}/{path.name}": path for path in (INSTALLED / "compliance_checker").glob("*/*.yaml")}


@cache
def _load(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]], dict[str, Any]]:
    """Return a rule file's BEGIN block, its rules by key, and its END block."""
    entries = yaml.load(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader)) or []
    blocks = {kind: block for entry in entries for kind, block in entry.items()}
    rules = {entry["KEY"]["NAME"]: entry["KEY"] for entry in entries if "KEY" in entry}
    return blocks.get("BEGIN", {}), rules, blocks.get("END", {})


@cache
def _compiled(source: str, mode: str) -> CodeType:
    tree = ast.parse(source.strip(), mode=mode)
    for node in ast.walk(tree):
        # Multiplying logged text, or using it as a % format, could exhaust memory.
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Mod):
            node.left, node.right = (
                side if isinstance(side, ast.Constant) else ast.Call(ast.Name("_number", ast.Load()), [side], [])
                for side in (node.left, node.right)
            )
    return compile(ast.fix_missing_locations(tree), "<rule file>", mode)  # type: ignore[call-overload]


def _number(value: object) -> float:
    if not isinstance(value, int | float):
        raise TypeError("not a number")
    return value


class _FileCheck:
    """Applies one rule file to one log."""

    def __init__(self, name: str, log: Log, ruleset: Ruleset, queue: list[str]) -> None:
        self._log, self._ruleset, self._queue = log, ruleset, queue
        self._begin, self.rules, self._end = _load(_installed_files()[name])
        self._renamed = {old: new for old, new in _RENAMED_KEYS.get(name, {}).items() if not log.first(new)}
        self._findings: dict[tuple[str | None, str], Finding] = {}  # The first for each key and cause.
        self._scope: dict[str, Any] = {"s": {}, "math": math, "enqueue_config": self._enqueue, "_number": _number}
        self._scope["is_integer"] = lambda value: abs(round(value) - value) < 1e-5

    def run(self, lines: list[_Line]) -> list[tuple[str | None, Finding]]:
        """Return the findings, each with the key under which a later file may replace it."""
        self._start(lines)
        seen: dict[str, list[_Line]] = defaultdict(list)
        reached = set()
        keys = {key: key for key in self.rules} | self._renamed
        for line in [line for line in lines if line.key in keys]:
            rule = self.rules[key := keys[line.key]]
            seen[key].append(line)
            self._scope["ll"], self._scope["v"] = line, line.value
            self._apply(rule, line, is_first=len(seen[key]) == 1)
            if "ATLEAST_ONE_CHECK" in rule and self._reaches(rule["ATLEAST_ONE_CHECK"], line):
                reached.add(key)
        for key, rule in self.rules.items():
            if "ATLEAST_ONE_CHECK" in rule and seen[key] and key not in reached:
                last = seen[key][-1]
                message = explain_target(rule["ATLEAST_ONE_CHECK"], key, last.value["value"], self._evaluate)
                self._fail(None, key, "target", last, message)
            self._count(key, rule.get("REQ", ""), seen)
        self._execute(self._end.get("PRE", ""), None)
        self._test(self._end.get("CHECK", []), None)
        self._scope.clear()  # The scope refers to self, and that cycle would keep the log in memory.
        repeated = list(self._harmless_repeats(seen))
        return [(key, finding) for (key, _), finding in self._findings.items()] + [(None, each) for each in repeated]

    def _start(self, lines: list[_Line]) -> None:
        names = {"loglines": lines}
        logged = len(lines)  # Stable Diffusion's code appends a line for each pair of FID and CLIP results.
        try:
            exec(_compiled(self._begin.get("CODE", ""), "exec"), self._scope, names)
            halves = {record.time_ms: record.line for record in self._log.all("eval_accuracy")}
            for pair in lines[logged:]:  # A pair has the time of its later half.
                pair.lineno = halves.get(pair.timestamp, 0)
        except Exception as cause:  # That code finds the pairs by their metadata, which may be wrong.
            line = names.get("line")
            lacks = f"lacks the metadata {cause}" if isinstance(cause, KeyError) else "has metadata of the wrong type"
            culprit = line if isinstance(line, _Line) else None
            self._fail(None, "BEGIN", "missing-metadata", culprit, f"{culprit.key if culprit else 'a record'} {lacks}")

    def _apply(self, rule: dict[str, Any], line: _Line, is_first: bool) -> None:
        if is_first or "submission_" not in line.key:
            if "PRE" in rule:
                self._execute(rule["PRE"], line)
            if "CHECK" in rule:
                self._test(rule["CHECK"], line)
            if "POST" in rule:
                self._execute(rule["POST"], line)
        if is_first and "FIRST_CHECK" in rule:
            self._test(rule["FIRST_CHECK"], line)

    def _evaluate(self, source: str) -> Any:
        return eval(_compiled(source, "eval"), self._scope)

    def _test(self, tests: str | list[str], line: _Line | None) -> None:
        key = line.key if line else None
        for test in [tests] if isinstance(tests, str) else tests:
            if not holds(test, self._evaluate) and (key, test) not in self._findings:
                rule, message = explain(test, key, self._evaluate)
                self._fail(key, test, rule, line, message)

    def _reaches(self, test: str, line: _Line) -> bool:
        try:
            return bool(self._evaluate(test))
        except Exception:
            message = f"{line.key} is {shown(line.value['value'])}; expected a result to compare with the target"
            self._fail(None, test, "bad-quality", line, message)
            return False

    def _execute(self, code: str, line: _Line | None) -> None:
        try:
            exec(_compiled(code, "exec"), self._scope)
        except Exception:
            key = line.key if line else None
            if not any(key == failed for failed, _ in self._findings):
                found = f"{line.key} is {shown(line.value['value'])}" if line else "the log ends in a state"
                self._fail(key, code, "bad-value", line, f"{found}, for which {self._ruleset} has no rules")

    def _enqueue(self, name: str) -> None:
        """Queue an installed rule file. The name contains logged text, so it is never opened as a path."""
        if name not in _installed_files():
            raise LookupError(name)
        if name not in self._queue:
            self._queue.append(name)

    def _count(self, key: str, requirement: str, seen: dict[str, list[_Line]]) -> None:
        kind, _, argument = requirement.removesuffix(")").partition("(")
        lines, missing = seen[key], partial(self._fail, rule="missing-key", line=None)
        if kind == "AT_LEAST_ONE_OR":
            alternatives = sorted({key, *(name.strip() for name in argument.split(","))})
            if not any(seen[name] for name in alternatives):
                names = " or ".join(alternatives)
                missing(None, names, message=f"there is no {names} record; expected at least one")
        elif kind == "EXACTLY_ONE" and not lines:
            missing(key, kind, message=f"there is no {key} record; expected one")
        elif kind == "EXACTLY_ONE" and (other := _first_different(lines)):
            found, before = shown(other.value["value"]), shown(lines[0].value["value"])
            message = f"{key} is {found} here and {before} on line {lines[0].lineno}; expected one value"
            self._fail(key, kind, "repeated-key", other, message)
        elif kind in ("AT_LEAST_ONE", "AT_LEAST") and len(lines) < int(argument or 1):
            found = f"are {len(lines)} {key} records" if lines else f"is no {key} record"
            missing(key, kind, message=f"there {found}; expected at least {argument or 'one'}")

    def _harmless_repeats(self, seen: dict[str, list[_Line]]) -> Iterator[Finding]:
        once = (key for key, rule in self.rules.items() if rule.get("REQ") == "EXACTLY_ONE")
        if keys := [key for key in once if len(seen[key]) > 1 and not _first_different(seen[key])]:
            message = f"{', '.join(keys)}: logged more than once, with the same value; expected once"
            yield warning("repeated-key", self._log.path, seen[keys[0]][1].lineno, message)

    def _fail(self, key: str | None, cause: str, rule: str, line: _Line | None, message: str) -> None:
        message = message.replace("aggregated_eval_accuracy", "FID and CLIP pair")
        number = (line.lineno if line else 0) or None
        self._findings.setdefault((key, cause), error(rule, self._log.path, number, message))


def _first_different(lines: list[_Line]) -> _Line | None:
    return next((line for line in lines[1:] if line.value["value"] != lines[0].value["value"]), None)
