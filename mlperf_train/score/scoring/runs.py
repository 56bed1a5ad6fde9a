"""Time and check a single run."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from mlperf_train.mllog.attempts import mean_devices, without_lost_time
from mlperf_train.mllog.records import Interruption, Log, is_number
from mlperf_train.rules.convergence import to_converge
from mlperf_train.rules.facts import facts_of
from mlperf_train.rules.findings import SLOWEST, UNCHANGED, Finding, error, shown, warning
from mlperf_train.rules.goals import tier_of_runs
from mlperf_train.rules.integrity import check_integrity, check_interruptions
from mlperf_train.rules.rule_files import run_rule_files
from mlperf_train.rules.rulesets import Ruleset
from mlperf_train.rules.throughput import count_throughput, device_count
from mlperf_train.rules.unofficial import check_unofficial, check_users
from mlperf_train.rules.written import check_written_rules
from mlperf_train.score.scoring.breakdown import Breakdown

Standing = Literal[
    "counted", "dropped as the fastest", "dropped as the slowest", "outside the median window", "left out"
]

_MISSED_TARGET = ("target", "bad-quality")


@dataclass(frozen=True)
class Run(Breakdown):
    file: Path
    status: str  # The status in run_stop. Without a run_stop it is `unfinished` or `damaged`.
    start_ms: float | None
    minutes: float | None  # Wall time, which includes `lost_minutes`.
    compliant: bool
    findings: list[Finding]
    to_converge: float | None = None
    energy_joules: float | None = None
    device_energy_joules: float | None = None
    counted: bool = False  # Whether its time enters the score.
    standing: Standing | None = None  # Why it is counted or not. None if the set has no score.
    quality: float | None = None  # The last evaluation's result, for a benchmark without a target.
    interruptions: list[Interruption] = field(default_factory=list)

    @property
    def converged(self) -> bool:
        return self.status == "success"

    @property
    def lost_minutes(self) -> float:
        """Return the time that went into restarts and into work that had to be done again."""
        return sum(each.lost_minutes for each in self.interruptions)

    @property
    def lost_share(self) -> float | None:
        return self.lost_minutes / self.minutes if self.minutes else None

    def changed(self, **fields: Any) -> "Run":
        """Do as `dataclasses.replace` does, but faster. Scoring changes each run several times."""
        assert fields.keys() <= vars(self).keys()
        run = object.__new__(Run)
        vars(run).update(vars(self), **fields)
        return run


def scored_minutes(run: Run) -> float:
    """Return the run's time, or infinity if it missed its target or broke a rule."""
    invalid = any(finding.effect != UNCHANGED for finding in run.findings)
    return run.minutes if run.minutes and run.converged and not invalid else math.inf


def with_standing(run: Run, standing: Standing | None) -> Run:
    return run.changed(standing=standing, counted=standing == "counted")


def time_run(log: Log) -> Run:
    """Return a run with its time and status, without checking any rule. It is marked as not compliant."""
    starts, stops = ([record.time_ms for record in log.all(key)] for key in ("run_start", "run_stop"))
    minutes = (max(stops) - min(starts)) / 60_000 if starts and stops and stops[0] > starts[0] else None
    if stop := log.first("run_stop"):
        status = str(stop.metadata.get("status", "no status"))
    else:
        status = "damaged" if log.damage or "marker" in log.oddities else "unfinished"
    launch_ms = min(starts or [record.time_ms for record in log.all("init_start")], default=None)
    return Run(log.path, status, launch_ms, minutes, compliant=False, findings=[], interruptions=log.interruptions)


def judge_run(log: Log, benchmark: str, ruleset: Ruleset | None, strict: bool, nodes: int | None = None) -> Run:
    """Time a run and check its rules. `ruleset` is None for an unofficial run; `nodes` is its system's node count."""
    run, facts, position = time_run(log), facts_of(benchmark), None
    if ruleset:
        violations = run_rule_files(log, ruleset)
        if ruleset.folder == "training_0.6.0":  # That round published results which fail its rule files.
            run, violations = _by_saved_model(run, log), [replace(finding, effect=UNCHANGED) for finding in violations]
        position = to_converge(log, ruleset, benchmark) if run.converged else None
    elif facts is None:
        violations = check_users(log, benchmark)
    else:
        violations = check_unofficial(log, facts)
        if run.converged and not facts.has_target and not violations:
            rate, violations = count_throughput(without_lost_time(log), facts)
            if rate:
                each = rate / mean_devices(log, device_count(log))
                run = replace(run, samples_per_second=rate, samples_per_second_per_device=each)
            if all(finding.severity != "error" for finding in violations):
                run = replace(run, quality=log.all("eval_accuracy")[-1].value)
    findings = _without_redundant([*check_integrity(log), *violations])
    if log.interruptions:
        findings += check_interruptions(log, official=tier_of_runs(benchmark) == "official")
    if strict:
        findings += check_written_rules(log, benchmark, ruleset, nodes)
    compliant = not any(finding.severity == "error" for finding in findings)
    return run.changed(to_converge=position, compliant=compliant, findings=_with_outcome(findings, run, log))


def _by_saved_model(run: Run, log: Log) -> Run:
    """Use the logged time of the first good checkpoint. One benchmark of round 0.6 evaluated after training."""
    seconds = result.metadata.get("timestamp") if (result := log.first("eval_result")) else None
    return replace(run, minutes=seconds / 60, status="success") if is_number(seconds) and seconds > 0 else run


def _without_redundant(findings: list[Finding]) -> list[Finding]:
    """Drop duplicates, and findings that only follow from a clearer one."""
    unusable = {finding.line for finding in findings if (finding.rule, finding.severity) == ("bad-quality", "error")}
    appended = any(finding.rule == "appended-runs" for finding in findings)

    def is_redundant(finding: Finding) -> bool:
        kind = finding.rule, finding.severity
        if kind in (("bad-quality", "warning"), ("bad-value", "error")):
            return finding.line in unusable
        return appended and kind == ("repeated-key", "warning")

    return [finding for finding in dict.fromkeys(findings) if not is_redundant(finding)]


def _with_outcome(findings: list[Finding], run: Run, log: Log) -> list[Finding]:
    """Distinguish a run that missed its target, which the rules allow, from a log that lost a record."""
    if log.damage:
        hint = " (the record may be damaged)"
        findings = [replace(f, message=f.message + hint) if f.rule == "missing-key" else f for f in findings]
        findings = [finding for finding in findings if finding.rule != "target"]
    stop = log.first("run_stop")
    if run.converged and not run.minutes and all(finding.effect == UNCHANGED for finding in findings):
        findings.append(error("missing-key", log.path, None, "the run has no time; expected a run_start record"))
    if run.converged or run.status == "damaged" or (stop and "status" not in stop.metadata):
        return findings
    findings = [replace(f, severity="warning") if f.rule in _MISSED_TARGET else f for f in findings]
    reason = f" ({shown(stop.metadata['reason'])})" if stop and "reason" in stop.metadata else ""
    found = f"its status is {shown(run.status)}{reason}" if stop else "it is unfinished"
    message = f"the run did not converge: {found}; expected the status 'success'"
    return [warning("not-converged", log.path, stop.line if stop else None, message, SLOWEST), *findings]
