"""Judge a result of `bench`. It ran our code, so falling short of a vendor's entry is no sign of a fault by itself."""

from dataclasses import replace

from mlperf_train.errors import NoAnswer
from mlperf_train.rules.findings import listed
from mlperf_train.score.accept.verdict import IMPOSSIBLY_FAST, Criteria, Verdict, judge_rate
from mlperf_train.score.entries import BenchEntry, whole_model


def accept_bench(own: BenchEntry, criteria: Criteria) -> Verdict:
    verdict, bench = _judge_speed(own, criteria), own.bench
    if not bench.loss_is_finite:
        return replace(verdict, passed=False, judged=True, reason="the loss is not finite, so the rate does not hold")
    if bench.slow_ranks:
        reason = (
            f"slower than the other ranks on the same code, which points to the hardware: {listed([*bench.slow_ranks])}"
        )
        return replace(verdict, passed=False, judged=True, reason=reason)
    return verdict


def _judge_speed(own: BenchEntry, criteria: Criteria) -> Verdict:
    if any(isinstance(entry, BenchEntry) for entry in criteria.candidates):
        return judge_rate(own, criteria)
    try:
        own = whole_model(own)
    except NoAnswer as why:
        return replace(judge_rate(own, replace(criteria, candidates=[])), reason=f"{why}; give one as --baseline")
    verdict = judge_rate(own, criteria)
    if verdict.ratio is None:
        return verdict
    share = f"{verdict.ratio:.1%} of the expected throughput"
    advice = "give `bench`'s result on a healthy system as --baseline"
    if own.bench.is_slice:
        return replace(verdict, passed=False, judged=False, reason=f"{share}, but only by a projection; {advice}")
    if verdict.ratio > IMPOSSIBLY_FAST and criteria.by_vendors:
        return replace(
            verdict, passed=False, reason=f"{share}, but that cannot be the same work on the same accelerators"
        )
    if not verdict.passed and criteria.by_vendors:
        gap = "Those entries ran vendors' tuned code, so the gap may be our software's and not the hardware's"
        return replace(verdict, judged=False, reason=f"{share}. {gap}; {advice}")
    return verdict
