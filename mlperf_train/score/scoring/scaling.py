"""Check a set's convergence, and find the scaling factor for its score."""

import math
from collections.abc import Iterator, Sequence

from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.convergence import Convergence, check_convergence, reference_points
from mlperf_train.rules.findings import FILED_FACTOR, UNCHANGED, Finding, error, warning
from mlperf_train.rules.rulesets import Ruleset
from mlperf_train.score.inputs.submission import SCALING_FILE, Submission
from mlperf_train.score.scoring.runs import Run

_FIRST_SCALED_ROUND = (2, 1)


def convergence_of(runs: Sequence[Run], logs: Sequence[Log], ruleset: Ruleset, benchmark: str) -> Convergence | None:
    """Return None if there are no reference points, or if the logs lack the batch size or where the runs converged."""
    batch = next((size for log in logs if is_number(size := log.value("global_batch_size"))), None)
    if batch is None or not reference_points(ruleset, benchmark):
        return None
    positions = [math.inf if run.to_converge is None else run.to_converge for run in runs]
    convergence = check_convergence(ruleset, benchmark, batch, positions)
    return convergence if math.isfinite(convergence.mean) else None


def convergence_findings(convergence: Convergence | None, ruleset: Ruleset, benchmark: str) -> Iterator[Finding]:
    points = reference_points(ruleset, benchmark)
    if not points or (convergence and convergence.passed):
        return
    if convergence is None:
        message = "convergence cannot be checked; expected global_batch_size, and a position with each evaluation"
    elif convergence.lowest_mean is None:
        batch, largest = convergence.global_batch_size, points[-1].batch
        message = f"the global batch {batch} has no reference convergence point; expected at most {largest}"
    else:
        found = f"the runs converge too soon, at {convergence.mean:,.7g} on average"
        wanted = f"at least {convergence.lowest_mean:,.7g} at the global batch {convergence.global_batch_size}"
        message = f"{found}; expected {wanted}, where the reference takes {convergence.reference_mean:,.7g}"
    yield error("convergence", None, None, message, UNCHANGED)


def scaling_factor(
    convergence: Convergence | None, ruleset: Ruleset | None, submission: Submission
) -> tuple[float, str | None, list[Finding]]:
    """Return the factor, its source, and a finding if the one in scaling.json differs from the one we compute."""
    if submission.weak_scaling:
        return 1.0, None, []
    applicable = convergence if submission.division == "closed" else None
    ours, filed = applicable.factor if applicable else 1.0, submission.filed_factor
    if filed is not None:
        source = "from the convergence points" if applicable else "since no convergence point applies"
        message = f"the filed scaling_factor is {filed:.6f}; expected {ours:.6f}, {source}"
        report = error if filed < 1 else warning  # No rule makes a result faster.
        finding = report("scaling", submission.scaling_file, submission.scaling_line, message, FILED_FACTOR)
        return filed, SCALING_FILE, [] if math.isclose(filed, ours, rel_tol=1e-6) else [finding]
    # A set that converges too soon gets its factor from the review committee, or is rejected.
    round_scales = ruleset and ruleset.usage == "training" and ruleset.round >= _FIRST_SCALED_ROUND
    if applicable and applicable.passed and round_scales:
        return ours, "convergence points", []
    return 1.0, None, []
