"""Compare a set's throughput with similar systems'. `Verdict` has the fields of each set in `accept --json`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from statistics import median

from mlperf_train.rules.findings import listed
from mlperf_train.rules.rulesets import dropped_at_each_end
from mlperf_train.score.accept.interpolation import interpolated, on_both_sides
from mlperf_train.score.entries import BenchEntry, Entry, caveats, differences, entry_of
from mlperf_train.score.published.table import nearest_round, peers
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.summary import usable_runs
from mlperf_train.score.scoring.traits import changes_the_work, differing_traits

TOLERANCE = 0.05
INTERPOLATED_TOLERANCE = 0.10  # It fails as many published entries as TOLERANCE does; see perf/interpolation.py.
_WIDE_SPAN = 16  # Between sizes further apart, the interpolation can be half of the true rate.
_EXTRA_TOLERANCE = 0.10  # A single run, and the rate that includes evaluation, vary more than a set's training rate.
_SUSPICIOUSLY_FAST = 1.25
IMPOSSIBLY_FAST = 3  # No published entry has twice the throughput of its peers.


@dataclass(frozen=True)
class Criteria:
    candidates: Sequence[Entry]  # The published results, or the baseline's.
    is_baseline: bool = False
    tolerance: float | None = None  # The default depends on the comparators.
    round: str | None = None
    accelerator: str | None = None  # This and the next field override what the logs say.
    accelerators: int | None = None
    by_vendors: bool = True  # Whether the candidates are published entries.


@dataclass(frozen=True)
class Comparator:
    name: str
    accelerators: int | None
    global_batch_size: float | None
    samples_per_second: float  # Scaled to the judged set's number of accelerators.


@dataclass(frozen=True)
class Verdict:
    path: str
    benchmark: str
    accelerator: str | None
    accelerators: int | None
    tolerance: float
    passed: bool = False
    judged: bool = False
    reason: str = ""
    measured: str | None = None  # What the rate is, if it is not that of runs.
    samples_per_second: float | None = None
    expected_samples_per_second: float | None = None
    interpolated_between: list[int] | None = None  # The numbers of accelerators on both sides.
    ratio: float | None = None
    includes_evaluation: bool | None = None
    comparators: list[Comparator] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def accept(result: ResultSet, criteria: Criteria) -> Verdict:
    own = entry_of(result)
    verdict = _judge_runs(result, own, criteria)
    return replace(verdict, warnings=[*caveats(own, "this set"), *verdict.warnings])


def _judge_runs(result: ResultSet, own: Entry, criteria: Criteria) -> Verdict:
    verdict = judge_rate(own, criteria)
    if not own.samples_per_second:
        return replace(verdict, reason=f"there is no throughput to judge: {result.unknown['samples_per_second']}")
    if verdict.ratio is None:
        return verdict
    if verdict.passed and (outliers := list(_outliers(result, verdict, criteria))):
        reason = f"{verdict.ratio:.1%} of the expected throughput, but {'; '.join(outliers)}"
        verdict = replace(verdict, passed=False, reason=reason)
    return replace(verdict, warnings=[*_run_warnings(result, verdict.tolerance), *verdict.warnings])


def judge_rate(own: Entry, criteria: Criteria) -> Verdict:
    """Judge the typical rate alone."""
    own = _with_given_hardware(own, criteria)
    tolerance = TOLERANCE if criteria.tolerance is None else criteria.tolerance
    verdict = Verdict(own.name, own.benchmark, own.accelerator, own.accelerators, tolerance)
    verdict = replace(verdict, measured=own.measured if isinstance(own, BenchEntry) else None)
    if not own.samples_per_second:
        return verdict
    others, why_none = _comparators(own, criteria)
    if not others:
        return replace(verdict, samples_per_second=own.samples_per_second, reason=f"no comparator: {why_none}")
    with_evaluation = any(entry.evaluation_share is None for entry in (own, *others))
    rate, sizes = partial(_scaled_rate, own, with_evaluation), _interpolated_sizes(others, criteria)
    expected = _expected(own, others, with_evaluation, criteria)
    ratio, kind = rate(own) / expected, "interpolated" if sizes else "expected"
    tolerance = INTERPOLATED_TOLERANCE if sizes and criteria.tolerance is None else tolerance
    return replace(
        verdict,
        tolerance=tolerance,
        passed=ratio >= 1 - tolerance,
        judged=True,
        reason=f"{ratio:.1%} of the {kind} throughput; {1 - tolerance:.1%} is needed",
        samples_per_second=rate(own),
        expected_samples_per_second=expected,
        interpolated_between=sizes,
        ratio=ratio,
        includes_evaluation=with_evaluation,
        comparators=[Comparator(each.name, each.accelerators, each.global_batch_size, rate(each)) for each in others],
        warnings=list(_comparator_warnings(own, others, ratio, criteria)),
    )


def _with_given_hardware(own: Entry, criteria: Criteria) -> Entry:
    model, count = criteria.accelerator or own.accelerator, criteria.accelerators or own.accelerators
    return replace(own, accelerator=model, accelerators=count)


def _comparators(own: Entry, criteria: Criteria) -> tuple[list[Entry], str]:
    """Return the comparators, or the reason why there are none."""
    if benches := [entry for entry in criteria.candidates if isinstance(entry, BenchEntry)]:
        return _from_bench(own, benches[0])
    return _from_baseline(own, criteria) if criteria.is_baseline else _from_published(own, criteria)


def _scaled_rate(own: Entry, with_evaluation: bool, entry: Entry) -> float:
    scale = own.accelerators / entry.accelerators if own.accelerators and entry.accelerators else 1
    return ((entry.rate_with_evaluation if with_evaluation else entry.samples_per_second) or 0) * scale


def _interpolated_sizes(others: Sequence[Entry], criteria: Criteria) -> list[int] | None:
    sizes = sorted({entry.accelerators or 0 for entry in others})
    return sizes if len(sizes) > 1 and not criteria.is_baseline else None


def _expected(own: Entry, others: Sequence[Entry], with_evaluation: bool, criteria: Criteria) -> float:
    rate = partial(_scaled_rate, own, with_evaluation)
    if own.accelerators and _interpolated_sizes(others, criteria):
        return interpolated(others, own.accelerators, rate)
    return median(map(rate, others))


def _outliers(result: ResultSet, verdict: Verdict, criteria: Criteria) -> Iterator[str]:
    """Yield reasons to fail a set even though its typical runs are fast enough."""
    own, ratio = _with_given_hardware(entry_of(result), criteria), verdict.ratio or 0
    others, minimum = _comparators(own, criteria)[0], 1 - verdict.tolerance - _EXTRA_TOLERANCE
    ratio_with_evaluation = _scaled_rate(own, True, own) / _expected(own, others, True, criteria)
    if (failed := sum(not run.converged for run in result.runs)) > dropped_at_each_end(result.benchmark):
        yield f"{failed} of the {len(result.runs)} runs failed"
    slowest = min(result.runs, key=lambda run: run.samples_per_second or math.inf)
    if (fraction := ratio * (slowest.samples_per_second or 0) / (result.samples_per_second or 1)) < minimum:
        yield f"{slowest.file.name} has only {fraction:.1%}"
    if ratio_with_evaluation < minimum and not any(isinstance(entry, BenchEntry) for entry in others):
        yield f"with evaluation only {ratio_with_evaluation:.1%}"
    if ratio > IMPOSSIBLY_FAST and not criteria.is_baseline:
        yield "that cannot be the same work on the same accelerators"


def _from_baseline(own: Entry, criteria: Criteria) -> tuple[list[Entry], str]:
    """Return the comparators, or the reason why there are none. They must be of the same tier and model."""
    alike = [entry for entry in criteria.candidates if entry.current_name == own.current_name]
    missing = "with a throughput" if alike else "other than the judged runs"
    if not alike and (names := dict.fromkeys(entry.benchmark for entry in criteria.candidates)):
        missing += f" (it has {', '.join(names)})"
    if not (timed := [entry for entry in alike if entry.samples_per_second]):
        return [], f"the baseline has no {own.benchmark} set {missing}"
    other_work = [list(filter(changes_the_work, differing_traits(own.traits, entry.traits))) for entry in timed]
    if not (timed := [entry for entry, names in zip(timed, other_work, strict=True) if not names]):
        return [], f"the baseline trains another model: it differs in {listed(other_work[0])}"
    timed = [entry for entry in timed if not _differing(own, entry)] or timed
    for first, second in combinations(timed, 2):
        if traits := _differing(first, second):
            return [], f"the baseline's {first.name} and {second.name} differ in {listed(traits)}; name one of them"
    return timed, ""


def _from_bench(own: Entry, baseline: BenchEntry) -> tuple[list[Entry], str]:
    bench = baseline.bench
    if not bench.loss_is_finite or bench.slow_ranks:
        return [], "the baseline has a slow rank or a loss that is not finite, so it is not from a healthy system"
    if isinstance(own, BenchEntry):
        alike = own.bench.same_work(bench)
    else:
        alike = own.benchmark == baseline.benchmark and own.tier != "custom" and not bench.is_slice
    return [baseline] * alike, f"the baseline may be other work: it is {bench.label}, of {baseline.benchmark}"


def _differing(first: Entry, second: Entry) -> list[str]:
    """Compare the hardware as well as the traits, since only a system file may state it."""
    same_hardware = first.hardware.lower() == second.hardware.lower()
    return differing_traits(first.traits, second.traits) + ([] if same_hardware else ["accelerators"])


def _from_published(own: Entry, criteria: Criteria) -> tuple[list[Entry], str]:
    """Return the comparators, and the message to show if there are none."""
    found = [entry for entry in peers(criteria.candidates, own.current_name) if entry.samples_per_second]
    found = [entry for entry in found if criteria.round in (None, entry.round)]
    where = f" in {criteria.round}" if criteria.round else ""
    if not found:
        return [], f"the table has no published {own.benchmark} result{where}; give --baseline"
    if not (own.accelerator and own.accelerators):
        return [], "the logs do not say what they ran on; give --accelerator and --accelerators"
    alike = [entry for entry in found if (entry.accelerator or "").lower() == own.accelerator.lower()]
    sizes = sorted({entry.accelerators for entry in alike if entry.accelerators})
    others = map(str, sizes) if alike else sorted({entry.accelerator or "" for entry in found})
    missing = f"no published {own.benchmark} result{where} is on {own.hardware}, only on {', '.join(others)}"
    same_size = [entry for entry in alike if entry.accelerators == own.accelerators]
    found = nearest_round(same_size, own.round) or on_both_sides(alike, own.accelerators, own.round)
    return found, f"{missing}; give --baseline"


def _run_warnings(result: ResultSet, tolerance: float) -> Iterator[str]:
    usable = usable_runs(result)
    if left_out := len(result.runs) - len(usable):
        yield f"{left_out} of the {len(result.runs)} runs failed, and are left out of the throughput"
    if not all(run.compliant for run in usable):
        yield "some runs break a rule; `mlperf-score check` names it"
    for run in usable:
        if (fraction := (run.samples_per_second or 0) / (result.samples_per_second or 1)) < 1 - tolerance:
            yield f"{run.file.name} has only {fraction:.1%} of this set's throughput"


def _comparator_warnings(own: Entry, others: Sequence[Entry], ratio: float, criteria: Criteria) -> Iterator[str]:
    if criteria.is_baseline:
        yield from dict.fromkeys(words for other in others for words in differences(own, other))
        yield from dict.fromkeys(words for other in others for words in caveats(other, "the baseline"))
        for hardware in dict.fromkeys(
            each.hardware for each in others if each.hardware.lower() != own.hardware.lower()
        ):
            yield f"the baseline is on {hardware}; where both counts are known, its rate is scaled to this system's"
    else:
        if own.round and (rounds := dict.fromkeys(str(other.round) for other in others)).keys() != {own.round}:
            yield f"the comparators are from {' and '.join(rounds)}, but the logs are from {own.round}"
        if (sizes := _interpolated_sizes(others, criteria)) and sizes[1] > _WIDE_SPAN * sizes[0]:
            yield "the two sizes are far apart, so a system that is much too slow may pass"
        if own.global_batch_size and all(other.global_batch_size != own.global_batch_size for other in others):
            yield f"no comparator has the global batch {own.global_batch_size:,.10g}"
        if own.precision and all(other.precision != own.precision for other in others):
            yield f"the runs are in {own.precision}; published runs use vendors' code, often in a lower precision"
    if isinstance(own, BenchEntry) != isinstance(others[0], BenchEntry):
        yield "`bench` loads no data and does not evaluate, so its rate is an upper bound for that of runs"
    if ratio > _SUSPICIOUSLY_FAST:
        yield "this is much faster than expected: check that the accelerators and the work are the same"
