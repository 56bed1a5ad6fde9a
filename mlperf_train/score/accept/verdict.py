"""Is a system as fast as others like it? The fields of `Verdict` are those of each set in `accept --json`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import median

from mlperf_train.rules.findings import listed
from mlperf_train.rules.rulesets import dropped_at_each_end
from mlperf_train.score.entries import Entry, differences, entry_of
from mlperf_train.score.published.table import nearest_round, peers
from mlperf_train.score.results import ResultSet
from mlperf_train.score.scoring.summary import sound_runs
from mlperf_train.score.scoring.traits import changes_the_work, unlike

TOLERANCE = 0.05
_FURTHER_TOLERANCE = 0.10  # For one run, and for the rate with evaluation. Both vary more, and hide no large fault.
_SUSPICIOUSLY_FAST = 1.25
_IMPOSSIBLY_FAST = 3  # No published entry has twice the throughput of its peers.
_OWN_BASELINE = "give --baseline"


@dataclass(frozen=True)
class Criteria:
    candidates: Sequence[Entry]  # The published results, or the baseline's.
    is_baseline: bool = False
    tolerance: float = TOLERANCE
    round: str | None = None
    accelerator: str | None = None  # These two stand in for what the logs say.
    accelerators: int | None = None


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
    reason: str = ""
    samples_per_second: float | None = None
    expected_samples_per_second: float | None = None
    ratio: float | None = None
    includes_evaluation: bool | None = None
    comparators: list[Comparator] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def accept(result: ResultSet, criteria: Criteria) -> Verdict:
    own = entry_of(result)
    own = replace(own, accelerator=criteria.accelerator or own.accelerator)
    own = replace(own, accelerators=criteria.accelerators or own.accelerators)
    verdict = Verdict(own.name, own.benchmark, own.accelerator, own.accelerators, criteria.tolerance)
    if not own.samples_per_second:
        return replace(verdict, reason=f"there is no throughput to judge: {result.unknown['samples_per_second']}")
    others, why_none = _from_baseline(own, criteria) if criteria.is_baseline else _from_published(own, criteria)
    if not others:
        return replace(verdict, samples_per_second=own.samples_per_second, reason=f"no comparator: {why_none}")
    on_the_clock = any(entry.evaluation_share is None for entry in (own, *others))

    def rate(entry: Entry, on_the_clock: bool = on_the_clock) -> float:
        scale = own.accelerators / entry.accelerators if own.accelerators and entry.accelerators else 1
        return ((entry.rate_on_the_clock if on_the_clock else entry.samples_per_second) or 0) * scale

    expected = median(map(rate, others))
    ratio = rate(own) / expected
    reason = f"{ratio:.1%} of the expected throughput; {1 - criteria.tolerance:.1%} is needed"
    if passed := ratio >= 1 - criteria.tolerance:
        ratio_on_the_clock = rate(own, True) / median(rate(other, True) for other in others)
        if faults := list(_hidden_faults(result, ratio, ratio_on_the_clock, criteria)):
            passed, reason = False, f"{ratio:.1%} of the expected throughput, but {'; '.join(faults)}"
    return replace(
        verdict,
        passed=passed,
        reason=reason,
        samples_per_second=rate(own),
        expected_samples_per_second=expected,
        ratio=ratio,
        includes_evaluation=on_the_clock,
        comparators=[Comparator(each.name, each.accelerators, each.global_batch_size, rate(each)) for each in others],
        warnings=[*_about_runs(result, criteria.tolerance), *_about_comparators(own, others, ratio, criteria)],
    )


def _hidden_faults(result: ResultSet, ratio: float, ratio_on_the_clock: float, criteria: Criteria) -> Iterator[str]:
    """What the throughput of a set's typical runs does not show."""
    least = 1 - criteria.tolerance - _FURTHER_TOLERANCE
    if (failed := sum(not run.converged for run in result.runs)) > dropped_at_each_end(result.benchmark):
        yield f"{failed} of the {len(result.runs)} runs failed"
    slowest = min(result.runs, key=lambda run: run.samples_per_second or math.inf)
    if (share := ratio * (slowest.samples_per_second or 0) / (result.samples_per_second or 1)) < least:
        yield f"{slowest.file.name} has only {share:.1%}"
    if ratio_on_the_clock < least:
        yield f"with evaluation only {ratio_on_the_clock:.1%}"
    if ratio > _IMPOSSIBLY_FAST and not criteria.is_baseline:
        yield "that cannot be the same work on the same accelerators"


def _from_baseline(own: Entry, criteria: Criteria) -> tuple[list[Entry], str]:
    """Another tier trains another model, whose samples cost something else."""
    alike = [entry for entry in criteria.candidates if entry.present_name == own.present_name]
    lack = "with a throughput" if alike else "beside the judged runs"
    if not alike and (names := dict.fromkeys(entry.benchmark for entry in criteria.candidates)):
        lack += f" (it has {', '.join(names)})"
    if not (timed := [entry for entry in alike if entry.samples_per_second]):
        return [], f"the baseline has no {own.benchmark} set {lack}"
    other_work = [list(filter(changes_the_work, unlike(own.traits, entry.traits))) for entry in timed]
    if not (timed := [entry for entry, names in zip(timed, other_work, strict=True) if not names]):
        return [], f"the baseline trains another model: it differs in {listed(other_work[0])}"
    timed = [entry for entry in timed if not _unlike(own, entry)] or timed
    for first, second in combinations(timed, 2):
        if traits := _unlike(first, second):
            return [], f"the baseline's {first.name} and {second.name} differ in {listed(traits)}; name one of them"
    return timed, ""


def _unlike(first: Entry, second: Entry) -> list[str]:
    """A system file may tell what the logs do not."""
    return unlike(first.traits, second.traits) + ["accelerators"] * (first.hardware.lower() != second.hardware.lower())


def _from_published(own: Entry, criteria: Criteria) -> tuple[list[Entry], str]:
    """The comparators, and what to say if there are none."""
    found = [entry for entry in peers(criteria.candidates, own.present_name) if entry.samples_per_second]
    found = [entry for entry in found if criteria.round in (None, entry.round)]
    where = f" in {criteria.round}" if criteria.round else ""
    if not found:
        return [], f"the table has no published {own.benchmark} result{where}; {_OWN_BASELINE}"
    if not (own.accelerator and own.accelerators):
        return [], "the logs do not say what they ran on; give --accelerator and --accelerators"
    alike = [entry for entry in found if (entry.accelerator or "").lower() == own.accelerator.lower()]
    sizes = sorted({entry.accelerators for entry in alike if entry.accelerators})
    others = map(str, sizes) if alike else sorted({entry.accelerator or "" for entry in found})
    lack = f"no published {own.benchmark} result{where} is on {own.hardware}, only on {', '.join(others)}"
    same_size = [entry for entry in alike if entry.accelerators == own.accelerators]
    return nearest_round(same_size, own.round), f"{lack}; {_OWN_BASELINE}"


def _about_runs(result: ResultSet, tolerance: float) -> Iterator[str]:
    sound = sound_runs(result)
    if left_out := len(result.runs) - len(sound):
        yield f"{left_out} of the {len(result.runs)} runs failed, and are not in its throughput"
    if not all(run.compliant for run in sound):
        yield "some runs break a rule; `mlperf-score check` names it"
    for run in sound:
        if (share := (run.samples_per_second or 0) / (result.samples_per_second or 1)) < 1 - tolerance:
            yield f"{run.file.name} has only {share:.1%} of this set's throughput"


def _about_comparators(own: Entry, others: Sequence[Entry], ratio: float, criteria: Criteria) -> Iterator[str]:
    if criteria.is_baseline:
        yield from dict.fromkeys(words for other in others for words in differences(own, other))
    else:
        if own.round != others[0].round:
            yield f"the comparators are of {others[0].round}, and the logs of {own.round}"
        if own.global_batch_size and all(other.global_batch_size != own.global_batch_size for other in others):
            yield f"no comparator has the global batch {own.global_batch_size:,.10g}"
        if own.precision and all(other.precision != own.precision for other in others):
            yield f"the runs are in {own.precision}; published ones use their vendors' code, often in a narrower type"
    for hardware in dict.fromkeys(other.hardware for other in others if other.hardware.lower() != own.hardware.lower()):
        yield f"the baseline is on {hardware}; where both counts are known, its rate is scaled to this system's"
    if ratio > _SUSPICIOUSLY_FAST:
        yield "this is much faster than expected: check that the accelerators and the work are the same"
