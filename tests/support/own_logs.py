"""Logs of a user's own loop, and interrupted copies of any log, with exact times."""

import json
from copy import deepcopy

from tests.support.made_logs import MAY_2025, MadeLog

MINUTE = 60_000


def own_log(index=0, qualities=(0.5, 0.8, 0.95), minutes=1, name="my_model", target=0.9, status="success", **changes):
    """Each block of 640 samples takes `minutes`, of which a tenth is its evaluation."""
    log, now = MadeLog(), MAY_2025 + index * 600 * MINUTE
    scoring = {"metric": "accuracy", "higher_is_better": True, "runs": 3}
    scoring = changes.pop("scoring", {key: changes.pop(key, value) for key, value in scoring.items()})
    header = {"cache_clear": True, "init_start": None, "submission_benchmark": name, "submission_division": "open"}
    for key, value in (header | {"scoring": scoring, "quality_target": target, "global_batch_size": 64}).items():
        log.add(key, value, now)
    for key, value in changes.items():
        log.add(key, value, now, hyperparameter=True)
    log.add("init_stop", None, now)
    log.add("run_start", None, now)
    for block, quality in enumerate(qualities):
        log.add("block_start", None, now, samples_count=640 * block)
        now, position = now + round(0.9 * minutes * MINUTE), 640 * (block + 1)
        log.add("block_stop", None, now, samples_count=position)
        log.add("eval_start", None, now, samples_count=position)
        now += round(0.1 * minutes * MINUTE)
        log.add("eval_accuracy", quality, now, samples_count=position)
        log.add("eval_stop", None, now, samples_count=position)
    log.add("run_stop", None, now, status=status, samples_count=640 * len(qualities))
    return log


def write_logs(folder, *logs):
    folder.mkdir(parents=True, exist_ok=True)
    for index, log in enumerate(logs):
        (folder / f"result_{index}.txt").write_text(log.text())
    return folder


def own_set(folder, times=(1, 2, 4), **options):
    return write_logs(folder, *(own_log(index, minutes=minutes, **options) for index, minutes in enumerate(times)))


def read_made(path):
    return MadeLog(json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines())


def interrupted(whole, *kills, pause=5 * MINUTE, cause=None):
    """Return the log that the run would have left, and the minutes that it lost.

    Each kill is `(saved, killed)`: how many of the unbroken log's records precede the checkpoint, and the kill.
    """
    opening = whole.line("run_start")
    log, written, delay = MadeLog(), 0, 0

    def write(records, **changes):
        log.extend(deepcopy(record) | {"time_ms": record["time_ms"] + delay} | changes for record in records)

    saved_ms = {opening: whole[opening - 1]["time_ms"]}
    for saved, killed in kills:
        write(whole[written:killed])
        checkpoint_ms = saved_ms.setdefault(saved, whole[saved - 1]["time_ms"] + delay)
        position = {"samples_count": whole[saved - 1]["metadata"].get("samples_count", 0)}
        if cause:
            log.add("run_stop", None, log[-1]["time_ms"], status="aborted", cause=cause)
        now = log[-1]["time_ms"] + pause
        write(whole[: opening - 1], time_ms=now)
        log.add("run_resume", None, now, step=position["samples_count"] // 64, checkpoint_ms=checkpoint_ms, **position)
        if whole[saved]["key"] == "eval_start":
            log.add("block_start", None, now, **position)
            log.add("block_stop", None, now, **position)
        written, delay = saved, now - whole[saved - 1]["time_ms"]
    write(whole[written:])
    return log, delay / MINUTE
