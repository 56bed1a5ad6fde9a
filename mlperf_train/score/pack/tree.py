"""Write a submission tree from folders of runs, or add to one. `Packed` has the fields of `pack --json`."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError, NoAnswer
from mlperf_train.rules.facts import facts_of
from mlperf_train.rules.findings import shown
from mlperf_train.rules.goals import tier_of_runs
from mlperf_train.rules.rulesets import is_ours
from mlperf_train.rules.systems import REHEARSAL_STATUS, is_blank, lists_statuses, unfilled_fields
from mlperf_train.score.inputs.discovery import Group, find_folders, read_groups
from mlperf_train.score.inputs.files import Files, absolute
from mlperf_train.score.inputs.log_files import stem_of
from mlperf_train.score.inputs.submission import SCALING_FILE, WAIVER_FILE, system_fields, system_folder, waivers_of
from mlperf_train.score.pack import system_file
from mlperf_train.score.pack.adding import is_tree, tree_draft
from mlperf_train.score.pack.choice import Choice, choose
from mlperf_train.score.pack.code import Code, code_that_ran, read_code
from mlperf_train.score.pack.completeness import PACKED_FILE, REHEARSAL_FILE, implementations_folder, missing_code
from mlperf_train.score.pack.copies import copy_power_logs, write_config, write_log
from mlperf_train.score.pack.known import RecordFilter
from mlperf_train.score.pack.recipe import write_recipe
from mlperf_train.score.results import ResultSet
from mlperf_train.score.sets import check, groups_under, result_set
from mlperf_train.score.text import described, selection

# The package checker tolerates any other error in a single run.
_FATAL_WHEN_CLOSED = ("convergence", "seed", "damaged-record")
_LEFT_FOR_THE_USER = ("unfilled-field", "code")
_MARKS = {
    PACKED_FILE: "`mlperf-score pack` wrote this tree. `mlperf-score check --strict` tells whether it is complete.\n",
    REHEARSAL_FILE: "# Rehearsal\n\nThis tree is not a submission, and its runs are not MLPerf results.\n"
    "The status in each system file makes MLCommons' package checker reject it.\n",
}


@dataclass
class Packed:
    path: str
    rehearsal: bool
    sets: list[dict[str, Any]] = field(default_factory=list)
    to_fill: dict[str, list[str]] = field(default_factory=dict)  # The fields of each file that need an answer.
    to_add: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    not_copied: list[str] = field(default_factory=list)  # The names of keys and fields.


def pack(
    paths: Sequence[Path], output: Path, system: Path | None, code: Path | None, ruleset: str | None, rehearsal: bool
) -> Packed:
    found = list(groups_under(paths))
    for path in (*paths, *(group.path for group in found)):
        for inner, outer in ((output, path), (path, output)):
            if inner.resolve().is_relative_to(outer.resolve()):
                raise InputError(
                    f"{inner} lies in {outer}, which would then hold each run twice; choose another folder"
                )
    given = system_file.read_given(system) if system else None
    given_code = read_code(code) if code else None
    choices = choose(found, system, ruleset, rehearsal)
    if code and not any(is_ours(choice.logs[0]) for choice in choices):
        raise InputError("--code is for the runs of mlperf-train; copy another program's code into the tree yourself")
    with tree_draft(output) as draft:
        writer = _Writer(output, draft, ruleset, Packed(str(output), rehearsal))
        writer.write(choices, given, given_code)
    return writer.finished(choices)


class _Writer:
    """Writes into `draft` all that `tree` is to gain."""

    def __init__(self, tree: Path, draft: Path, ruleset: str | None, packed: Packed) -> None:
        self._tree, self._draft, self._ruleset, self._packed = tree, draft, ruleset, packed
        self._known = RecordFilter()
        folders = find_folders([tree / "results"]) if is_tree(tree) else []
        groups = (group for folder in folders for group in read_groups(folder) if system_folder(group))
        self._earlier = [(group, result_set(group, ruleset, strict=False)) for group in groups]

    def write(self, choices: list[Choice], given: dict[str, Any] | None, code: Code | None) -> None:
        self._write_mark()
        for choice in choices:
            if os.path.lexists(taken := self._tree / choice.place):
                raise InputError(f"{taken} exists, and is never overwritten; to replace the set, remove that folder")
        for system in dict.fromkeys(choice.system for choice in choices):
            self._write_system([choice for choice in choices if choice.system == system], given)
        for choice in choices:
            self._write_set(choice)
            self._verify(choice, self._write_code(choice, code))

    def finished(self, choices: list[Choice]) -> Packed:
        """List what the whole tree still needs, now that the draft has joined it."""
        packed, tree = self._packed, self._tree
        groups = [group for group, _ in self._earlier]
        groups += (replace(c.runs[0][0], files=Files(), path=tree / c.place, logs=c.logs) for c in choices)
        for group in groups:
            if empty := unfilled_fields(system_fields(group)):
                packed.to_fill[f"systems/{_system_of(group)}.json"] = empty
        packed.to_add += dict.fromkeys(place for group in groups for place in missing_code(group))
        packed.not_copied += self._known.dropped
        results = [result for _, result in self._earlier] + [choice.result for choice in choices]
        rounds = dict.fromkeys(result.rules for result in results if result.rules)
        commands = [["mlperf-score", "check", "--strict", str(tree)]]
        commands[0] += ["--ruleset", self._ruleset] if self._ruleset else []
        commands += (["python", "-m", "mlperf_logging.package_checker", str(tree), r.usage, r.version] for r in rounds)
        packed.commands += map(shlex.join, commands)
        if len(rounds) > 1:
            packed.warnings.append(
                "the sets follow different rulesets, and a round accepts only sets of its own ruleset"
            )
        return packed

    def _write_mark(self) -> None:
        rehearsal = self._packed.rehearsal
        own, other = (REHEARSAL_FILE, PACKED_FILE) if rehearsal else (PACKED_FILE, REHEARSAL_FILE)
        mixed = any((tier_of_runs(group.benchmark) == "official") == rehearsal for group, _ in self._earlier)
        if mixed or (self._tree / other).exists():
            kind = "a submission" if rehearsal else "a rehearsal"
            raise InputError(f"{self._tree} holds {kind}, and the two are never mixed; choose another folder")
        held = self._tree / own
        (self._draft / own).write_bytes(held.read_bytes() if held.exists() else _MARKS[own].encode())

    def _write_system(self, choices: list[Choice], given: dict[str, Any] | None) -> None:
        name, packed = choices[0].system, self._packed
        earlier = [(group, result) for group, result in self._earlier if _system_of(group) == name]
        _require_alike(name, [choice.result for choice in choices] + [result for _, result in earlier])
        place, logs = Path("systems", f"{name}.json"), [self._known.log(log) for each in choices for log in each.logs]
        given = system_fields(choices[0].runs[0][0]) if given is None else given
        if system_file.is_of_rehearsal(given) and not packed.rehearsal:
            given = system_file.typed_in_rehearsal(given, logs)
        exists = os.path.lexists(self._tree / place)
        held = system_file.read_given(self._tree / place) if exists else {}
        typed = {field: value for field, value in held.items() if not is_blank(value)}
        system = system_file.describe_system(logs, given | typed)
        system |= {field: value for field, value in held.items() if system_file.is_unknown_field(field, held)}
        packed.not_copied += (
            f"{field} of {place}" for field in given if field not in held and system_file.is_unknown_field(field, given)
        )

        overruled = (field for field in typed if not is_blank(given.get(field)) and given[field] != typed[field])
        remarks = [f"it keeps its own {field}" for field in overruled]
        remarks += system_file.changes_since([group.logs[0] for group, _ in earlier], logs)
        if packed.rehearsal:
            system["status"] = REHEARSAL_STATUS
        elif any(choice.result.rules and lists_statuses(choice.result.rules) for choice in choices):
            if (status := system_file.current_status(system["status"], logs)) != system["status"]:
                remarks.append(f"the checker rejects the status {shown(system['status'])}; changed it to {status!r}")
            system["status"] = status
        packed.warnings += (f"{place}: {words}" for words in (*remarks, *system_file.contradictions(system, logs)))
        unchanged = exists and system == Files().read_object(self._tree / place)[0]
        content = (self._tree / place).read_bytes() if unchanged else f"{json.dumps(system, indent=2)}\n".encode()
        (self._draft / place).parent.mkdir(exist_ok=True)
        (self._draft / place).write_bytes(content)

    def _write_set(self, choice: Choice) -> None:
        folder, facts = self._draft / choice.place, facts_of(choice.result.benchmark)
        folder.mkdir(parents=True)
        for index, (group, log) in enumerate(choice.runs):
            name, power = f"result_{index}.txt", group.path / "power" / stem_of(log.path.name)
            write_log(self._known.log(log), folder / name, first_round=choice.result.ruleset == "0.6.0")
            if facts and (config := group.configs.get(log.path)):
                write_config(config, folder / f"config_{index}.sh", name, facts.family)
            copy_power_logs(group.files, power, folder / "power" / f"result_{index}", self._known)
        states = (log.value("verified_files") for log in choice.logs)
        if not self._packed.rehearsal and any(
            isinstance(each, dict) and "unverified" in each.values() for each in states
        ):
            words = "some runs' data or weights were official by their names alone, since `prepare` had not read them"
            self._packed.warnings.append(f"{choice.place}: {words}")
        if choice.filed and (waivers := waivers_of(choice.runs[0][0])):
            (folder / WAIVER_FILE).write_text("\n".join(waivers))

    def _write_code(self, choice: Choice, given: Code | None) -> Path | None:
        """Return the place of the code in the tree, or None if the user must add it."""
        facts, code = facts_of(choice.result.benchmark), code_that_ran(choice.logs, given)
        if is_ours(choice.logs[0]) and not (code and code.logs_its_digest):
            outcome = (
                "only their version was compared with --code" if code else "--code DIR copies the code that you name"
            )
            self._packed.warnings.append(f"{choice.place}: these older logs do not prove which code ran; {outcome}")
        if not (facts and code):
            return None
        place = implementations_folder(choice.result.benchmark) / code.name
        if not any((root / place).exists() for root in (self._tree, self._draft)):
            self._packed.not_copied += (f"a secret in {place / name}" for name in code.write(self._draft / place))
        config = next(filter(None, (group.configs.get(log.path) for group, log in choice.runs)), None)
        logs = list(map(self._known.log, choice.logs))
        write_recipe(self._draft / place.with_name(choice.system), facts.family, code, logs, config)
        return place

    def _verify(self, choice: Choice, code: Path | None) -> None:
        """Score the copied logs in their new location, and write the resulting scaling factor."""
        draft, folder = self._draft, self._draft / choice.place
        if choice.filed and choice.result.scaling_source == SCALING_FILE:
            _file_factor(folder, choice.result.scaling_factor)
        [result] = check(folder, ruleset=choice.result.ruleset if choice.result.rules else None, strict=True)
        if result.rules:
            _file_factor(folder, result.scaling_factor)
        for finding in (each for each in result.findings if each.rule not in _LEFT_FOR_THE_USER):
            message = described(finding, result).replace(f"{absolute(draft)}/", "").replace(f"{draft}/", "")
            words = f"{choice.place}: {message}"
            fatal = not result.valid or (result.division == "closed" and finding.rule in _FATAL_WHEN_CLOSED)
            if finding.severity == "error" and fatal:
                raise NoAnswer(f"MLCommons' checker would reject {words}")
            if finding.severity == "error" or finding.rule in ("system-file", "mixed-runs"):
                self._packed.warnings.append(words)
        figures = {name: getattr(result, name) for name in ("benchmark", "ruleset", "minutes", "scaling_factor")}
        sources = [str(log.path) for log in choice.logs]
        left_out = [str(run.file) for run in choice.result.runs if str(run.file) not in sources]
        runs = {"runs": sources, "left_out": left_out, "selection": selection(choice.result) or None}
        self._packed.sets.append({"path": str(choice.place), **figures, **runs, "code": code and str(code)})


def _system_of(group: Group) -> str | None:
    return folder.name if (folder := system_folder(group)) else None


def _require_alike(system: str, results: list[ResultSet]) -> None:
    sizes = {(each.accelerator, each.accelerators) for each in results if each.accelerators and not each.weak_scaling}
    if len(sizes) > 1 or len({each.division for each in results}) > 1:
        what = "accelerators" if len(sizes) > 1 else "division"
        raise NoAnswer(f"the sets of {system} differ in their {what}, so pack them separately, each with its --system")


def _file_factor(folder: Path, factor: float) -> None:
    (folder / SCALING_FILE).write_text(json.dumps({"scaling_factor": factor}) + "\n")
