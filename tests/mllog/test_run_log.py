"""A run's log keeps its markers in order, and always ends with one `run_stop`."""

import signal
from contextlib import suppress

import pytest

from mlperf_train.host.signals import Stopped
from mlperf_train.mllog.reader import read_log
from mlperf_train.mllog.run_log import Cause, RunLog

SETUP = ["cache_clear", "init_start", "init_stop", "run_start"]
MARKERS = [*SETUP, "block_start", "block_stop", "eval_start", "eval_accuracy", "eval_stop"]


@pytest.fixture
def log(tmp_path):
    return RunLog(tmp_path / "result_0.txt", lambda: {"samples_count": 8})


@pytest.mark.parametrize("skipped", range(len(MARKERS)))
def test_a_marker_out_of_order_is_refused(log, tmp_path, skipped):
    with pytest.raises(RuntimeError, match="cannot follow"), log.recording():
        for key in [*MARKERS[:skipped], *MARKERS[skipped + 1 :], "run_stop"]:
            log.write(key)
    records = read_log(tmp_path / "result_0.txt").records
    assert [record.key for record in records] == [*MARKERS[:skipped], "run_stop"]
    assert records[-1].metadata["status"] == "aborted"


@pytest.mark.parametrize(("error", "cause"), [(ValueError("bad\nvalue"), "error"), (Stopped(signal.SIGTERM), "signal")])
def test_a_failure_ends_the_run_with_its_cause(log, tmp_path, error, cause):
    with pytest.raises(type(error)), log.recording():
        log.write("cache_clear", False)
        raise error
    stop = read_log(tmp_path / "result_0.txt").records[-1]
    found = [stop.key, *(stop.metadata[name] for name in ("cause", "reason", "samples_count"))]
    assert found == ["run_stop", cause, str(error).splitlines()[0], 8]


def test_only_the_energy_follows_run_stop(log, tmp_path):
    with suppress(ValueError), log.recording():
        log.abort(Cause.DIVERGED, "the loss is nan")
        log.write("seed", 1)
        log.write("device_energy", 2.0)
        raise ValueError
    records = read_log(tmp_path / "result_0.txt").records
    assert [(r.key, r.metadata.get("cause")) for r in records] == [("run_stop", "diverged"), ("device_energy", None)]
