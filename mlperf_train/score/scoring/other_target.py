"""Time logged runs to another quality than their own target. The result is never official."""

from collections.abc import Sequence
from dataclasses import replace

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.findings import NO_SCORE, SLOWEST, Finding, error, warning
from mlperf_train.rules.goals import Goal, is_users
from mlperf_train.rules.integrity import check_integrity, check_interruptions
from mlperf_train.rules.qualities import Evaluation, is_evaluated_offline, metrics_of, qualities_of
from mlperf_train.rules.rulesets import is_ours
from mlperf_train.rules.samples import Positions, positions_of
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.mixtures import mixed_runs
from mlperf_train.score.scoring.runs import Run, time_run, with_standing
from mlperf_train.score.scoring.selection import can_be_scored, choose_runs, estimate
from mlperf_train.score.scoring.summary import with_breakdown
from mlperf_train.score.scoring.time_to_train import raw_score

_STILL_APPLY = ("repeated-run", "skipped-file")
_OWN_TARGETS = ("quality_target", "quality_targets")


def score_to(goals: list[Goal], result: ResultSet, group: Group) -> ResultSet:
    """Score each run as if it had stopped at `goals`. `result` is the group's usual score."""
    pairs = [_stopped_at(goals, run, log, result) for run, log in zip(result.runs, group.logs, strict=True)]
    runs, group = [run for run, _ in pairs], replace(group, logs=[log for _, log in pairs])
    findings = [*mixed_runs(group), *(finding for finding in result.findings if finding.rule in _STILL_APPLY)]
    required, weak_scaling = result.required_runs or 1, bool(result.weak_scaling)
    choice, scorable = choose_runs(runs, group.benchmark, required, weak_scaling), can_be_scored(runs, findings)
    if scorable:
        runs = [with_standing(run, choice.standings.get(run.file)) for run in runs]
    counted = [run for run in runs if run.counted]
    scored = ResultSet(
        group.path,
        group.benchmark,
        runs,
        findings=[finding for run in runs for finding in run.findings] + findings + choice.shortfall,
        usage=result.usage,
        ruleset=result.ruleset,
        required_runs=required,
        minutes_unscaled=raw_score(counted, weak_scaling) if counted else None,
        estimate_minutes=estimate(runs) if scorable and not choice.judged and not weak_scaling else None,
        weak_scaling=replace(result.weak_scaling, models=len(counted)) if result.weak_scaling and counted else None,
        windows=choice.windows if scorable else [],
        goals=goals,
        other_target=True,
    )
    return with_breakdown(scored, group)


def without_direction(result: ResultSet, group: Group) -> ResultSet:
    message = "no scoring record says whether a higher quality is better; expected one, for another target"
    runs = [time_run(log).changed(minutes=None) for log in group.logs]
    findings = [error("scoring", None, None, message, NO_SCORE)]
    return ResultSet(group.path, group.benchmark, runs, findings, other_target=True)


def _stopped_at(goals: list[Goal], usual: Run, log: Log, result: ResultSet) -> tuple[Run, Log]:
    """Return the run, and its log up to the first evaluation that meets every goal."""
    positions, offline = positions_of(log, result.benchmark, result.rules), is_evaluated_offline(log, result.benchmark)
    metrics = list(metrics_of(result.benchmark, [log])) or [goals[0].metric]
    found = list(qualities_of(log, metrics, positions.field))
    good = [each.record for each in found if all(_meets(each, goal, result.benchmark) for goal in goals)]
    times = [_saved_ms(record, usual, log, positions) if offline else record.time_ms for record in good]
    log = replace(log, records=[record for record in log.records if record.key not in _OWN_TARGETS])
    if not (timed := [(time, record) for time, record in zip(times, good, strict=True) if time is not None]):
        words = "the log does not say when its good checkpoint was saved" if good else _best(found, goals)
        missed = warning("not-converged", log.path, None, words, SLOWEST)
        return _judged(log, [missed], status="missed", minutes=None), log
    time_ms, reached = min(timed, key=lambda pair: pair[0])
    earlier = (r for r in log.records if (r.time_ms <= time_ms if offline else r.line <= reached.line))
    kept = [record for record in earlier if record.key != "run_stop"] + [reached] * offline
    log = replace(
        log,
        records=[*kept, Record(reached.line, time_ms, "run_stop", None, {"status": "success"})],
        damage=[each for each in log.damage if each.line <= reached.line],
        interruptions=[each for each in log.interruptions if each.line <= reached.line],
    )
    findings = []
    if offline and not _closing_block(reached, log, positions):
        words = "checkpoints were evaluated after training, so the time is estimated from the position"
        findings.append(warning("target", log.path, reached.line, words))
    if not log.first("run_start"):
        findings.append(error("missing-key", log.path, None, "the run has no time; expected a run_start record"))
    position = reached.metadata.get(positions.field)
    return _judged(log, findings, to_converge=position if is_number(position) else None), log


def _judged(log: Log, findings: list[Finding], **fields: object) -> Run:
    """Only what casts doubt on the time is checked, since no division's rules cover another target."""
    findings = [*findings, *check_integrity(log), *check_interruptions(log, official=False)]
    compliant = not any(finding.severity == "error" for finding in findings)
    return time_run(log).changed(findings=findings, compliant=compliant, **fields)


def _meets(evaluation: Evaluation, goal: Goal, benchmark: str) -> bool:
    """As in MLPerf's rules, a loss or error that is not positive shows a fault. A user's metric may have any sign."""
    if (quality := evaluation.qualities.get(goal.metric)) is None:
        return False
    if goal.higher_is_better:
        return quality >= goal.target
    return quality <= goal.target and (quality > 0 or is_users(benchmark))


def _best(found: Sequence[Evaluation], goals: list[Goal]) -> str:
    best = [
        f"{goal.metric[:100]} is {(max if goal.higher_is_better else min)(values):.6g}"
        for goal in goals
        if (values := [each.qualities[goal.metric] for each in found if goal.metric in each.qualities])
    ]
    why = f"its best {' and its best '.join(best)}" if best else "it has no evaluation with a number"
    return f"the run did not reach the target: {why}"


def _closing_block(evaluation: Record, log: Log, positions: Positions) -> Record | None:
    """Return the block_stop that times a checkpoint of ours. Published logs misplace their blocks' positions."""
    position, blocks = evaluation.metadata.get(positions.field), log.all("block_stop") if is_ours(log) else []
    return next((block for block in blocks if block.metadata.get(positions.field) == position), None)


def _saved_ms(evaluation: Record, usual: Run, log: Log, positions: Positions) -> float | None:
    """Return when a checkpoint was saved. If the log does not say, estimate it at the run's mean pace."""
    if block := _closing_block(evaluation, log, positions):
        return block.time_ms
    start, position = log.first("run_start"), evaluation.metadata.get(positions.field)
    if not (start and is_number(position)):
        return None
    if usual.to_converge and usual.minutes:
        known, elapsed_ms = usual.to_converge, usual.minutes * 60_000
    elif blocks := [stop for stop in log.all("block_stop") if is_number(stop.metadata.get(positions.field))]:
        known, elapsed_ms = blocks[-1].metadata[positions.field], blocks[-1].time_ms - start.time_ms
    else:
        return None
    done = known - positions.origin
    return start.time_ms + elapsed_ms * (position - positions.origin) / done if done > 0 else None
