"""Run MLCommons' YAML rule files on a log, and reach the same verdict as their compliance checker.

The files contain Python, and come only from the installed mlperf-logging. Logged values reach that code only as data.
"""

import ast
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import indent
from types import CodeType
from typing import Any

import yaml

from mlperf_train.mllog.records import Log, Record
from mlperf_train.rules.findings import Finding, error, shown, warning
from mlperf_train.rules.plain_words import explain, explain_target, holds
from mlperf_train.rules.rulesets import INSTALLED, Ruleset

# Rule files that were edited after their round, to ask for a key under a new name.
_RENAMED_KEYS = {"training_2.1.0/closed_bert.yaml": {"opt_epsilon": "opt_lamb_epsilon"}}
_FIRST_ROUND = "training_0.6.0"  # It counts seconds, and has a root file for minigo.
_QUALITY = r"v\['value'\](?:\['(\w+)'\])?"  # A rule file's name for an evaluation's result, or for one metric in it.
# With these in their place, most code needs no `v` and no `ll` to be built for each record.
_SHORTCUTS = {
    "v['value']": "record.value",
    "v['metadata']": "record.metadata",
    "ll.timestamp": "(record.time_ms / check.time_unit)",
    "enqueue_config": "check.enqueue",
}
_SHORTENED = re.compile(rf"\b(?:{'|'.join(map(re.escape, _SHORTCUTS))})")


@dataclass(slots=True)
class _Line:
    """A record as the rule files' code expects it."""

    key: str
    timestamp: float
    value: dict[str, Any]
    lineno: int
    full_string: str = ""


class _Rule:
    """What a rule file says about one key."""

    def __init__(self, block: dict[str, Any]) -> None:
        self.name: str = block.get("NAME", "")
        self.before: str = block.get("PRE", "")
        self.after: str = block.get("POST", "")
        self.target: str | None = block.get("ATLEAST_ONE_CHECK")
        self.tests, self.first_tests = _as_list(block.get("CHECK", [])), _as_list(block.get("FIRST_CHECK", []))
        self.requirement, _, self.argument = block.get("REQ", "").removesuffix(")").partition("(")
        self.every_record = "submission_" not in self.name  # Otherwise only the first is checked.
        all_tests = " and ".join(f"({test}\n)" for test in self.tests)  # One call clears most records.
        self.passes = _function(f"return {all_tests or True}")
        self.finish, self.reaches = _function(self.after or "pass"), _function(f"return ({self.target}\n)")


def _as_list(tests: str | list[str]) -> list[str]:
    return [tests] if isinstance(tests, str) else tests


def run_rule_files(log: Log, ruleset: Ruleset) -> list[Finding]:
    old = ruleset.folder == _FIRST_ROUND
    root = "minigo" if old and log.value("submission_benchmark") == "minigo" else "common"
    queue = [f"{ruleset.folder}/{root}.yaml"]
    findings: list[tuple[str | None, Finding]] = []
    for name in queue:  # A file adds the files of its division, benchmark and optimizer.
        check = _FileCheck(name, log, ruleset, queue)
        # What a later file says about a key replaces what an earlier one found.
        findings = [(key, finding) for key, finding in findings if key not in check.rules] + check.run()
    return [finding for _, finding in findings]


@cache
def targets(ruleset: Ruleset, benchmark: str) -> dict[str, float]:
    """Return the closed division's targets by metric name. A benchmark's only metric has the empty name.

    Targets that depend on the run are omitted.
    """
    test = _target_test(ruleset, benchmark)
    bounds = re.findall(rf"{_QUALITY} *[<>]= *(\d+\.?\d*)", test)
    bounds += [(name, bound) for bound, name in re.findall(rf"(\d+\.?\d*) *<= *{_QUALITY}", test)]
    real = [(name, float(bound)) for name, bound in bounds if float(bound) not in (0, 1)]  # These only bound the range.
    return {name: bound for name, bound in real if [other for other, _ in real].count(name) == 1}


def directions(ruleset: Ruleset, benchmark: str) -> dict[str, bool]:
    """Return whether higher is better, by metric name as in `targets`. An upper bound of 1 only limits the range."""
    test = _target_test(ruleset, benchmark)
    lower = {name for name, bound in re.findall(rf"{_QUALITY} *<= *(\d+\.?\d*)", test) if float(bound) != 1}
    return {name: name not in lower for name in re.findall(_QUALITY, test)}


def _target_test(ruleset: Ruleset, benchmark: str) -> str:
    path = _installed_files().get(f"{ruleset.folder}/closed_{benchmark}.yaml")
    rules = _load(path)[1].values() if path else ()
    return next((rule.target for rule in rules if rule.target), "")


def vocabulary() -> tuple[set[str], set[str]]:
    """Return the log keys and the quoted strings of all installed rule files."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in _installed_files().values())
    return set(re.findall(r"NAME: *(\w+)", text)), set(re.findall(r"""(?=['"]([\w ./-]+)['"])""", text))


@cache
def _installed_files() -> dict[str, Path]:
    """Return the rule files of all rulesets, since one ruleset may use a file of another."""
    return {f"{path.parent.name}/{path.name}": path for path in (INSTALLED / "compliance_checker").glob("*/*.yaml")}


@cache
def _load(path: Path) -> tuple[str, dict[str, _Rule], _Rule]:
    """Return the code of a rule file's BEGIN block, its rules by key, and its END block."""
    root = yaml.compose(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    entries = _contents(root) if root else []
    blocks = {kind: block for entry in entries for kind, block in entry.items()}
    rules = {entry["KEY"]["NAME"]: _Rule(entry["KEY"]) for entry in entries if "KEY" in entry}
    return blocks.get("BEGIN", {}).get("CODE", ""), rules, _Rule(blocks.get("END", {}))


def _contents(node: yaml.Node) -> Any:
    """Return texts, lists and dicts. PyYAML's own way takes longer than the parsing."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _contents(value) for key, value in node.value}
    return list(map(_contents, node.value)) if isinstance(node, yaml.SequenceNode) else node.value


@cache
def _function(body: str) -> Callable[["_FileCheck", dict[str, Any], Record], Any]:
    """Make a function of a rule file's code. Calling it is several times faster than `eval` or `exec`."""
    body = _SHORTENED.sub(lambda match: _SHORTCUTS[match[0]], body.strip())
    if re.search(r"\b(v|ll)\b", body):
        body = f"ll = check.line(record)\nv = ll.value\n{body}"
    source, scope = f"def function(check, s, record):\n{indent(body, ' ')}", dict(_HELPERS)
    try:
        exec(_compiled(source, "exec"), scope)
    except SyntaxError:
        return lambda *_: _compiled(source, "exec")  # Broken code fails when it is run, like any other.
    return scope["function"]


@cache
def _compiled(source: str, mode: str) -> CodeType:
    if "*" not in source and "%" not in source:
        return compile(source.strip(), "<rule file>", mode)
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


_HELPERS: dict[str, Any] = {"math": math, "_number": _number, "is_integer": lambda x: abs(round(x) - x) < 1e-5}


class _FileCheck:
    """Applies one rule file to one log."""

    def __init__(self, name: str, log: Log, ruleset: Ruleset, queue: list[str]) -> None:
        self._log, self._ruleset, self._queue = log, ruleset, queue
        self._begin, self.rules, self._end = _load(_installed_files()[name])
        self._logged_as = {new: old for old, new in _RENAMED_KEYS.get(name, {}).items() if not log.first(new)}
        self.time_unit = 1000 if ruleset.folder == _FIRST_ROUND else 1
        self._findings: dict[tuple[str | None, str], Finding] = {}  # The first for each key and cause.
        self._scope: dict[str, Any] = {**_HELPERS, "s": {}, "enqueue_config": self.enqueue}

    def run(self) -> list[tuple[str | None, Finding]]:
        """Return the findings, each with the key under which a later file may replace it."""
        seen, reached = self._apply(self._start())
        for key, rule in self.rules.items():
            if rule.target and seen[key] and key not in reached:
                self._point_at(last := seen[key][-1])
                self._fail(None, key, "target", last, explain_target(rule.target, key, last.value, self._evaluate))
            if len(seen[key]) != 1 or rule.requirement == "AT_LEAST":  # One record meets every other requirement.
                self._count(rule, seen)
        if self._end.before:
            self._execute(self._end.before, None)
        self._test(self._end.tests, None)
        self._scope.clear()  # The scope refers to self, and that cycle would keep the log in memory.
        repeated = list(self._harmless_repeats(seen))
        return [(key, finding) for (key, _), finding in self._findings.items()] + [(None, each) for each in repeated]

    def _start(self) -> list[Record]:
        """Run the BEGIN block, and return the records that it adds: Stable Diffusion's pairs of FID and CLIP."""
        if not self._begin:
            return []
        lines = list(map(self.line, self._log.records)) if "loglines" in self._begin else []
        names, logged = {"loglines": lines}, len(lines)
        try:
            exec(_compiled(self._begin, "exec"), self._scope, names)
        except Exception as cause:  # That code finds the pairs by their metadata, which may be wrong.
            line = names.get("line")
            lacks = f"lacks the metadata {cause}" if isinstance(cause, KeyError) else "has metadata of the wrong type"
            culprit = self._record(line, line.lineno) if isinstance(line, _Line) else None
            self._fail(None, "BEGIN", "missing-metadata", culprit, f"{culprit.key if culprit else 'a record'} {lacks}")
        if not (pairs := lines[logged:]):
            return []
        halves = {record.time_ms: record.line for record in self._log.all("eval_accuracy")}
        return [self._record(pair, halves.get(pair.timestamp, 0)) for pair in pairs]  # It has its later half's time.

    def line(self, record: Record) -> _Line:
        content = {"value": record.value, "metadata": record.metadata}
        return _Line(record.key, record.time_ms / self.time_unit, content, record.line)

    def _record(self, line: _Line, number: int) -> Record:
        return Record(number, line.timestamp * self.time_unit, line.key, line.value["value"], line.value["metadata"])

    def _apply(self, added: list[Record]) -> tuple[dict[str, list[Record]], set[str]]:
        """Return each rule's records, and the rules whose target was reached. Most of the checking time goes here."""
        rules = {self._logged_as.get(name, name): rule for name, rule in self.rules.items()}
        seen = {rule.name: self._log.all(key) for key, rule in rules.items()}
        added = [record for record in added if record.key in rules]
        for record in added:
            seen[record.key] = [*seen[record.key], record]
        state, reached = self._scope["s"], set()
        for record in self._log.among(rules.keys()) + added:
            rule = rules[record.key]
            if rule.every_record or record is seen[rule.name][0]:
                if rule.before:
                    self._execute(rule.before, record)
                try:
                    passed = rule.passes(self, state, record)
                except Exception:
                    passed = False
                if not passed:
                    self._test(rule.tests, record)
                if rule.after:
                    try:
                        rule.finish(self, state, record)
                    except Exception:
                        self._fail_to_execute(rule.after, record)
            if rule.first_tests and record is seen[rule.name][0]:
                self._test(rule.first_tests, record)
            if rule.target:
                try:
                    if rule.reaches(self, state, record):
                        reached.add(rule.name)
                except Exception:
                    message = f"{record.key} is {shown(record.value)}; expected a result to compare with the target"
                    self._fail(None, rule.target, "bad-quality", record, message)
        return seen, reached

    def _point_at(self, record: Record | None) -> None:
        """Make this the record that evaluated and executed code sees."""
        if record:
            line = self.line(record)
            self._scope |= {"ll": line, "v": line.value}

    def _evaluate(self, source: str) -> Any:
        return eval(_compiled(source, "eval"), self._scope)

    def _test(self, tests: list[str], record: Record | None) -> None:
        key = record.key if record else None
        self._point_at(record)
        for test in tests:
            if (key, test) not in self._findings and not holds(test, self._evaluate):
                rule, message = explain(test, key, self._evaluate)
                self._fail(key, test, rule, record, message)

    def _execute(self, code: str, record: Record | None) -> None:
        self._point_at(record)
        try:
            exec(_compiled(code, "exec"), self._scope)
        except Exception:
            self._fail_to_execute(code, record)

    def _fail_to_execute(self, code: str, record: Record | None) -> None:
        key = record.key if record else None
        if not any(key == failed for failed, _ in self._findings):
            found = f"{record.key} is {shown(record.value)}" if record else "the log ends in a state"
            self._fail(key, code, "bad-value", record, f"{found}, for which {self._ruleset} has no rules")

    def enqueue(self, name: str) -> None:
        """Queue an installed rule file. The name contains logged text, so it is never opened as a path."""
        if name not in _installed_files():
            raise LookupError(name)
        if name not in self._queue:
            self._queue.append(name)

    def _count(self, rule: _Rule, seen: dict[str, list[Record]]) -> None:
        key, kind, argument, records = rule.name, rule.requirement, rule.argument, seen[rule.name]
        if kind == "AT_LEAST_ONE_OR" and not records:
            alternatives = sorted({key, *(name.strip() for name in argument.split(","))})
            if not any(map(seen.get, alternatives)):
                names = " or ".join(alternatives)
                self._fail(None, names, "missing-key", None, f"there is no {names} record; expected at least one")
        elif kind == "EXACTLY_ONE" and not records:
            self._fail(key, kind, "missing-key", None, f"there is no {key} record; expected one")
        elif kind == "EXACTLY_ONE" and len(records) > 1 and (other := _first_different(records)):
            found, before = shown(other.value), shown(records[0].value)
            message = f"{key} is {found} here and {before} on line {records[0].line}; expected one value"
            self._fail(key, kind, "repeated-key", other, message)
        elif kind in ("AT_LEAST_ONE", "AT_LEAST") and len(records) < int(argument or 1):
            found = f"are {len(records)} {key} records" if records else f"is no {key} record"
            self._fail(key, kind, "missing-key", None, f"there {found}; expected at least {argument or 'one'}")

    def _harmless_repeats(self, seen: dict[str, list[Record]]) -> Iterator[Finding]:
        repeated = [key for key, rule in self.rules.items() if len(seen[key]) > 1 and rule.requirement == "EXACTLY_ONE"]
        if keys := [key for key in repeated if not _first_different(seen[key])]:
            message = f"{', '.join(keys)}: logged more than once, with the same value; expected once"
            yield warning("repeated-key", self._log.path, seen[keys[0]][1].line, message)

    def _fail(self, key: str | None, cause: str, rule: str, record: Record | None, message: str) -> None:
        message = message.replace("aggregated_eval_accuracy", "FID and CLIP pair")
        number = (record.line if record else 0) or None
        self._findings.setdefault((key, cause), error(rule, self._log.path, number, message))


def _first_different(records: list[Record]) -> Record | None:
    return next((record for record in records[1:] if record.value != records[0].value), None)
