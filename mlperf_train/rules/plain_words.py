"""Explain a failed expression of a rule file in words: what was found, and what was expected."""

import ast
import re
from collections.abc import Callable
from typing import Any

from mlperf_train.rules.findings import shown

Evaluate = Callable[[str], Any]

_SUBJECT = r"len\(v\['value'\]\)|v(?:\['\w+'\]|\[\d+\])+"
# V stands for the logged subject; A and B for expressions, whose values go into the words.
_PHRASES = {
    r"A <= V <= B": "from {A} to {B}",
    r"V != ''": "some text",
    r"(?:V|int\(v\[.*\]\)) == A": "{A}",
    r"A == V": "{A}",
    r"V >= A": "at least {A}",
    r"V <= A": "at most {A}",
    r"V > A": "above {A}",
    r"V < A": "below {A}",
    r"V in A": "one of {A}",
    r"V": "true",
    r"V % A == 0": "a multiple of {A}",
    r"V \* A == B": "exactly {B} / {A}",
    r"A == B \* V": "exactly {A} / {B}",
    r"(?:is_integer\(V\)|isinstance\(v\['value'\], int\))": "a whole number",
    r"type\(V\) == bool": "true or false",
    r"is_integer\(V / A\)": "a multiple of {A}",
    r"is_integer\(A / V\)": "a whole fraction of {A}",
    r"is_integer\(math\.log2\(V / A\)\)": "{A} times a power of 2",
    r"is_integer\(A \* \(V / B - 1\.?0?\)\)": "{B} times a multiple of 1/{A}",
    r"math\.isclose\(V, A\)": "{A}",
    r"abs\(V - A\) < B": "within {B} of {A}",
    r"s\['in_epoch'\]": "inside an epoch",
    r"not s\['in_epoch'\]": "outside an epoch",
    r"s\['global_batch_size'\] < A": "a global batch below {A}",
}
_MARKERS = {
    "init_started": "init_start",
    "init_stopped": "init_stop",
    "staging_started": "staging_start",
    "run_started": "run_start",
    "run_stopped": "run_stop",
    "accuracy_printed": "the last evaluation's eval_accuracy",
    "model_saved": "this epoch's save_model",
}
_SPANS = {"in_epoch": "an epoch", "in_block": "a block", "in_eval": "an evaluation"}


def explain(test: str, key: str | None, evaluate: Evaluate) -> tuple[str, str]:
    """Return our rule name and a message for the failed `test`. `key` is None for a test at the end of the log."""
    node = _failing_part(ast.parse(test.strip(), mode="eval").body, evaluate)
    source = ast.unparse(node)
    if match := re.fullmatch(r"(?:not )?s\['(\w+)'\](?: == (?:True|False))?", source):
        return "clock-order", _out_of_order(key, match[1], evaluate)
    if match := re.fullmatch(r"ll\.timestamp - s\['first_init_start'\] < (.+)", source):
        return "init-time", _slow_start(evaluate("ll.timestamp - s['first_init_start']"), evaluate(match[1]))
    if match := re.fullmatch(r"sorted\(s\['initialized_tensors'\]\) == (.+)", source):
        return "tensors", _wrong_tensors(evaluate("s['initialized_tensors']"), evaluate(match[1]))
    if fields := re.findall(r"'(\w+)' in v\['metadata'\]", source):
        return "missing-metadata", f"{key} has no {' or '.join(fields)} in its metadata"
    if match := re.fullmatch(r"'(\w+)' in v\['value'\]", source):
        return "bad-value", f"{key} is {shown(evaluate('v')['value'])}; expected an object with {match[1]}"
    for field in re.findall(r"v\['metadata'\]\['(\w+)'\]", source):
        if field not in evaluate("v")["metadata"]:
            return "missing-metadata", f"{key} has no {field} in its metadata"
    for needed in re.findall(r"\bs(?:\[|\.get\()'(\w+)'", source):
        if evaluate("s").get(needed) is None:
            return "key-order", f"{key} cannot be checked without {needed}; expected a valid one before this line"
    subject = re.search(_SUBJECT, source)
    found = f"{_name(subject[0], key)} is {_shown(subject[0], evaluate)}" if subject else "the logged values disagree"
    return "bad-value", f"{found}; expected {_wanted(node, evaluate)}"


def explain_target(test: str, key: str, last: object, evaluate: Evaluate) -> str:
    wanted = _wanted(ast.parse(test.strip(), mode="eval").body, evaluate)
    return f"no {key} reaches the target: the last is {shown(last)}; expected {wanted}"


def _failing_part(node: ast.expr, evaluate: Evaluate) -> ast.expr:
    """Return the smallest part of a failed expression that fails."""
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        failing = (part for part in node.values if not holds(ast.unparse(part), evaluate))
        return _failing_part(next(failing, node.values[0]), evaluate)
    if isinstance(node, ast.IfExp):
        return _failing_part(node.body if holds(ast.unparse(node.test), evaluate) else node.orelse, evaluate)
    return node


def _wanted(node: ast.expr, evaluate: Evaluate) -> str:
    if isinstance(node, ast.BoolOp):
        joint = " and " if isinstance(node.op, ast.And) else ", or "
        return joint.join(_wanted(part, evaluate) for part in node.values)
    if isinstance(node, ast.IfExp):
        return _wanted(node.body if holds(ast.unparse(node.test), evaluate) else node.orelse, evaluate)
    source = ast.unparse(node)
    for pattern, words in _PHRASES.items():
        pattern = re.sub("[AB]", r"(?P<\g<0>>.+)", pattern).replace("V", f"(?:{_SUBJECT})")
        if match := re.fullmatch(pattern, source):
            metric = re.search(r"v\['value'\]\['(\w+)'\]", source)
            values = {name: _shown(expression, evaluate) for name, expression in match.groupdict().items()}
            return (f"{metric[1]} " if metric else "") + words.format(**values)
    return f"that this holds: {source}"


def _name(subject: str, key: str | None) -> str:
    if subject.startswith("len"):
        return f"the length of {key}"
    _, *fields = re.findall(r"\['?(\w+)'?\]", subject)
    return f"{'item ' if fields[0].isdigit() else ''}{fields[0]} of {key}" if fields else str(key)


def _out_of_order(key: str | None, flag: str, evaluate: Evaluate) -> str:
    is_set = bool(evaluate("s").get(flag))
    if flag in _SPANS:
        found, wanted = ("inside", "outside") if is_set else ("outside", "inside")
        return f"{key} comes {found} {_SPANS[flag]}; expected {wanted} one"
    marker = _MARKERS.get(flag, flag)
    return f"{key} comes after {marker}; expected before it" if is_set else f"{key} has no {marker} before it"


def _slow_start(took: float, limit: float) -> str:
    if not limit:
        return "init_stop has no submission_division before it, which sets the limit for initialisation"
    minute = 60_000 if limit >= 60_000 else 60  # Round 0.6 counts seconds.
    return f"initialisation took {took / minute:.1f} minutes; expected less than {limit / minute:g}"


def _wrong_tensors(logged: list[object], wanted: list[str]) -> str:
    names = {str(name) for name in logged}
    differences = {"missing": sorted(set(wanted) - names), "unknown": sorted(names - set(wanted))}
    details = "".join(f"; {kind}: {shown(which)}" for kind, which in differences.items() if which)
    return f"weights_initialization names {len(logged)} tensors; expected the model's {len(wanted)}, once each{details}"


def holds(source: str, evaluate: Evaluate) -> bool:
    """As in the official checker, an expression that raises an exception fails."""
    try:
        return bool(evaluate(source))
    except Exception:
        return False


def _shown(source: str, evaluate: Evaluate) -> str:
    try:
        value = evaluate(source)
    except Exception:
        return "undefined"
    return shown(sorted(value) if isinstance(value, set) else value)
