"""Check hyperparameters against the closed division's rules and the reference convergence points."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlperf_train.commands.plan.findings import PlanFinding, error, warning
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.mllog.records import Log, Record
from mlperf_train.rules.convergence import check_convergence, reference_points
from mlperf_train.rules.recipes import expected_points
from mlperf_train.rules.rounds import chosen_round
from mlperf_train.rules.rule_files import run_rule_files
from mlperf_train.rules.rulesets import Ruleset
from mlperf_train.rules.written import check_written_rules


@dataclass(frozen=True)
class Expectation:
    """The samples that MLCommons' reference runs need to reach the target."""

    mean: int
    lowest_mean: int  # A set that needs fewer samples on average fails the convergence check.
    method: str


def ruleset_of(benchmark: Benchmark) -> Ruleset:
    version = chosen_round(benchmark.settings.facts, benchmark.settings.mlperf_ruleset)
    assert version
    return Ruleset("training", version)


def rule_findings(benchmark: Benchmark, spec: RunSpec) -> Iterator[PlanFinding]:
    if spec.tier == "custom" and spec.departures:
        yield warning("tier", f"custom tier, because of {'; '.join(spec.reasons)}")
    elif spec.departures:
        yield from (warning("closed-division", f"open division, because of {why}") for why in spec.reasons)
        if spec.is_mlperf and (violations := _rule_violations(benchmark, spec)):
            yield warning("open-division", f"{ruleset_of(benchmark)} gives these open runs no score: {violations[0]}")
    elif spec.is_mlperf:  # The runs would be logged as closed, so any rule that they break invalidates them.
        yield from (error("closed-division", message) for message in _rule_violations(benchmark, spec))


def _rule_violations(benchmark: Benchmark, spec: RunSpec) -> list[str]:
    keys = {
        "submission_division": spec.division,
        "submission_benchmark": spec.name,
        "global_batch_size": benchmark.batching.global_size,
        "gradient_accumulation_steps": benchmark.batching.accumulation,
        "eval_samples": len(benchmark.inputs.evaluation),
        **benchmark.hyperparameters(),
    }
    records = [Record(line, 0, key, value, {}) for line, (key, value) in enumerate(keys.items(), 1)]
    # The open division of some rounds rejects the very quality that the benchmark aims for.
    records.append(Record(len(keys) + 1, 0, "eval_accuracy", spec.target, {"epoch_num": 0, "samples_count": 0}))
    log, ruleset = Log(Path("plan"), records), ruleset_of(benchmark)
    findings = run_rule_files(log, ruleset) + check_written_rules(log, spec.name, ruleset)
    return [finding.message for finding in findings if finding.line]  # The others are about keys that only a run logs.


def expectation(benchmark: Benchmark, spec: RunSpec) -> Expectation | None:
    if not (spec.is_mlperf and (points := expected_points(ruleset_of(benchmark), spec.name))):
        return None
    batch, ruleset = benchmark.batching.global_size, ruleset_of(benchmark)
    reference = check_convergence(ruleset, spec.name, batch, [0.0] * 3)  # These runs are dummies; no verdict is read.
    if reference.reference_mean is None or reference.lowest_mean is None:
        return None
    below, above = [p.batch for p in points if p.batch <= batch], [p.batch for p in points if p.batch >= batch]
    where = f"at batch {above[0]}"
    if not below:
        where += ", the smallest that the checker uses"
    elif below[-1] != above[0]:
        where = f"interpolated between batches {below[-1]} and {above[0]}"
    unit = len(benchmark.inputs.train) // batch * batch if spec.facts.counts_epochs else 1
    method = f"the mean of the reference runs of {ruleset}, {where}"
    mean = float(np.interp(batch, [p.batch for p in points], [p.mean for p in points]))
    return Expectation(round(mean * unit), round(reference.lowest_mean * unit), method)


def convergence_findings(benchmark: Benchmark, spec: RunSpec, expected: Expectation | None) -> Iterator[PlanFinding]:
    batch = benchmark.batching.global_size
    points = reference_points(ruleset_of(benchmark), spec.name) if spec.is_mlperf else None
    if not points:
        return
    if expected is None:
        message = f"the global batch {batch} has no reference convergence point: the largest is {points[-1].batch}"
        advice = f"`--nodes {benchmark.settings.dgxnnodes}` chooses a batch and a layout for this many nodes."
        yield warning("convergence", f"{message}, so `mlperf-score check` will fail the set. {advice}")
    elif (last := spec.evaluation_steps[-1] * batch) < expected.lowest_mean:
        # The reference does not bind smaller batches or the open division, so those get a warning.
        binding = batch >= points[0].batch and spec.division == "closed"
        message = f"the last evaluation is after {last:,} samples, and the reference needs {expected.mean:,}"
        yield (error if binding else warning)("schedule", f"{message}. Raise MAX_STEPS or NUMEPOCHS.")
