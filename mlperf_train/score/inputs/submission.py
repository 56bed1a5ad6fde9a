"""Read the files around a set's logs: its system description, its filed scaling factor and its waived checks."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError
from mlperf_train.mllog.records import is_number
from mlperf_train.rules.findings import NO_SCORE, UNCHANGED, Finding, error, shown, warning
from mlperf_train.rules.rulesets import Ruleset, required_runs
from mlperf_train.rules.systems import check_system
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.files import absolute

SCALING_FILE = "scaling.json"
WAIVER_FILE = "package_checker_params"
_WAIVERS = {"rcp-bypass": "convergence", "seed-checker-bypass": "seed"}


@dataclass(frozen=True)
class Submission:
    division: str | None
    weak_scaling: bool
    scaling_file: Path | None
    scaling_line: int | None
    filed_factor: float | None  # The factor in scaling.json.
    waived_rules: set[str]
    findings: list[Finding]


def read_submission(group: Group, ruleset: Ruleset | None) -> Submission:
    system, divisions = system_folder(group), [log.value("submission_division") for log in group.logs]
    logged = next((name for name in ("closed", "open") if name in divisions), None)
    division, findings = _read_system(group, system, ruleset, logged) if system and ruleset else (logged, [])
    scaling_file, factor, line = group.files.find(group.path, SCALING_FILE), None, None
    try:
        factor, line = _filed_factor(group, scaling_file) if scaling_file else (None, None)
    except InputError as cause:
        findings.append(error("scaling", scaling_file, None, str(cause), NO_SCORE))
    weak = bool(ruleset and ruleset.usage == "hpc") and _is_weak_scaling(group)
    waived = {_WAIVERS[word] for word in waivers_of(group)}
    return Submission(division, weak, scaling_file, line, factor, waived, findings)


def system_folder(group: Group) -> Path | None:
    """Return `results/<system>`, if the set lies in a submission."""
    root = group.submitter_folder
    return root / "results" / absolute(group.path).relative_to(root / "results").parts[0] if root else None


def system_fields(group: Group) -> dict[str, Any]:
    """Return the fields of the system file, or an empty dict if there is no readable one."""
    system = system_folder(group)
    with suppress(InputError):
        if system and (path := group.files.find(system.parents[1] / "systems", f"{system.name}.json")):
            return group.files.read_object(path)[0]
    return {}


def waivers_of(group: Group) -> list[str]:
    words: set[str] = set()
    for folder in filter(None, (system_folder(group), absolute(group.path))):
        with suppress(InputError):
            if path := group.files.find(folder, WAIVER_FILE):
                words.update(group.files.read_text(path).split())
    return [word for word in _WAIVERS if word in words]


def _is_weak_scaling(group: Group) -> bool:
    """Go by the folder names. Failing that, a set is weak scaling if it has extra runs and all ran at once."""
    if named := [name for name in map(str.lower, absolute(group.path).parts[-2:]) if name in ("strong", "weak")]:
        return named[-1] == "weak"
    starts, stops = ([r.time_ms for log in group.logs if (r := log.first(key))] for key in ("run_start", "run_stop"))
    return len(stops) > required_runs(group.benchmark) and max(starts, default=math.inf) < min(stops)


def _read_system(group: Group, system: Path, ruleset: Ruleset, logged: str | None) -> tuple[str | None, list[Finding]]:
    """Return the division and the system file's findings. As in the official tools, that file decides the division."""
    checked = ruleset.round >= (1, 0)
    folder, name = as_given(system.parents[1], group.path) / "systems", f"{system.name}.json"
    path = group.files.find(folder, name)
    try:
        if path is None:
            raise InputError(f"there is no {name} in {folder}; expected one for each system")
        fields, lines = group.files.read_object(path)
    except InputError as cause:
        return logged, [error("system-file", path, None, str(cause), UNCHANGED)] if checked else []
    findings = list(check_system(path, fields, lines, ruleset)) if checked else []
    division = str(fields.get("division", logged)).strip().lower()
    if division not in ("closed", "open"):
        return logged, findings
    if logged and division != logged:
        message = f"division is {shown(division)}, and the logs say {shown(logged)}; expected the same"
        findings.append(warning("system-file", path, lines.get("division"), message))
    return division, findings


def as_given(root: Path, folder: Path) -> Path:
    """Return `root` as the user spelled it, if their path passes through it."""
    return next((parent for parent in folder.parents if absolute(parent) == root), root)


def _filed_factor(group: Group, path: Path) -> tuple[float, int | None]:
    fields, lines = group.files.read_object(path)
    factor = fields.get("scaling_factor")
    if not (is_number(factor) and factor > 0):
        raise InputError(f"scaling_factor is {shown(factor)}; expected a number above 0")
    return factor, lines.get("scaling_factor")
