"""Score a group of logs by time to train, and collect its findings."""

from dataclasses import replace
from statistics import fmean

from mlperf_train.mllog.records import is_number
from mlperf_train.rules.findings import Finding, as_left_out
from mlperf_train.rules.goals import runs_needed
from mlperf_train.rules.rulesets import Ruleset, recorded_version
from mlperf_train.rules.seeds import check_seeds, copied_runs, shared_seeds
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.inputs.hardware import nodes_of
from mlperf_train.score.inputs.submission import Submission, read_submission, system_fields
from mlperf_train.score.results import ResultSet, WeakScaling
from mlperf_train.score.scoring.energy import add_device_energy, add_energy, mean_joules
from mlperf_train.score.scoring.mixtures import mixed_runs
from mlperf_train.score.scoring.runs import Run, judge_run, scored_minutes, with_standing
from mlperf_train.score.scoring.scaling import convergence_findings, convergence_of, scaling_factor
from mlperf_train.score.scoring.selection import can_be_scored, choose_runs, estimate, good_runs


def score_group(group: Group, ruleset: Ruleset | None, strict: bool) -> ResultSet:
    """Score one set. `ruleset` is None for runs of the mini or custom tier."""
    submission, benchmark = read_submission(group, ruleset), group.benchmark
    system = system_fields(group) if strict else {}
    runs = [judge_run(log, benchmark, ruleset, strict, nodes_of(log, system)) for log in group.logs]
    invalid = {run.file for run in runs if not run.compliant} - {run.file for run in good_runs(runs)}
    findings = list(mixed_runs(group, invalid if ruleset and good_runs(runs) else ()))
    findings += _independence_findings(group, ruleset, submission) + submission.findings + group.skipped_findings
    scorable = can_be_scored(runs, findings)

    required = runs_needed(group.logs, benchmark)
    choice = choose_runs(runs, benchmark, required, submission.weak_scaling)
    if scorable:
        runs = [with_standing(run, choice.standings.get(run.file)) for run in runs]
    runs, power_findings = add_energy(group, runs)
    runs, sensor_findings = add_device_energy(group, runs)
    counted = [run for run in runs if run.counted]
    findings += choice.shortfall + power_findings + sensor_findings

    convergence = convergence_of(choice.judged, group.logs, ruleset, benchmark) if ruleset and counted else None
    factor, source, disagreement = scaling_factor(convergence, ruleset, submission)
    if counted:
        findings += disagreement
        if ruleset and submission.division == "closed":
            findings += convergence_findings(convergence, ruleset, benchmark)

    runs = [run.changed(findings=_adjusted(run.findings, submission)) if run.findings else run for run in runs]
    return ResultSet(
        group.path,
        benchmark,
        runs,
        findings=[finding for run in runs for finding in run.findings] + _adjusted(findings, submission),
        ruleset=ruleset.version if ruleset else recorded_version(group.logs),
        division=submission.division,
        required_runs=required,
        minutes_unscaled=raw_score(counted, submission.weak_scaling) if counted else None,
        scaling_factor=factor,
        scaling_source=source,
        estimate_minutes=estimate(runs) if scorable and not choice.judged and not submission.weak_scaling else None,
        energy_joules=mean_joules([run.energy_joules for run in counted], factor),
        device_energy_joules=mean_joules([run.device_energy_joules for run in counted], factor),
        convergence=convergence,
        weak_scaling=_weak_scaling(group, counted) if counted and submission.weak_scaling else None,
        windows=choice.windows if scorable else [],
    )


def _independence_findings(group: Group, ruleset: Ruleset | None, submission: Submission) -> list[Finding]:
    if copies := list(copied_runs(group.logs)):
        return copies
    ours = ruleset is None or recorded_version(group.logs) is not None
    seed_rule_applies = ruleset is not None and ruleset.round >= (1, 0) and submission.division == "closed"
    shared = list(shared_seeds(group.logs, fatal=ours)) if ours or not seed_rule_applies else []
    return shared or (list(check_seeds(group.logs)) if seed_rule_applies else [])


def raw_score(counted: list[Run], weak_scaling: bool) -> float:
    if not weak_scaling:
        return fmean(map(scored_minutes, counted))
    first_ms = min(run.start_ms or 0 for run in counted)
    return max(((run.start_ms or 0) - first_ms) / 60_000 + scored_minutes(run) for run in counted)


def _weak_scaling(group: Group, counted: list[Run]) -> WeakScaling:
    log = next(log for log in group.logs if log.path == counted[0].file)
    nodes, each = log.value("number_of_nodes"), log.value("accelerators_per_node")
    return WeakScaling(len(counted), nodes * max(each, 1) if is_number(nodes) and is_number(each) else None)


def _adjusted(findings: list[Finding], submission: Submission) -> list[Finding]:
    """Apply the submission's waivers. Under weak scaling, a failed run is left out rather than counted as slowest."""
    findings = as_left_out(findings) if submission.weak_scaling else findings
    waived, why = submission.waived_rules, "; package_checker_params waives this check"
    return [replace(f, severity="warning", message=f.message + why) if f.rule in waived else f for f in findings]
