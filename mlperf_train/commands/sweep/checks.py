"""Check a point as `plan` does, before anything trains."""

from mlperf_train.commands.plan.inputs import planned_run
from mlperf_train.commands.plan.legality import convergence_findings, expectation, rule_findings
from mlperf_train.errors import InputError
from mlperf_train.settings import Settings


def closed_division_breaches(settings: Settings) -> list[str] | None:
    """Return None if the config does not aim at an MLPerf result. Raise InputError if the point cannot train."""
    if unavailable := settings.unavailable():
        raise InputError(" ".join(unavailable))
    layout = settings.layout(settings.dgxnnodes * settings.dgxngpu)
    planned = planned_run(settings, layout.dp, require_inputs=False)
    benchmark, spec = planned.benchmark, planned.spec
    faults = [finding.message for finding in planned.findings if finding.severity == "error"]
    if faults := faults + ([] if planned.guessed else benchmark.layout_errors(layout)):
        raise InputError(faults[0])
    if settings.mini or not spec.facts.ruleset:
        return None
    findings = [finding for finding in rule_findings(benchmark, spec) if finding.rule != "open-division"]
    for finding in convergence_findings(benchmark, spec, expectation(benchmark, spec)):
        if finding.rule == "convergence" or finding.severity == "error":  # The others do not bind the point.
            findings.append(finding)
    return [finding.message for finding in findings]
