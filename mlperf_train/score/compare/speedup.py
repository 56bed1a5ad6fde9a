"""How much faster one result is than another, and why. The fields of `Comparison` are those of `compare --json`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlperf_train.errors import InputError, NoAnswer
from mlperf_train.rules.convergence import t_quantile
from mlperf_train.rules.facts import scored_by_throughput
from mlperf_train.score.entries import Entry, differences

CONFIDENCE = 0.95
_NAMED = 3


@dataclass(frozen=True)
class Comparison:
    """Each ratio is above 1 where B is better. `speedup` is `throughput_ratio` times `convergence_ratio`."""

    benchmark: str
    speedup: float
    interval: tuple[float, float] | None
    throughput_ratio: float | None
    convergence_ratio: float | None
    training_throughput_ratio: float | None
    speedup_per_accelerator: float | None
    throughput_ratio_per_accelerator: float | None
    a: Entry
    b: Entry
    warnings: list[str]


def matching_pair(first: Sequence[Entry], second: Sequence[Entry]) -> tuple[Entry, Entry]:
    """Each side may hold several sets, as long as one benchmark is on both."""
    pairs = [(a, b) for a in first for b in second if a.is_like(b)]
    pairs = [(a, b) for a, b in pairs if a.tier == b.tier] or pairs
    if not pairs:
        held = (", ".join(dict.fromkeys(entry.benchmark for entry in side)) for side in (first, second))
        raise InputError("A holds {} and B holds {}: different benchmarks cannot be compared".format(*held))
    if len(pairs) > 1:
        side, entries = ("A", [a for a, _ in pairs]) if len({a for a, _ in pairs}) > 1 else ("B", [b for _, b in pairs])
        names = list(dict.fromkeys(f"{entry.benchmark} in {entry.name}" for entry in entries))
        listed = "; ".join(names[:_NAMED]) + "; ..." * (len(names) > _NAMED)
        raise InputError(f"{side} holds {len(names)} sets that fit ({listed}): name one, or give --benchmark")
    return pairs[0]


def compare(a: Entry, b: Entry) -> Comparison:
    if not (a.minutes and b.minutes):
        raise NoAnswer(f"{(b if a.minutes else a).name} has no score and no estimate; `mlperf-score` on it says why")
    throughput, has_target = _ratio(b.rate_on_the_clock, a.rate_on_the_clock), not scored_by_throughput(a.benchmark)
    speedup = a.minutes / b.minutes if has_target or not throughput else throughput
    sizes = _ratio(a.accelerators, b.accelerators)
    both_timed = None not in (a.evaluation_share, b.evaluation_share)
    return Comparison(
        benchmark=b.present_name,
        speedup=speedup,
        interval=_interval(speedup, a, b),
        throughput_ratio=throughput,
        convergence_ratio=_ratio(speedup, throughput) if has_target else None,
        training_throughput_ratio=_ratio(b.samples_per_second, a.samples_per_second) if both_timed else None,
        speedup_per_accelerator=sizes and speedup * sizes,
        throughput_ratio_per_accelerator=sizes and throughput and throughput * sizes,
        a=a,
        b=b,
        warnings=[*differences(a, b), *_gaps("A", a), *_gaps("B", b)],
    )


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _interval(speedup: float, a: Entry, b: Entry) -> tuple[float, float] | None:
    """Welch's, on the logarithms of the runs' times."""
    if a.deviation is None or b.deviation is None or min(a.runs, b.runs) < 2:
        return None
    first, second = a.deviation**2 / a.runs, b.deviation**2 / b.runs
    spread = first**2 / (a.runs - 1) + second**2 / (b.runs - 1)
    freedom = min(int((first + second) ** 2 / spread + 1e-9), 1000) if spread else 1
    margin = math.exp(t_quantile(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(first + second))
    return speedup / margin, speedup * margin


def _gaps(side: str, entry: Entry) -> Iterator[str]:
    if not entry.valid:
        yield f"{side} has no valid score, so its time is an estimate from {entry.runs} run(s)"
    if entry.deviation is None:
        yield f"{side} has one run, so there is no interval"
    if not entry.samples_per_second:
        yield f"{side}'s logs do not count samples, so the speed-up cannot be split"
    if not entry.accelerators:
        yield f"{side}'s logs have no system file that counts accelerators, so there is no figure for each"
