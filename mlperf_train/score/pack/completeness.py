"""Check what MLCommons' submission rules ask of the tree around a set, and their package checker leaves to reviewers.

A gap is an error in a tree that `pack` wrote or that holds our runs. Most published submissions leave required fields
empty, and a partial clone lacks their code, so other trees get only a warning, and only from `--strict`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError, reading
from mlperf_train.host.source import DIGEST_KEY, read_source, source_digest
from mlperf_train.rules.findings import UNCHANGED, Finding, error, shown
from mlperf_train.rules.goals import is_users
from mlperf_train.rules.rulesets import Ruleset, is_ours
from mlperf_train.rules.systems import REHEARSAL_STATUS, SPELLINGS, check_system, is_blank, unfilled_fields
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.files import Files
from mlperf_train.score.inputs.submission import as_given, system_folder
from mlperf_train.score.results import ResultSet

PACKED_FILE, REHEARSAL_FILE = "PACKED.md", "REHEARSAL.md"
RECIPE_FILES = ("README.md", "config.sh", "setup.sh", "init_datasets.sh", "run_and_time.sh")
_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".sh", ".sub")
_WITHOUT_STATUSES = Ruleset("training", "1.0.0")


def with_tree_findings(result: ResultSet, group: Group, strict: bool) -> ResultSet:
    root, system = _places(group)
    marks = group.files.listing(root).files
    rehearsal = REHEARSAL_FILE in marks
    binding = rehearsal or PACKED_FILE in marks or any(map(is_ours, group.logs))
    if not (binding or strict):
        return result
    findings = [*_tier(result, rehearsal), *_system_file(group, result, root / "systems" / f"{system}.json", rehearsal)]
    findings += _run_files(result)
    findings += (error("code", None, None, message, UNCHANGED) for message in missing_code(group).values())
    if not binding:
        findings = [replace(finding, severity="warning") for finding in findings]
    return replace(result, findings=result.findings + findings, rehearsal=rehearsal)


def implementations_folder(benchmark: str) -> Path:
    return Path("benchmarks", benchmark, "implementations")


def missing_code(group: Group) -> dict[str, str]:
    """Return a message for each path in the tree where something is missing. A folder's path ends with a slash."""
    root, system = _places(group)
    files, place = group.files, implementations_folder(group.benchmark)
    digests = {digest for log in group.logs if isinstance(digest := log.value(DIGEST_KEY), str)}
    if not digests:  # Submitters arrange their code in many ways.
        names = [name.lower() for name in _names_under(files, root / place.parent)]
        lacking = ["code"] * (not any(name.endswith(_SOURCE_SUFFIXES) for name in names))
        lacking += ["README"] * (not any(name.startswith("readme") for name in names))
        message = (
            f"there is no {' and no '.join(lacking)} under {place.parent}; expected the code that ran, with a README"
        )
        return {f"{place}/": message} if lacking else {}
    missing = {}
    held = {_digest(files, root / place / name / "mlperf_train") for name in files.listing(root / place).folders}
    if absent := sorted(digests - held):
        missing[f"{place}/"] = f"no code under {place} has the digest {shown(absent[0])}; expected the code that ran"
    for name in RECIPE_FILES:
        if not files.find(root / place / system, name):
            missing[str(place / system / name)] = (
                f"there is no {place / system / name}; expected it, to repeat the runs"
            )
    return missing


def _places(group: Group) -> tuple[Path, str]:
    """Return the submitter's folder, and the name of the set's system."""
    system = system_folder(group)
    assert system
    return as_given(system.parents[1], group.path), system.name


def _tier(result: ResultSet, rehearsal: bool) -> Iterator[Finding]:
    if is_users(result.benchmark):
        yield error("rehearsal", None, None, "a submission cannot hold these runs; expected MLPerf's", UNCHANGED)
    elif rehearsal and result.tier == "official":
        message = f"these official runs lie in a tree with {REHEARSAL_FILE}; expected them in a submission of their own"
        yield error("rehearsal", None, None, message, UNCHANGED)
    elif not rehearsal and result.tier != "official":
        message = f"a submission cannot hold runs of the {result.tier} tier; expected them in a rehearsal's tree"
        yield error("rehearsal", None, None, message, UNCHANGED)


def _system_file(group: Group, result: ResultSet, path: Path, rehearsal: bool) -> Iterator[Finding]:
    path = group.files.find(path.parent, path.name) or path
    checked = result.rules is not None  # The set's own findings then cover an unreadable file or an absent field.
    try:
        if path.name not in group.files.listing(path.parent).files:
            raise InputError(f"there is no {path.name} in {path.parent}; expected one for each system")
        system, lines = group.files.read_object(path)
    except InputError as cause:
        yield from [error("system-file", None, None, str(cause), UNCHANGED)] * (not checked)
        return
    if not checked:
        yield from check_system(path, system, lines, _WITHOUT_STATUSES)
    if not _read(group.files, path).lstrip().startswith(b"{"):
        message = "MLCommons' checker cannot read this encoding; expected UTF-8 without a byte order mark"
        yield error("system-file", path, 1, message, UNCHANGED)
    for field, words in _misspelled(system, rehearsal):
        message = f"{field} is {shown(system.get(field))}; expected {words}"
        yield error("system-file", path, lines.get(field), message, UNCHANGED)
    if empty := [field for field in unfilled_fields(system) if field in system]:
        message = f"there is no answer for {', '.join(empty)}; expected one each, or N/A where none applies"
        yield error("unfilled-field", path, lines.get(empty[0]), message, UNCHANGED)


def _misspelled(system: dict[str, Any], rehearsal: bool) -> Iterator[tuple[str, str]]:
    for field, (pattern, words) in SPELLINGS.items():
        if not (is_blank(system.get(field)) or re.fullmatch(pattern, str(system[field]))):
            yield field, words
    if rehearsal and system.get("status") != REHEARSAL_STATUS:
        yield "status", shown(REHEARSAL_STATUS)


def _run_files(result: ResultSet) -> Iterator[Finding]:
    """The scorer takes extra runs, and logs of any name. MLCommons' checker does not."""
    found = sum(fnmatchcase(run.file.name, "result_*.txt") for run in result.runs)
    if result.valid and result.rules and not result.weak_scaling and found != result.required_runs:
        message = f"{found} logs are named result_*.txt; expected exactly {result.required_runs} in a submission"
        yield error("run-files", None, None, message, UNCHANGED)


def _digest(files: Files, package: Path) -> str:
    def entries(folder: Path) -> list[str]:
        listing = files.listing(folder)
        return listing.files + listing.folders

    return source_digest(read_source(package, entries, lambda path: _read(files, path)))


def _read(files: Files, path: Path) -> bytes:
    with reading(path), files.open(path) as file:
        return file.read()


def _names_under(files: Files, folder: Path) -> Iterator[str]:
    listing = files.listing(folder)
    yield from listing.files
    for name in listing.folders:
        yield from _names_under(files, folder / name)
