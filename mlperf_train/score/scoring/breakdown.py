"""Compute where a run's time went, and how fast it trained, from its log's markers."""

from dataclasses import dataclass, field
from operator import attrgetter

from mlperf_train.mllog.records import Log, Record
from mlperf_train.rules.qualities import evaluations
from mlperf_train.rules.samples import Positions

_MINUTE_MS = 60_000
_TRAINING_RESUMES = ("eval_stop", "block_start", "epoch_start")


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    init_minutes: float | None = None
    training_minutes: float | None = None
    evaluation_minutes: float | None = None  # Counts only the pauses in training within the timed region.
    samples_to_converge: float | None = None
    samples_per_second: float | None = None  # Uses the training time, or the total time if that is unknown.
    samples_per_second_per_device: float | None = None
    unknown: dict[str, str] = field(default_factory=dict)  # Why a field above has no value.


def break_down(log: Log, positions: Positions, converged_at: float | None, devices: float | None) -> Breakdown:
    """`converged_at` is in the unit of `positions`. If it is None, the rate is measured up to the last evaluation."""
    unknown: dict[str, str] = {}
    init = _span(log, "init_start", "init_stop")
    if not init:
        unknown["init_minutes"] = "the log has no init_start followed by init_stop"
    clock = _span(log, "run_start", "run_stop")
    paused = _paused_ms(log, *clock) if clock else None
    if paused is None:
        why = "the log does not mark when evaluations start" if clock else "the log has no run_start or no run_stop"
        unknown |= dict.fromkeys(("training_minutes", "evaluation_minutes"), why)
    samples = positions.samples(converged_at) or None
    uncounted = f"the log does not say how many samples its {positions.field} stands for"
    if not samples:
        why = "the log does not say where the run met a target" if positions.samples_each else uncounted
        unknown["samples_to_converge"] = why
    rate = _rate(samples, *clock, paused) if clock and samples else _rate_so_far(log, positions)
    if not rate:
        why = "no evaluation before run_stop has a sample count" if positions.samples_each else uncounted
        unknown |= dict.fromkeys(("samples_per_second", "samples_per_second_per_device"), why)
    elif not devices:
        unknown["samples_per_second_per_device"] = "neither the log nor a system file counts any accelerators"
    return Breakdown(
        init_minutes=init and (init[1] - init[0]) / _MINUTE_MS,
        training_minutes=(clock[1] - clock[0] - paused) / _MINUTE_MS if clock and paused is not None else None,
        evaluation_minutes=None if paused is None else paused / _MINUTE_MS,
        samples_to_converge=samples,
        samples_per_second=rate,
        samples_per_second_per_device=rate / devices if rate and devices else None,
        unknown=unknown,
    )


def _span(log: Log, opening: str, closing: str) -> tuple[float, float] | None:
    starts, stops = ([record.time_ms for record in log.all(key)] for key in (opening, closing))
    return (min(starts), max(stops)) if starts and stops and min(starts) <= max(stops) else None


def _paused_ms(log: Log, start: float, stop: float) -> float | None:
    """Return how long training paused for evaluation. One that overlaps training or follows `stop` is free."""
    if not log.first("eval_start"):
        return None
    paused, since = 0.0, None
    markers = sorted(log.among({"eval_start", *_TRAINING_RESUMES}), key=attrgetter("time_ms"))
    if _ends_in_an_overlap(log, markers):  # Those steps only filled the wait for the result, and count no samples.
        del markers[-2]
    for record in markers:
        if since is None and record.key != "eval_start":
            continue
        moment = record.time_ms if start <= record.time_ms <= stop else min(max(record.time_ms, start), stop)
        if since is not None:
            paused += moment - since
        since = moment if record.key == "eval_start" else None
    return paused if since is None else paused + stop - since


def _ends_in_an_overlap(log: Log, markers: list[Record]) -> bool:
    """Return whether a run of ours trained on beside the evaluation that passed."""
    if [record.key for record in markers[-3:]] != ["eval_start", "block_start", "eval_stop"]:
        return False
    return bool(log.first("scoring") and (stop := log.first("run_stop")) and stop.metadata.get("status") == "success")


def _rate(samples: float, start: float, stop: float, paused: float | None) -> float | None:
    training_ms = stop - start - (paused or 0)
    return samples / training_ms * 1000 if training_ms >= 1 else None


def _rate_so_far(log: Log, positions: Positions) -> float | None:
    start, stop = log.first("run_start"), log.first("run_stop")
    timed = [record for record in evaluations(log) if not stop or record.time_ms <= stop.time_ms]
    if stop and log.first("quality_targets"):  # We evaluate these runs offline, and run_stop is the last checkpoint's.
        timed = timed or [stop]
    samples = positions.samples(timed[-1].metadata.get(positions.field)) if timed else None
    if not (start and samples):
        return None
    span = start.time_ms, timed[-1].time_ms
    return _rate(samples, *span, _paused_ms(log, *span))
