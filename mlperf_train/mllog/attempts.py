"""Join the attempts of a run that was interrupted and resumed, so that its log reads as that of one run."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from mlperf_train.mllog.records import Interruption, Log, Record, is_number

_HEADER_STARTS = ("cache_clear", "init_start")
_EVALUATION = ("eval_start", "eval_accuracy", "eval_stop")
_BLOCK = ("block_start", "block_stop")
_PROGRESS = (*_BLOCK, *_EVALUATION)
_IDENTITY = ("submission_benchmark", "scoring", "quality_target", "global_batch_size", "seed")


@dataclass
class _Attempt:
    header: list[Record] = field(default_factory=list)  # It includes those of launches that died before they trained.
    opening: Record | None = None  # run_start or run_resume. If that is lacking, the first record of training.
    body: list[Record] = field(default_factory=list)


def joined(log: Log) -> Log:
    """Return the log with one header, its last run_stop, its `interruptions`, and no work that was done again."""
    resumed = log.first("run_resume")
    if not (resumed or log.first("scoring")):  # Other writers may repeat a header for each rank.
        return log
    first, *later = attempts = _attempts(log)
    if not later or (not resumed and len(log.all("run_start")) > 1):
        return log
    records, lost = [*first.header, *filter(None, [first.opening]), *first.body], _LostTime()
    interruptions = []
    for before, attempt in pairwise(attempts):
        stop = _last_stop(before.body)
        if opening := attempt.opening:
            since = _checkpoint_ms(opening, log, before)
            _roll_back(records, attempt, since)
            step, cause = opening.metadata.get("step"), stop and stop.metadata.get("cause")
            interruptions.append(
                Interruption(
                    line=opening.line,
                    step=step if is_number(step) else None,
                    cause=cause if cause in ("signal", "error") else None,
                    checkpoint_ms=since,
                    resume_ms=opening.time_ms,
                    lost_minutes=lost.add(since, opening.time_ms) / 60_000,
                    devices=next((_device_count(r) for r in attempt.header[::-1] if r.key == "devices"), None),
                    problem=next(_problems(log, attempt, stop), None),
                )
            )
            records += _without_empty_block(attempt.body)
        elif stop and not _can_resume(stop):
            if not interruptions:
                return log
        elif last := _last_stop(attempt.header):
            records = [*(record for record in records if record.key != "run_stop"), last]
    # A crash may cut an attempt's last record short, and the next header then begins on that line or the next.
    torn = {attempt.header[0].line - back for attempt in later if attempt.header for back in (0, 1)}
    damage = [each for each in log.damage if each.line not in torn]
    records = [record for record in records if record.key != "device_energy"]  # It covers only one attempt.
    return replace(log, records=records, damage=damage, interruptions=interruptions)


def without_lost_time(log: Log) -> Log:
    """Return a joined log with the times that it would have if the run had never been interrupted."""
    if not log.interruptions:
        return log
    lost = _LostTime()
    for each in log.interruptions:
        lost.add(each.checkpoint_ms, each.resume_ms)
    totals = [0, *accumulate(end - start for start, end in lost.spans)]

    def earlier(time_ms: float) -> float:
        begun = bisect_right(lost.spans, time_ms, key=lambda span: span[0])
        return max(time_ms, lost.spans[begun - 1][1]) - totals[begun] if begun else time_ms

    records = [Record(r.line, earlier(r.time_ms), r.key, r.value, r.metadata) for r in log.records]
    return replace(log, records=records, interruptions=[])


def mean_devices(log: Log, first: int) -> float:
    """Average the number of devices over the time that was not lost. A run may resume on another number."""
    start, stop = log.first("run_start"), log.first("run_stop") or (log.records[-1] if log.interruptions else None)
    if not (start and stop and any(each.devices not in (None, first) for each in log.interruptions)):
        return first
    end, spans = stop.time_ms, []
    for each in reversed(log.interruptions):
        spans.append((max(end - each.resume_ms, 0), each.devices or first))
        end = min(end, each.checkpoint_ms)
    spans.append((max(end - start.time_ms, 0), first))
    total = sum(time for time, _ in spans)
    return sum(time * devices for time, devices in spans) / total if total else first


class _LostTime:
    """The union of the intervals from each checkpoint to its resumption."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []

    def add(self, start: float, end: float) -> float:
        """Return by how much the union grows."""
        counted = 0.0
        while self.spans and self.spans[-1][1] >= start:
            earlier_start, earlier_end = self.spans.pop()
            start, end = min(start, earlier_start), max(end, earlier_end)
            counted += earlier_end - earlier_start
        self.spans.append((start, end))
        return end - start - counted


def _attempts(log: Log) -> list[_Attempt]:
    settings = log.value("settings")
    saves = log.first("checkpoint_saved") or (isinstance(settings, dict) and settings.get("CHECKPOINT_EVERY"))
    attempts, marker = [attempt := _Attempt()], None
    for record in log.records:
        key = record.key
        jumps = saves and not log.damage and key == "block_start" and not _continues(marker, record)
        begins = key in _HEADER_STARTS or jumps if attempt.opening else False
        if begins or (key == "run_resume" and (attempt.opening or len(attempts) == 1)):
            attempts.append(attempt := _Attempt())
        if not attempt.opening and (key in ("run_start", "run_resume") or (key in _PROGRESS and len(attempts) > 1)):
            attempt.opening = record
        if record is not attempt.opening or key in _PROGRESS:
            (attempt.body if attempt.opening else attempt.header).append(record)
        marker = record if key in _PROGRESS or key == "run_resume" else marker
    return attempts


def _continues(marker: Record | None, block_start: Record) -> bool:
    """Return whether a block starts where training stood. This shows a resumption whose records were removed."""
    if marker is None:
        return _samples(block_start) == 0
    paused = marker.key in ("run_resume", "block_stop", "eval_start", "eval_stop")
    return paused and _samples(marker) == _samples(block_start)


def _checkpoint_ms(opening: Record, log: Log, before: _Attempt) -> float:
    """If the log does not say, only the pause since the previous attempt is known to be lost."""
    stated, start = opening.metadata.get("checkpoint_ms"), log.first("run_start") or opening
    known = stated if is_number(stated) else (before.body or [start])[-1].time_ms
    return min(max(known, start.time_ms), opening.time_ms)


def _roll_back(records: list[Record], attempt: _Attempt, checkpoint_ms: float) -> None:
    """Remove what the attempt does again, and end the last block at the restored position."""
    assert attempt.opening
    restored = _samples(attempt.opening)
    evaluation = next((record for record in attempt.body if record.key in _EVALUATION), None)
    again = evaluation is not None and _samples(evaluation) == restored

    def stays(record: Record) -> bool:
        if record.key not in _PROGRESS:
            return record.key in ("init_stop", "run_start")
        complete = record.key == "block_stop" or (record.key == "eval_stop" and not again)
        return _samples(record) < restored or (_samples(record) == restored and complete)

    del records[next((at + 1 for at in reversed(range(len(records))) if stays(records[at])), len(records)) :]
    if next((record.key for record in reversed(records) if record.key in _BLOCK), None) == "block_start":
        position = {name: attempt.opening.metadata.get(name) for name in ("samples_count", "epoch_num")}
        records.append(Record(attempt.opening.line, checkpoint_ms, "block_stop", None, position))


def _without_empty_block(body: list[Record]) -> list[Record]:
    """An attempt that begins with an evaluation may first open and close a block."""
    block = [record for record in body if record.key in _PROGRESS][:2]
    empty = [record.key for record in block] == ["block_start", "block_stop"] and len(set(map(_samples, block))) == 1
    return [record for record in body if record not in block] if empty else body


def _problems(log: Log, attempt: _Attempt, earlier_stop: Record | None) -> Iterator[str]:
    opening = attempt.opening
    assert opening
    if opening.key != "run_resume":
        yield "it has no run_resume record"
    elif not all(is_number(opening.metadata.get(name)) for name in ("checkpoint_ms", "samples_count")):
        yield "run_resume has no number for checkpoint_ms or samples_count"
    elif opening.metadata["checkpoint_ms"] > opening.time_ms:
        yield "its checkpoint_ms is later than run_resume"
    if earlier_stop and not _can_resume(earlier_stop):
        yield f"the run had ended on line {earlier_stop.line}"
    for record in attempt.header:
        fixed = record.key in _IDENTITY or record.metadata.get("hyperparameter") is True
        if fixed and repr(record.value) != repr(log.value(record.key)):  # NaN does not equal itself.
            yield f"its {record.key} on line {record.line} differs from the first attempt's"


def _last_stop(records: list[Record]) -> Record | None:
    return next((record for record in reversed(records) if record.key == "run_stop"), None)


def _can_resume(stop: Record) -> bool:
    return stop.metadata.get("status") == "aborted" and stop.metadata.get("cause") in ("signal", "error")


def _device_count(record: Record) -> int | None:
    count = record.value.get("count") if isinstance(record.value, dict) else None
    return int(count) if is_number(count) and count >= 1 else None


def _samples(record: Record) -> float:
    return count if is_number(count := record.metadata.get("samples_count")) else 0
