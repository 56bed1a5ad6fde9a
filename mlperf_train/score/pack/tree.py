"""From folders of runs to a submission tree. The fields of `Packed` are those of `pack --json`."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError, NoAnswer
from mlperf_train.mllog.records import Log
from mlperf_train.rules.facts import facts_of, tier_of
from mlperf_train.rules.findings import NO_SCORE, shown
from mlperf_train.rules.systems import lists_statuses
from mlperf_train.score.accelerators import accelerators_of
from mlperf_train.score.discovery import Group, stem_of
from mlperf_train.score.files import absolute
from mlperf_train.score.pack.copies import copy_config, copy_log, copy_power_logs
from mlperf_train.score.pack.system_file import (
    contradictions,
    describe_system,
    left_for_a_person,
    logged_text,
    present_status,
    read_given,
)
from mlperf_train.score.results import ResultSet
from mlperf_train.score.selection import choose_runs, mixed_runs
from mlperf_train.score.sets import check, groups_under, result_set
from mlperf_train.score.submission import WAIVER_FILE, system_fields, system_folder, waivers_of
from mlperf_train.score.text import described, title
from mlperf_train.score.writing import new_tree

# The package checker lets any other fault of one run pass.
_FATAL_WHEN_CLOSED = ("convergence", "seed", "damaged-record")
_ONE_SYSTEM = ("devices",)


@dataclass
class Packed:
    path: str
    sets: list[dict[str, Any]] = field(default_factory=list)
    to_fill: dict[str, list[str]] = field(default_factory=dict)  # A file, and its empty fields.
    to_add: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Choice:
    """The runs of one benchmark on one system that the rules submit, each with the folder that it came from."""

    system: str
    result: ResultSet
    runs: list[tuple[Group, Log]]
    filed: bool  # Whether a scaling.json or a waiver beside the logs was made for just these runs.

    @property
    def place(self) -> Path:
        scaling = ("weak" if self.result.weak_scaling else "strong") * (self.result.usage == "hpc")
        return Path("results", self.system, scaling, self.result.benchmark)


def pack(paths: Sequence[Path], output: Path, system_file: Path | None, ruleset: str | None) -> Packed:
    found = list(groups_under(paths))
    inputs = (*paths, *(group.path for group in found))
    if inside := next((path for path in inputs if output.resolve().is_relative_to(path.resolve())), None):
        raise InputError(f"{output} lies in {inside}, whose runs would then be there twice; choose another folder")
    given = read_given(system_file) if system_file else None
    packed = Packed(str(output))
    with new_tree(output) as tree:
        sources: dict[tuple[str, str], list[Group]] = defaultdict(list)
        for group in found:
            sources[_system_name(group, system_file), _submittable(group)].append(group)
        choices = [_choose(system, groups, ruleset) for (system, _), groups in sources.items()]
        for system in dict.fromkeys(choice.system for choice in choices):
            _write_system([choice for choice in choices if choice.system == system], given, tree, packed)
        for choice in choices:
            _write_set(choice, tree, packed)
            _verify(choice, tree, packed)
    for usage, version in dict.fromkeys((choice.result.usage, choice.result.ruleset) for choice in choices):
        checker = ["python", "-m", "mlperf_logging.package_checker", str(output), str(usage), str(version)]
        packed.commands.append(shlex.join(checker))
    if len(packed.commands) > 1:
        packed.warnings.append("the sets follow different rulesets, and a round takes only those of its own")
    return packed


def _submittable(group: Group) -> str:
    if (tier := tier_of(group.benchmark)) != "official":
        raise NoAnswer(f"{group.path} holds runs of the {tier} tier ({group.benchmark}), which cannot be submitted")
    if (facts := facts_of(group.benchmark)) and not facts.ruleset:
        raise NoAnswer(f"{group.path} holds {group.benchmark}, which is not an MLPerf benchmark")
    return group.benchmark


def _system_name(group: Group, system_file: Path | None) -> str:
    """MLCommons' checker of repositories refuses spaces and a leading dot."""
    folder = system_folder(group)
    logged = next(filter(None, (logged_text(log, "submission_platform") for log in group.logs)), "")
    name = system_file.stem if system_file else folder.name if folder else logged
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", name).strip("._")[:100] or "system"


def _choose(system: str, groups: list[Group], ruleset: str | None) -> _Choice:
    _refuse_several_machines(groups)
    runs = [(group, log) for group in groups for log in group.logs]
    result = result_set(replace(groups[0], logs=[log for _, log in runs]), ruleset, strict=False)
    faults = [
        each
        for each in (*result.findings, *mixed_runs([log for _, log in runs], _ONE_SYSTEM))
        if each.effect == NO_SCORE
    ]
    if faults or not result.valid:
        others = f" and {len(groups) - 1} more folder(s)" * (len(groups) > 1)
        raise NoAnswer(f"{title(result)}{others} has no valid score: {'; '.join(each.message for each in faults[:1])}")
    files = {run.file for run in choose_runs(result.runs, result.benchmark, bool(result.weak_scaling))[0]}
    chosen = [(group, log) for group, log in runs if log.path in files]
    return _Choice(system, result, chosen, filed=len(groups) == 1)


def _refuse_several_machines(groups: list[Group]) -> None:
    def marks(group: Group) -> tuple[object, ...]:
        folder = system_folder(group)
        return folder and folder.name, *accelerators_of(group.logs[0], system_fields(group))

    for values in zip(*map(marks, groups), strict=True):
        if len(known := {value: group for value, group in zip(values, groups, strict=True) if value}) > 1:
            found = " and ".join(f"{group.path} ({value})" for value, group in list(known.items())[:2])
            raise NoAnswer(f"{found} ran on different systems, so pack them apart")


def _write_system(choices: list[_Choice], given: dict[str, Any] | None, tree: Path, packed: Packed) -> None:
    runs, place = [run for choice in choices for run in choice.runs], Path("systems", f"{choices[0].system}.json")
    sizes = {(each.result.accelerator, each.result.accelerators) for each in choices if not each.result.weak_scaling}
    if len(sizes) > 1 or len({choice.result.division for choice in choices}) > 1:
        what = "accelerators" if len(sizes) > 1 else "division"
        raise NoAnswer(f"the sets of {choices[0].system} differ in their {what}, so pack them apart")
    logs = [log for _, log in runs]
    system = describe_system(logs, system_fields(runs[0][0]) if given is None else given)
    spelling_matters = any(choice.result.rules and lists_statuses(choice.result.rules) for choice in choices)
    if spelling_matters and (status := present_status(system["status"], logs)) != system["status"]:
        packed.warnings.append(
            f"{place}: the checker refuses the status {shown(system['status'])}; it is now {status!r}"
        )
        system["status"] = status
    packed.warnings += (f"{place}: {words}" for words in contradictions(system, logs))
    (tree / place).parent.mkdir(exist_ok=True)
    (tree / place).write_text(json.dumps(system, indent=2) + "\n")
    if empty := left_for_a_person(system):
        packed.to_fill[str(place)] = empty


def _write_set(choice: _Choice, tree: Path, packed: Packed) -> None:
    folder, facts = tree / choice.place, facts_of(choice.result.benchmark)
    folder.mkdir(parents=True)
    logs = [log for _, log in choice.runs]
    keys = ("submission_platform", *dict.fromkeys(r.key for r in logs[0].records if r.key.startswith("opt_")))
    unlike = (each for each in mixed_runs(logs, keys) if each.effect == NO_SCORE)
    packed.warnings += (f"{choice.place}: {each.message}" for each in unlike)
    for index, (group, log) in enumerate(choice.runs):
        name, stem = f"result_{index}.txt", stem_of(log.path.name)
        if removed := copy_log(group.files, log.path, folder / name):
            words = f"shows {removed} password(s) or token(s), which the copy has as REMOVED; read it for others"
            packed.warnings.append(f"{log.path} {words}")
        if facts and (config := group.files.find(group.path, f"config_{stem.removeprefix('result_')}.sh")):
            copy_config(group.files, config, folder / f"config_{index}.sh", name, facts.family)
        copy_power_logs(group.files, group.path / "power" / stem, folder / "power" / f"result_{index}")
    if choice.filed and (waivers := waivers_of(choice.runs[0][0])):
        (folder / WAIVER_FILE).write_text("\n".join(waivers))
    if (code := f"benchmarks/{choice.result.benchmark}/implementations/") not in packed.to_add:
        packed.to_add.append(code)


def _verify(choice: _Choice, tree: Path, packed: Packed) -> None:
    """Score the copies where they now lie, and file the factor that they get there."""
    folder = tree / choice.place
    if choice.filed and choice.result.scaling_source == "scaling.json":
        _file_factor(folder, choice.result.scaling_factor)
    [result] = check(folder, ruleset=choice.result.ruleset)
    _file_factor(folder, result.scaling_factor)
    for finding in result.findings:
        words = f"{choice.place}: {described(finding, result)}".replace(f"{absolute(tree)}/", "").replace(
            f"{tree}/", ""
        )
        fatal = not result.valid or (result.division == "closed" and finding.rule in _FATAL_WHEN_CLOSED)
        if finding.severity == "error" and fatal:
            raise NoAnswer(f"MLCommons' checker would refuse {words}")
        if finding.severity == "error" or finding.rule == "system-file":
            packed.warnings.append(words)
    figures = {name: getattr(result, name) for name in ("benchmark", "ruleset", "minutes", "scaling_factor")}
    sources = [str(log.path) for _, log in choice.runs]
    left_out = [str(run.file) for run in choice.result.runs if str(run.file) not in sources]
    packed.sets.append({"path": str(choice.place), **figures, "runs": sources, "left_out": left_out})


def _file_factor(folder: Path, factor: float) -> None:
    (folder / "scaling.json").write_text(json.dumps({"scaling_factor": factor}) + "\n")


def as_lines(packed: Packed) -> Iterator[str]:
    yield f"wrote {packed.path}"
    for each in packed.sets:
        runs = f"{len(each['runs'])} runs" + f" of {len(each['runs'] + each['left_out'])}" * bool(each["left_out"])
        yield f"  {each['path']}: {each['minutes']:.3f} min, from {runs}"
    yield from (f"warning: {warning}" for warning in packed.warnings)
    yield "left for you:"
    yield from (f"  fill in {path}: {', '.join(fields)}" for path, fields in packed.to_fill.items())
    yield from (f"  add the code and a README under {folder}" for folder in packed.to_add)
    yield from (f"  run {command}" for command in packed.commands)
