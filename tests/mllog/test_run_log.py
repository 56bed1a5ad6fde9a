"""A run's log keeps its markers in order, and always ends with one `run_stop`."""

import signal
from contextlib import suppress

import pytest

from mlperf_train.host.signals import Stopped
from mlperf_train.mllog.reader import read_log
from mlperf_train.mllog.run_log import Cause, RunLog

MARKERS = ["init_stop", "run_start", "block_start", "block_stop", "eval_start", "eval_accuracy", "eval_stop"]


@pytest.fixture
def log(tmp_path):
    log = RunLog(tmp_path, index=4, name="x", metric="loss", target=1, higher_is_better=False, global_batch_size=8)
    log.position = lambda: {"samples_count": 8}
    return log


def after_header(log):
    records = read_log(log.path).records
    return records[[record.key for record in records].index("global_batch_size") + 1 :]


@pytest.mark.parametrize("skipped", range(len(MARKERS)))
def test_a_marker_out_of_order_is_refused(log, skipped):
    with pytest.raises(RuntimeError, match="cannot follow"), log:
        for key in [*MARKERS[:skipped], *MARKERS[skipped + 1 :], "run_stop"]:
            log.write(key)
    records = after_header(log)
    assert [record.key for record in records] == [*MARKERS[:skipped], "run_stop"]
    assert records[-1].metadata["status"] == "aborted"


@pytest.mark.parametrize(("error", "cause"), [(ValueError("bad\nvalue"), "error"), (Stopped(signal.SIGTERM), "signal")])
def test_a_failure_ends_the_run_with_its_cause(log, error, cause):
    with pytest.raises(type(error)), log:
        raise error
    [stop] = after_header(log)
    found = [stop.key, *(stop.metadata[name] for name in ("cause", "reason", "samples_count"))]
    assert found == ["run_stop", cause, str(error).splitlines()[0], 8]


def test_only_the_energy_follows_run_stop(log):
    with suppress(ValueError), log:
        log.abort(Cause.DIVERGED, "the loss is nan")
        log.write("seed", 1)
        log.write("device_energy", 2.0)
        raise ValueError
    found = [(record.key, record.metadata.get("cause")) for record in after_header(log)]
    assert found == [("run_stop", "diverged"), ("device_energy", None)]


def test_a_log_with_a_given_number_is_written_from_its_first_record(log, tmp_path):
    with log:
        assert read_log(tmp_path / "result_4.txt").first("init_start")
