"""Compare a set with the reference convergence points of the installed mlperf-logging."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.rulesets import INSTALLED, Ruleset, dropped_at_each_end, required_runs

_CONFIDENCE = 0.95
_ROUNDING = 1e-9  # Means of the same epoch fractions differ in their last bits.
_ALLOWANCE = {"llama31_405b": 46_080}  # Samples by which the official checker lowers its bound.
_BY_EPOCH_NUM = {"bert", "dlrm", "dlrm_dcnv2", "gnn", "gpt3", "maskrcnn", "resnet", "retinanet", "rgat", "rnnt", "ssd"}
_BY_EPOCH_NUM |= {"unet3d", "minigo", "gnmt", "transformer", "ncf"}


@dataclass(frozen=True)
class Convergence:
    """The means are in the benchmark's own unit, epochs or samples. Without a reference point they are None."""

    passed: bool
    global_batch_size: float
    mean: float
    reference_mean: float | None
    lowest_mean: float | None

    @property
    def factor(self) -> float:
        """Return the scaling factor that compensates for converging sooner than the reference."""
        ratio = self.reference_mean / self.mean if self.reference_mean and self.mean > 0 else 1.0
        return ratio if ratio > 1 + _ROUNDING else 1.0


class Point(NamedTuple):
    batch: float
    mean: float
    deviation: float
    runs: int


def check_convergence(ruleset: Ruleset, benchmark: str, batch: float, positions: Sequence[float]) -> Convergence:
    mean = olympic_mean(positions, dropped_at_each_end(benchmark))
    points, runs = reference_points(ruleset, benchmark), required_runs(benchmark)
    if batch > points[-1].batch:
        return Convergence(False, batch, mean, None, None)
    point = next((point for point in points if point.batch == batch), points[0])
    for low, high in pairwise(points):
        if low.batch < batch < high.batch:
            point = _interpolate(low, high, batch)._replace(runs=2 * runs)
    margin = t_quantile(point.runs + runs - 4) * point.deviation * math.sqrt(1 / point.runs + 1 / (runs - 2))
    lowest = max(point.mean - margin, 0) - _ALLOWANCE.get(benchmark, 0)
    return Convergence(mean >= lowest * (1 - _ROUNDING), batch, mean, point.mean, lowest)


@cache
def reference_runs(ruleset: Ruleset, benchmark: str) -> list[tuple[Point, dict[str, Any]]]:
    """Return every point, even one that the checker prunes, with the hyperparameters of its runs."""
    files = {path.name: path for path in (INSTALLED / "rcp_checker" / ruleset.folder).glob("*.json")}
    if (path := files.get(f"rcps_{benchmark}.json")) is None:
        return []
    dropped, found = dropped_at_each_end(benchmark), []
    for entry in json.loads(path.read_bytes()).values():
        values = entry.get("samples to converge") or entry["Epochs to converge"]
        point = Point(entry["BS"], olympic_mean(values, dropped), pstdev(values), len(values) - 2 * dropped)
        found.append((point, entry.get("Hyperparams", {})))
    return found


@cache
def reference_points(ruleset: Ruleset, benchmark: str) -> list[Point]:
    """Return the points by increasing batch size, pruned as in the official checker. There may be none."""
    if not (points := sorted(point for point, _ in reference_runs(ruleset, benchmark))):
        return []
    points = points[points.index(min(points, key=lambda point: point.mean)) :]
    kept = points[:1]
    for point, following in pairwise(points[1:]):
        if point.mean <= _interpolate(kept[-1], following, point.batch).mean:
            kept.append(point)
    return kept + points[1:][-1:]


def _interpolate(low: Point, high: Point, batch: float) -> Point:
    fraction = (batch - low.batch) / (high.batch - low.batch)
    mean = low.mean + fraction * (high.mean - low.mean)
    deviation = low.deviation + fraction * (high.deviation - low.deviation)
    return Point(batch, mean, deviation, low.runs)


def olympic_mean(values: Sequence[float], dropped: int = 1) -> float:
    return fmean(sorted(values)[dropped:-dropped])


@cache
def t_quantile(degrees: int, confidence: float = _CONFIDENCE) -> float:
    """Return a quantile of Student's t distribution. Importing scipy would take longer than all the scoring."""
    low, high = 0.0, math.pi / 2  # The angle whose tangent is t / sqrt(degrees).
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_central_probability(angle, degrees) < 2 * confidence - 1 else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _t_central_probability(angle: float, degrees: int) -> float:
    """Return P(|T| < t), from the finite series for whole degrees of freedom."""
    odd, cosine = degrees % 2, math.cos(angle)
    term, total = cosine**odd, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total


def position_field(ruleset: Ruleset, benchmark: str) -> str:
    """Return the metadata field in which an evaluation records the progress of training."""
    if benchmark == "stable_diffusion" and ruleset.round == (3, 1):
        return "step_num"
    return "epoch_num" if benchmark in _BY_EPOCH_NUM or ruleset.usage == "hpc" else "samples_count"


def to_converge(log: Log, ruleset: Ruleset, benchmark: str) -> float | None:
    """Return the position at which a successful run met its target: that of the last evaluation before run_stop."""
    field = position_field(ruleset, benchmark)
    records = log.among({"eval_accuracy", "eval_error", "run_stop"})
    timed = list(takewhile(lambda record: record.key != "run_stop", records))
    if benchmark == "stable_diffusion":
        return _first_good_checkpoint(list(_evaluations(timed, field)) or list(_evaluations(records, field)), field)
    last = next(_evaluations(timed[::-1] + records[::-1], field), None)
    position = round(last.metadata[field], 3) if last else None
    batch, samples = log.value("global_batch_size"), log.value("train_samples")
    if benchmark == "bert" and is_number(batch) and is_number(samples) and (position or 0) < batch:
        return samples  # The rules let BERT report here when its epoch_num does not count samples.
    return position


def _evaluations(records: Iterable[Record], field: str) -> Iterator[Record]:
    return (r for r in records if r.key != "run_stop" and is_number(r.metadata.get(field)))


def _first_good_checkpoint(evaluations: list[Record], field: str) -> float | None:
    """Checkpoints are evaluated later, in any order, and each metric has its own record."""
    results = [(r.metadata[field], r.metadata.get("metric"), r.value) for r in evaluations if is_number(r.value)]
    good_fid = {position for position, metric, value in results if metric == "FID" and value <= 90}
    good_clip = {position for position, metric, value in results if metric == "CLIP" and value >= 0.15}
    return min(good_fid & good_clip, default=None)
