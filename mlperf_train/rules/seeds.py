"""Check that runs are independent: none is a copy of another, and none shares a seed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import NO_SCORE, UNCHANGED, Finding, error, shown, warning


def copied_runs(logs: Sequence[Log]) -> Iterator[Finding]:
    """Find runs with equal times, seeds and results. Runs that were launched together may share a start time."""
    by_times: dict[str, list[Log]] = defaultdict(list)
    for log in logs:
        start, stop = log.first("run_start"), log.first("run_stop")
        if not start:
            continue
        earlier = by_times[repr((start.time_ms, stop and stop.time_ms))]
        if other := next((other for other in earlier if _results(other) == _results(log)), None):
            message = f"{log.path.name} is a copy of {other.path.name}, with the same times and results"
            yield error("repeated-run", log.path, start.line, f"{message}; expected different runs", NO_SCORE)
        else:
            earlier.append(log)


def _results(log: Log) -> str:
    return repr([record.value for key in ("seed", "eval_accuracy", "eval_error") for record in log.all(key)])


def shared_seeds(logs: Sequence[Log], fatal: bool) -> Iterator[Finding]:
    """Find runs with equal seeds. That is `fatal` for our own runs, where the same seed gives the same run."""
    seen: dict[str, Log] = {}
    report = partial(error, effect=NO_SCORE) if fatal else partial(warning)
    for log in logs:
        seeds = log.all("seed")
        if seeds and (other := seen.setdefault(repr([record.value for record in seeds]), log)) is not log:
            message = f"{other.path.name} and {log.path.name} have the same seed, {shown(seeds[0].value)}"
            yield report("repeated-run", log.path, seeds[0].line, f"{message}; expected one for each run")


def check_seeds(logs: Sequence[Log]) -> Iterator[Finding]:
    """Apply the closed division's rule: each run logs integer seeds, and no source line logs the same seed twice."""
    seen: dict[str, Log] = {}
    for log in logs:
        records, problems = log.all("seed"), {}
        if not records:
            yield error("seed", log.path, None, "there is no seed record; expected at least one", UNCHANGED)
        for record in records:
            seed, source = _as_int(record.value), [record.metadata.get(field) for field in ("file", "lineno")]
            if seed is None:
                problems[f"seed is {shown(record.value)}; expected a whole number"] = record.line
            elif not {"file", "lineno"} <= record.metadata.keys():
                problems["seed has no file and lineno in its metadata"] = record.line
            elif other := seen.get(identity := repr((seed, source))):
                where = "earlier in this log" if other is log else f"in {other.path.name}"
                problems[f"seed {shown(seed)} is also {where}; expected one for each run"] = record.line
            else:
                seen[identity] = log
        for message, line in list(problems.items())[:1]:
            yield error("seed", log.path, line, message, UNCHANGED)
        if len(records) > 1 and not problems:
            yield warning("seed", log.path, records[1].line, f"the run logs {len(records)} seeds; expected one")


def _as_int(value: object) -> int | None:
    with suppress(ValueError, OverflowError):
        return int(value) if isinstance(value, str | int | float) else None
    return None
