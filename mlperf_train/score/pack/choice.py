"""Choose the runs to submit for each benchmark on each system."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlperf_train.errors import NoAnswer
from mlperf_train.mllog.records import Log
from mlperf_train.rules.facts import facts_of, tier_of
from mlperf_train.rules.findings import NO_SCORE
from mlperf_train.rules.goals import is_users
from mlperf_train.rules.rulesets import recorded_version
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.hardware import accelerators_of
from mlperf_train.score.inputs.submission import system_fields, system_folder
from mlperf_train.score.pack.known import RecordFilter
from mlperf_train.score.pack.system_file import logged_text
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.selection import choose_runs
from mlperf_train.score.sets import result_set
from mlperf_train.score.text import title

_ONE_SYSTEM = ("host_processor_model_name", "framework")


@dataclass(frozen=True)
class Choice:
    """The runs to submit for one benchmark on one system, each with the group that it came from."""

    system: str
    result: ResultSet
    runs: list[tuple[Group, Log]]
    filed: bool  # Whether a scaling.json or a waiver beside the logs applies to exactly these runs.

    @property
    def place(self) -> Path:
        scaling = ("weak" if self.result.weak_scaling else "strong") * (self.result.usage == "hpc")
        return Path("results", self.system, scaling, self.result.benchmark)

    @property
    def logs(self) -> list[Log]:
        return [log for _, log in self.runs]


def choose(found: Sequence[Group], system_path: Path | None, ruleset: str | None, rehearsal: bool) -> list[Choice]:
    sources: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for group in found:
        _require_tier(group, rehearsal)
        sources[_system_name(group, system_path), group.benchmark].append(group)
    return [_choose(system, groups, ruleset) for (system, _), groups in sources.items()]


def _require_tier(group: Group, rehearsal: bool) -> None:
    if is_users(group.benchmark) or ((facts := facts_of(group.benchmark)) and not facts.ruleset):
        raise NoAnswer(f"{group.path} holds {group.benchmark}, which is not an MLPerf benchmark")
    if log := next((log for log in group.logs if log.interruptions), None):
        raise NoAnswer(f"{log.path} was interrupted and resumed, and only unbroken runs can be packed; run it again")
    if rehearsal == ((tier := tier_of(group.benchmark)) == "official"):
        why = "a rehearsal never holds" if rehearsal else "cannot be submitted; --rehearsal packs them as a trial"
        raise NoAnswer(f"{group.path} holds runs of the {tier} tier ({group.benchmark}), which {why}")


def _system_name(group: Group, system_path: Path | None) -> str:
    """Return a safe folder name. MLCommons' repository checker rejects spaces and a leading dot."""
    folder = system_folder(group)
    logs = (RecordFilter().log(log) for log in group.logs)
    logged = next(filter(None, (logged_text(log, "submission_platform") for log in logs)), "")
    name = system_path.stem if system_path else folder.name if folder else logged
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", name).strip("._")[:100] or "system"


def _choose(system: str, groups: list[Group], ruleset: str | None) -> Choice:
    _require_one_system(groups)
    runs = [(group, log) for group in groups for log in group.logs]
    if not ruleset and len(rounds := sorted(set(filter(None, (recorded_version([log]) for _, log in runs))))) > 1:
        raise NoAnswer(f"the runs of {groups[0].benchmark} log for {' and '.join(rounds)}; choose one with --ruleset")
    configs = {path: config for group in groups for path, config in group.configs.items()}
    pooled = replace(groups[0], logs=[log for _, log in runs], configs=configs)
    result = result_set(pooled, ruleset, strict=False)
    errors = [each for each in result.findings if each.effect == NO_SCORE]
    if errors or not result.valid:
        others = f" and {len(groups) - 1} more folder(s)" * (len(groups) > 1)
        raise NoAnswer(f"{title(result)}{others} has no valid score: {'; '.join(each.message for each in errors[:1])}")
    judged = choose_runs(result.runs, result.benchmark, result.required_runs or 0, bool(result.weak_scaling)).judged
    files = {run.file for run in judged}
    chosen = [(group, log) for group, log in runs if log.path in files]
    return Choice(system, result, chosen, filed=len(groups) == 1)


def _require_one_system(groups: list[Group]) -> None:
    def identity(group: Group) -> tuple[object, ...]:
        folder, system = system_folder(group), system_fields(group)
        stated = (str(system.get(name) or "") for name in _ONE_SYSTEM)
        return folder and folder.name, *accelerators_of(group.logs[0], system), *stated

    for values in zip(*map(identity, groups), strict=True):
        if len(known := {value: group for value, group in zip(values, groups, strict=True) if value}) > 1:
            found = " and ".join(f"{group.path} ({value})" for value, group in list(known.items())[:2])
            raise NoAnswer(f"{found} ran on different systems, so pack them separately")
