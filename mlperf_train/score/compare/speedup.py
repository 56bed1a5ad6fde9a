"""Split a speed-up into throughput and convergence. `Comparison` has the fields of `compare --json`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mlperf_train.errors import InputError, NoAnswer
from mlperf_train.rules.convergence import t_quantile
from mlperf_train.rules.facts import scored_by_throughput
from mlperf_train.rules.findings import listed
from mlperf_train.rules.goals import is_users
from mlperf_train.rules.samples import same_benchmark
from mlperf_train.score.entries import BenchEntry, Entry, caveats, differences, whole_model
from mlperf_train.score.scoring.traits import differing_hyperparameters, differing_traits, is_private, trait_text

CONFIDENCE = 0.95
_MAX_LISTED = 3


@dataclass(frozen=True)
class Hyperparameter:
    """One that differs. A value is None if it is the default, or that side does not log it."""

    name: str
    a: object
    b: object


@dataclass(frozen=True)
class Comparison:
    """Each ratio is above 1 where B is better. `speedup` is the product of the first three ratios."""

    benchmark: str
    speedup: float
    interval: tuple[float, float] | None
    throughput_ratio: float | None
    convergence_ratio: float | None
    interruption_ratio: float | None  # None unless time was lost to interruptions.
    training_throughput_ratio: float | None
    speedup_per_accelerator: float | None
    throughput_ratio_per_accelerator: float | None
    a: Entry
    b: Entry
    warnings: list[str]
    hyperparameters: list[Hyperparameter] = field(default_factory=list)


def matching_pair(first: Sequence[Entry], second: Sequence[Entry]) -> tuple[Entry, Entry]:
    """Return the two sets that share a benchmark. Raise unless there is exactly one such pair."""
    pairs = [(a, b) for a in first for b in second if same_benchmark(a.current_name, b.current_name)]
    pairs = [(a, b) for a, b in pairs if a.tier == b.tier] or pairs
    if not pairs:
        benchmarks = (", ".join(dict.fromkeys(entry.benchmark for entry in side)) for side in (first, second))
        raise InputError("A holds {} and B holds {}: different benchmarks cannot be compared".format(*benchmarks))
    if len(pairs) > 1:
        side, entries = ("A", [a for a, _ in pairs]) if len({a for a, _ in pairs}) > 1 else ("B", [b for _, b in pairs])
        names = list(dict.fromkeys(f"{entry.benchmark} in {entry.name}" for entry in entries))
        listed = "; ".join(names[:_MAX_LISTED]) + "; ..." * (len(names) > _MAX_LISTED)
        raise InputError(f"{side} holds {len(names)} matching sets ({listed}): name one, or give --benchmark")
    return pairs[0]


def compare(a: Entry, b: Entry) -> Comparison:
    if isinstance(a, BenchEntry) or isinstance(b, BenchEntry):
        return _compare_rates(*_like_for_like(a, b))
    if not (a.minutes and b.minutes):
        unscored = b if a.minutes else a
        raise NoAnswer(f"{unscored.name} has no score and no estimate; run `mlperf-score` on it to see why")
    _require_one_goal(a, b)
    throughput = _ratio(b.rate_with_evaluation, a.rate_with_evaluation)
    has_target = not scored_by_throughput(a.benchmark)
    speedup = a.minutes / b.minutes if has_target or not throughput else throughput
    sizes = _ratio(a.accelerators, b.accelerators)
    interruptions = _ratio(1 - b.lost_share, 1 - a.lost_share) if has_target and a.lost_share + b.lost_share else None
    names = differing_hyperparameters(a.traits, b.traits)
    both_timed = None not in (a.evaluation_share, b.evaluation_share)
    return Comparison(
        benchmark=b.current_name,
        speedup=speedup,
        interval=_interval(speedup, a, b),
        throughput_ratio=throughput,
        convergence_ratio=_ratio(speedup / (interruptions or 1), throughput) if has_target else None,
        interruption_ratio=interruptions,
        training_throughput_ratio=_ratio(b.samples_per_second, a.samples_per_second) if both_timed else None,
        speedup_per_accelerator=sizes and speedup * sizes,
        throughput_ratio_per_accelerator=sizes and throughput and throughput * sizes,
        a=a,
        b=b,
        warnings=[*differences(a, b, names), *_missing_figures("A", a), *_missing_figures("B", b)],
        hyperparameters=[Hyperparameter(name, _public_value(a, name), _public_value(b, name)) for name in names],
    )


def _require_one_goal(a: Entry, b: Entry) -> None:
    """A user's name alone does not say what was measured, so times to different qualities could pass for a speed-up."""
    names = [name for name in differing_traits(a.traits, b.traits) if name.startswith(("scoring.", "quality_target"))]
    if is_users(a.benchmark) and names:
        found = "{} is {} and {}".format(names[0], *(trait_text(names[0], _public_value(e, names[0])) for e in (a, b)))
        remedy = "; `mlperf-score --target VALUE` times both to one target" * (names == ["quality_target"])
        raise NoAnswer(f"A and B have different goals, so their times cannot be compared: {found}{remedy}")


def _public_value(entry: Entry, name: str) -> object:
    """Hide paths, and write NaN and infinity as text, which JSON requires."""
    value = trait.value if (trait := entry.traits.get(name)) else None
    if value is not None and is_private(name, value):
        return trait_text(name, value)
    return json.loads(json.dumps(value), parse_constant=str)


def _like_for_like(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    """Unlike a time to train, a rate alone means nothing beside that of another model."""
    for entry in (a, b):
        if isinstance(entry, BenchEntry) and not entry.bench.loss_is_finite:
            raise NoAnswer(f"the loss in {entry.name} is not finite, so its rate does not hold for real training")
    if isinstance(a, BenchEntry) and isinstance(b, BenchEntry) and a.bench.same_work(b.bench):
        return a, b
    a, b = (whole_model(entry) if isinstance(entry, BenchEntry) else entry for entry in (a, b))
    if a.current_name != b.current_name:
        raise NoAnswer(f"A is {a.benchmark} and B is {b.benchmark}: the rates of different models cannot be compared")
    return a, b


def _compare_rates(a: Entry, b: Entry) -> Comparison:
    if not (speedup := _ratio(b.samples_per_second, a.samples_per_second)):
        raise NoAnswer(f"{(b if a.samples_per_second else a).name} has no throughput to compare with `bench`'s")
    sizes = _ratio(a.accelerators, b.accelerators)
    each, warnings = sizes and speedup * sizes, differences(a, b)
    for side, entry in (("A", a), ("B", b)):
        warnings += caveats(entry, side)
        if isinstance(entry, BenchEntry):
            warnings += [f"{side} has slow ranks: {listed([*entry.bench.slow_ranks])}"] * bool(entry.bench.slow_ranks)
        else:
            warnings += [f"{side}'s rate includes evaluation"] * (entry.evaluation_share is None)
            warnings.append(f"{side} is from runs on real data; unless they ran this code, part of the gap is software")
    return Comparison(b.current_name, speedup, None, speedup, None, None, speedup, each, each, a, b, warnings)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _interval(speedup: float, a: Entry, b: Entry) -> tuple[float, float] | None:
    """Return Welch's confidence interval for the speed-up, computed on the logarithms of the run times."""
    if a.deviation is None or b.deviation is None or min(a.runs, b.runs) < 2:
        return None
    first, second = a.deviation**2 / a.runs, b.deviation**2 / b.runs
    spread = first**2 / (a.runs - 1) + second**2 / (b.runs - 1)
    degrees = min(int((first + second) ** 2 / spread + 1e-9), 1000) if spread else 1
    margin = math.exp(t_quantile(degrees, (1 + CONFIDENCE) / 2) * math.sqrt(first + second))
    return speedup / margin, speedup * margin


def _missing_figures(side: str, entry: Entry) -> Iterator[str]:
    yield from caveats(entry, side)
    if not entry.valid:
        yield f"{side} has no valid score, so its time is an estimate from {entry.runs} run(s)"
    if entry.deviation is None:
        yield f"{side} has one run, so there is no interval"
    if not entry.samples_per_second:
        yield f"{side}'s logs do not count samples, so the speed-up cannot be split"
    if not entry.accelerators and not is_users(entry.benchmark):
        yield f"{side}'s logs have no system file that counts accelerators, so there are no per-accelerator figures"
