"""Score and check every result set under some paths, each by its own rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.rules.facts import facts_of, tier_of
from mlperf_train.rules.findings import NO_SCORE, Finding, error, shown, warning
from mlperf_train.rules.goals import is_users, stated_goals
from mlperf_train.rules.integrity import check_integrity
from mlperf_train.rules.rulesets import Ruleset, parse_version, ruleset_by_date, rulesets_of, stated_ruleset
from mlperf_train.score.inputs.discovery import Folder, Group, find_folders, read_groups
from mlperf_train.score.inputs.files import absolute
from mlperf_train.score.inputs.skipped import skip
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.mixtures import mixed_runs
from mlperf_train.score.scoring.runs import Run, judge_run, time_run
from mlperf_train.score.scoring.selection import good_runs
from mlperf_train.score.scoring.summary import with_breakdown
from mlperf_train.score.scoring.throughput import score_throughput
from mlperf_train.score.scoring.time_to_train import score_group


def score(
    *paths: str | PathLike[str], ruleset: str | None = None, target: float | Mapping[str, float] | None = None
) -> list[ResultSet]:
    """Return one set for each benchmark in each folder. Raise `InputError` if a path is unreadable or none has runs.

    `target` times the runs to another quality. It is a number, or a number for each name of a benchmark or metric.
    """
    if target is None:
        return check(*paths, ruleset=ruleset)
    from mlperf_train.score.targets import scored_to  # Plain scoring needs none of it.

    version = None if ruleset is None else parse_version(ruleset)
    groups = groups_under(list(map(Path, paths)))
    return list(scored_to(target, ((_scored(group, version, strict=False), group) for group in groups)))


def check(*paths: str | PathLike[str], ruleset: str | None = None, strict: bool = False) -> list[ResultSet]:
    """Do as `score` does; each set's `passed` is the verdict. `strict` adds the rules that MLCommons' checker skips."""
    version = None if ruleset is None else parse_version(ruleset)
    return list(map(partial(result_set, version=version, strict=strict), groups_under(list(map(Path, paths)))))


def score_so_far(*logs: Path) -> list[ResultSet]:
    """Score the logs for the summary after training. Too few runs are only a note, since the user chose the number."""

    def noted(result: ResultSet) -> list[Finding]:
        short = len(result.runs) < (result.required_runs or 0)
        return [replace(f, severity="note") if short and f.rule == "run-count" else f for f in result.findings]

    return [replace(result, findings=noted(result)) for result in score(*logs)]


def groups_under(paths: Sequence[Path]) -> Iterator[Group]:
    return groups_in(find_folders(paths), paths)


def groups_in(folders: Sequence[Folder], paths: Sequence[Path], required: bool = True) -> Iterator[Group]:
    """Yield the groups one by one, so that only one folder's records need to be in memory."""
    any_record = False
    skipped: dict[Path, str] = {}
    for folder in folders:
        for group in read_groups(folder):
            any_record = any_record or any(log.records or log.damage for log in group.logs)
            skipped |= group.skipped
            yield group
            del group  # Free its records before the next folder is read.
    if not any_record:
        for path, reason in skipped.items():  # Their sets are never printed, so report them here.
            skip(path, reason)
        if required:
            from mlperf_train.score.report.inputs import explanation  # Plain logs need none of it.

            where = ", ".join(map(str, paths))
            raise InputError(explanation(folders) or f"no :::MLLOG record of a run can be read in {where}")


def result_set(group: Group, version: str | None, strict: bool) -> ResultSet:
    result = with_breakdown(_scored(group, version, strict), group)
    if group.submitter_folder is None:
        return result
    from mlperf_train.score.pack.completeness import with_tree_findings  # Plain logs need none of it.

    return with_tree_findings(result, group, strict)


def _scored(group: Group, version: str | None, strict: bool) -> ResultSet:
    if (facts := facts_of(group.benchmark)) and not facts.has_target:
        return score_throughput(group, facts, strict)
    if facts and tier_of(group.benchmark) != "official":
        return score_group(group, None, strict)
    scoring = (log for log in group.logs if log.first("scoring"))
    if is_users(group.benchmark) and any(log.value("submission_benchmark") == group.benchmark for log in scoring):
        goals = stated_goals(group.logs, group.benchmark)
        return replace(score_group(group, None, strict), ruleset=None, division=None, goals=goals)
    if not (rulesets := rulesets_of(group.benchmark)):
        named = any(log.first("submission_benchmark") for log in group.logs)
        found = f"submission_benchmark is {shown(group.benchmark)}" if named else "no run logs submission_benchmark"
        wanted = "a benchmark of MLPerf Training, MLPerf HPC or mlperf-train, or a name with a scoring record"
        return _without_rules(group, f"{found}; expected {wanted}")
    place = group.submitter_folder or absolute(group.path)
    stated = stated_ruleset(group.benchmark, group.logs, place, version)
    ruleset, reason = stated or ruleset_by_date(rulesets, group.logs)
    if ruleset in rulesets:
        result = score_group(group, ruleset, strict)
        if not stated:
            result.findings.extend(_suggest_earlier_ruleset(group, result.runs, rulesets[: rulesets.index(ruleset)]))
    else:
        remedy = f"--ruleset can name one of {', '.join(each.version for each in rulesets)}"
        result = _without_rules(group, f"ruleset {ruleset.version} ({reason}) lacks {group.benchmark}; {remedy}")
    return replace(result, usage=ruleset.usage, ruleset=ruleset.version, ruleset_reason=reason)


def _without_rules(group: Group, message: str) -> ResultSet:
    places = ((log.path, record.line) for log in group.logs if (record := log.first("submission_benchmark")))
    file, line = next(places, (None, None))
    damage = [finding for log in group.logs for finding in check_integrity(log) if finding.rule == "damaged-record"]
    findings = [*damage, error("benchmark", file, line, message, NO_SCORE), *mixed_runs(group), *group.skipped_findings]
    return ResultSet(group.path, group.benchmark, [time_run(log) for log in group.logs], findings)


def _suggest_earlier_ruleset(group: Group, runs: list[Run], earlier: list[Ruleset]) -> Iterator[Finding]:
    """Suggest an earlier ruleset that a run satisfies. Old code may run at any date, but old rules check less."""
    finished = [log for log, run in zip(group.logs, runs, strict=True) if run.converged]
    if finished and not good_runs(runs):
        for ruleset in reversed(earlier):
            if judge_run(finished[0], group.benchmark, ruleset, strict=False).compliant:
                hint = f"if it is from that round, give --ruleset {ruleset.version}"
                yield warning("ruleset", finished[0].path, None, f"this run follows the rules of {ruleset}; {hint}")
                return
