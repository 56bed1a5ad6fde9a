"""Write a submission tree from folders of runs. `Packed` has the fields of `pack --json`."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError, NoAnswer
from mlperf_train.host.writing import new_folder
from mlperf_train.mllog.records import Log
from mlperf_train.rules.facts import facts_of, tier_of
from mlperf_train.rules.findings import NO_SCORE, shown
from mlperf_train.rules.systems import lists_statuses
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.files import absolute
from mlperf_train.score.inputs.hardware import accelerators_of
from mlperf_train.score.inputs.log_files import stem_of
from mlperf_train.score.inputs.submission import SCALING_FILE, WAIVER_FILE, system_fields, system_folder, waivers_of
from mlperf_train.score.pack import system_file
from mlperf_train.score.pack.copies import copy_power_logs, write_config, write_log
from mlperf_train.score.pack.known import RecordFilter
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.selection import choose_runs
from mlperf_train.score.sets import check, groups_under, result_set
from mlperf_train.score.text import described, selection, title

# The package checker tolerates any other error in a single run.
_FATAL_WHEN_CLOSED = ("convergence", "seed", "damaged-record")
_ONE_SYSTEM = ("host_processor_model_name", "framework")


@dataclass
class Packed:
    path: str
    sets: list[dict[str, Any]] = field(default_factory=list)
    to_fill: dict[str, list[str]] = field(default_factory=dict)  # The empty fields of each file.
    to_add: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    not_copied: list[str] = field(default_factory=list)  # The names of keys and fields.


@dataclass(frozen=True)
class _Choice:
    """The runs to submit for one benchmark on one system, each with the group that it came from."""

    system: str
    result: ResultSet
    runs: list[tuple[Group, Log]]
    filed: bool  # Whether a scaling.json or a waiver beside the logs applies to exactly these runs.

    @property
    def place(self) -> Path:
        scaling = ("weak" if self.result.weak_scaling else "strong") * (self.result.usage == "hpc")
        return Path("results", self.system, scaling, self.result.benchmark)


def pack(paths: Sequence[Path], output: Path, system_path: Path | None, ruleset: str | None) -> Packed:
    found = list(groups_under(paths))
    inputs = (*paths, *(group.path for group in found))
    if inside := next((path for path in inputs if output.resolve().is_relative_to(path.resolve())), None):
        raise InputError(f"{output} lies in {inside}, which would then hold each run twice; choose another folder")
    given = system_file.read_given(system_path) if system_path else None
    packed, known = Packed(str(output)), RecordFilter()
    with new_folder(output) as tree:
        sources: dict[tuple[str, str], list[Group]] = defaultdict(list)
        for group in found:
            sources[_system_name(group, system_path), _submittable(group)].append(group)
        choices = [_choose(system, groups, ruleset) for (system, _), groups in sources.items()]
        for system in dict.fromkeys(choice.system for choice in choices):
            _write_system([choice for choice in choices if choice.system == system], given, tree, packed, known)
        for choice in choices:
            _write_set(choice, tree, packed, known)
            _verify(choice, tree, packed)
    packed.not_copied += known.dropped
    for usage, version in dict.fromkeys((choice.result.usage, choice.result.ruleset) for choice in choices):
        checker = ["python", "-m", "mlperf_logging.package_checker", str(output), str(usage), str(version)]
        packed.commands.append(shlex.join(checker))
    if len(packed.commands) > 1:
        packed.warnings.append("the sets follow different rulesets, and a round accepts only sets of its own ruleset")
    return packed


def _submittable(group: Group) -> str:
    if (tier := tier_of(group.benchmark)) != "official":
        raise NoAnswer(f"{group.path} holds runs of the {tier} tier ({group.benchmark}), which cannot be submitted")
    if (facts := facts_of(group.benchmark)) and not facts.ruleset:
        raise NoAnswer(f"{group.path} holds {group.benchmark}, which is not an MLPerf benchmark")
    return group.benchmark


def _system_name(group: Group, system_path: Path | None) -> str:
    """Return a safe folder name. MLCommons' repository checker rejects spaces and a leading dot."""
    folder = system_folder(group)
    logs = (RecordFilter().log(log) for log in group.logs)
    logged = next(filter(None, (system_file.logged_text(log, "submission_platform") for log in logs)), "")
    name = system_path.stem if system_path else folder.name if folder else logged
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", name).strip("._")[:100] or "system"


def _choose(system: str, groups: list[Group], ruleset: str | None) -> _Choice:
    _require_one_system(groups)
    runs = [(group, log) for group in groups for log in group.logs]
    configs = {path: config for group in groups for path, config in group.configs.items()}
    pooled = replace(groups[0], logs=[log for _, log in runs], configs=configs)
    result = result_set(pooled, ruleset, strict=False)
    errors = [each for each in result.findings if each.effect == NO_SCORE]
    if errors or not result.valid:
        others = f" and {len(groups) - 1} more folder(s)" * (len(groups) > 1)
        raise NoAnswer(f"{title(result)}{others} has no valid score: {'; '.join(each.message for each in errors[:1])}")
    files = {run.file for run in choose_runs(result.runs, result.benchmark, bool(result.weak_scaling)).judged}
    chosen = [(group, log) for group, log in runs if log.path in files]
    return _Choice(system, result, chosen, filed=len(groups) == 1)


def _require_one_system(groups: list[Group]) -> None:
    def identity(group: Group) -> tuple[object, ...]:
        folder, system = system_folder(group), system_fields(group)
        stated = (str(system.get(name) or "") for name in _ONE_SYSTEM)
        return folder and folder.name, *accelerators_of(group.logs[0], system), *stated

    for values in zip(*map(identity, groups), strict=True):
        if len(known := {value: group for value, group in zip(values, groups, strict=True) if value}) > 1:
            found = " and ".join(f"{group.path} ({value})" for value, group in list(known.items())[:2])
            raise NoAnswer(f"{found} ran on different systems, so pack them separately")


def _write_system(
    choices: list[_Choice], given: dict[str, Any] | None, tree: Path, packed: Packed, known: RecordFilter
) -> None:
    runs, place = [run for choice in choices for run in choice.runs], Path("systems", f"{choices[0].system}.json")
    sizes = {(each.result.accelerator, each.result.accelerators) for each in choices if not each.result.weak_scaling}
    if len(sizes) > 1 or len({choice.result.division for choice in choices}) > 1:
        what = "accelerators" if len(sizes) > 1 else "division"
        raise NoAnswer(f"the sets of {choices[0].system} differ in their {what}, so pack them separately")
    logs = [known.log(log) for _, log in runs]
    given = system_fields(runs[0][0]) if given is None else given
    system = system_file.describe_system(logs, given)
    packed.not_copied += (f"{name} of {place}" for name in given if system_file.is_unknown_field(name, given))
    spelling_matters = any(choice.result.rules and lists_statuses(choice.result.rules) for choice in choices)
    if spelling_matters and (status := system_file.current_status(system["status"], logs)) != system["status"]:
        change = f"the checker rejects the status {shown(system['status'])}; changed it to {status!r}"
        packed.warnings.append(f"{place}: {change}")
        system["status"] = status
    packed.warnings += (f"{place}: {words}" for words in system_file.contradictions(system, logs))
    (tree / place).parent.mkdir(exist_ok=True)
    (tree / place).write_text(json.dumps(system, indent=2) + "\n")
    if empty := system_file.unfilled_fields(system):
        packed.to_fill[str(place)] = empty


def _write_set(choice: _Choice, tree: Path, packed: Packed, known: RecordFilter) -> None:
    folder, facts = tree / choice.place, facts_of(choice.result.benchmark)
    folder.mkdir(parents=True)
    for index, (group, log) in enumerate(choice.runs):
        name, power = f"result_{index}.txt", group.path / "power" / stem_of(log.path.name)
        write_log(known.log(log), folder / name, first_round=choice.result.ruleset == "0.6.0")
        if facts and (config := group.configs.get(log.path)):
            write_config(config, folder / f"config_{index}.sh", name, facts.family)
        copy_power_logs(group.files, power, folder / "power" / f"result_{index}", known)
    if choice.filed and (waivers := waivers_of(choice.runs[0][0])):
        (folder / WAIVER_FILE).write_text("\n".join(waivers))
    if (code := f"benchmarks/{choice.result.benchmark}/implementations/") not in packed.to_add:
        packed.to_add.append(code)


def _verify(choice: _Choice, tree: Path, packed: Packed) -> None:
    """Score the copied logs in their new location, and write the resulting scaling factor."""
    folder = tree / choice.place
    if choice.filed and choice.result.scaling_source == SCALING_FILE:
        _file_factor(folder, choice.result.scaling_factor)
    [result] = check(folder, ruleset=choice.result.ruleset)
    _file_factor(folder, result.scaling_factor)
    for finding in result.findings:
        message = described(finding, result).replace(f"{absolute(tree)}/", "").replace(f"{tree}/", "")
        words = f"{choice.place}: {message}"
        fatal = not result.valid or (result.division == "closed" and finding.rule in _FATAL_WHEN_CLOSED)
        if finding.severity == "error" and fatal:
            raise NoAnswer(f"MLCommons' checker would reject {words}")
        if finding.severity == "error" or finding.rule in ("system-file", "mixed-runs"):
            packed.warnings.append(words)
    figures = {name: getattr(result, name) for name in ("benchmark", "ruleset", "minutes", "scaling_factor")}
    sources = [str(log.path) for _, log in choice.runs]
    left_out = [str(run.file) for run in choice.result.runs if str(run.file) not in sources]
    runs = {"runs": sources, "left_out": left_out, "selection": selection(choice.result) or None}
    packed.sets.append({"path": str(choice.place), **figures, **runs})


def _file_factor(folder: Path, factor: float) -> None:
    (folder / SCALING_FILE).write_text(json.dumps({"scaling_factor": factor}) + "\n")
