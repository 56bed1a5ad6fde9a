"""Device energy: the integral, the log record, and a meter that is missing or fails."""

import json
import os
import time
from contextlib import contextmanager, nullcontext
from itertools import count

import pytest

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.engine import energy
from mlperf_train.engine.energy import Energy, Reading, integrate, total
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.mllog.reader import read_log
from mlperf_train.parallel.world import World
from mlperf_train.score import check
from mlperf_train.score.cli import main as score_main
from tests.support.ranks import run_ranks


def seconds_of(log):
    return (log.first("run_stop").time_ms - log.first("run_start").time_ms) / 1000


@pytest.fixture
def meter(monkeypatch):
    return lambda read_watts: monkeypatch.setattr(CpuBackend, "open_power_meter", lambda _: nullcontext(read_watts))


def test_only_the_time_between_start_and_stop_counts():
    ramp = [Reading(second, 100 + 10 * second) for second in range(11)]
    assert integrate(ramp, 2.5, 8.25) == pytest.approx(100 * 5.75 + 5 * (8.25**2 - 2.5**2))


def test_a_short_dropout_is_filled_in_and_a_long_one_gives_no_figure():
    def readings(failed):
        return [Reading(second, None if second in failed else 100) for second in range(101)]

    assert integrate(readings({50}), 0, 100) == pytest.approx(10_000)
    assert integrate(readings(range(50, 60)), 0, 100) is None
    assert integrate(readings(())[:80], 0, 100) is None  # The meter hangs.
    assert integrate([Reading(0, 100), Reading(100, 100)], 0, 100) is None
    assert total([Energy(5.0), Energy(None, "lost")]) == Energy(None, "rank 1: lost")


def test_joules_stand_beside_the_time(tiny, train, meter, monkeypatch, capsys):
    meter(lambda: 1000.0)
    joules = count(1000, 1000)
    monkeypatch.setattr(energy.Recorder, "energy", lambda recorder: recorder.close() or Energy(next(joules)))
    result = train("llama31", tiny["llama31"] | {"TARGET": 99}, "--energy", "--runs", 3)
    assert result.status == 0 and "min  success, 3,000 J (devices only)" in result.out
    [scored] = check(result.logdir)
    [counted] = [run for run in scored.runs if run.counted]
    assert scored.passed and scored.findings == [] and scored.energy_joules is None
    assert f"devices only: {counted.device_energy_joules:,} J (not an MLPerf Power result)" in result.out
    assert "export ENERGY=1" in (result.logdir / "config_0.sh").read_text()
    score_main([str(result.logdir), "--format", "markdown"])
    assert "(devices only) |" in capsys.readouterr().out


def test_the_sum_over_ranks_is_off_the_clock(tiny, train, meter, monkeypatch, tmp_path):
    meter(lambda: 100.0)
    last_keys = []

    def gather(_, own):
        last_keys.extend(read_log(path).records[-1].key for path in tmp_path.glob("*/result_0.txt"))
        return [own]

    monkeypatch.setattr(World, "gather", gather)
    log = train("llama31", tiny["llama31"] | {"ENERGY": 1}).log()
    assert {*last_keys} <= {"run_stop", "device_energy"} and "run_stop" in last_keys
    assert log.records[-1].key == "device_energy" and log.records[-1].value > 0


def a_meter_on_each_rank():
    CpuBackend.open_power_meter = lambda _: nullcontext(lambda: 100.0 + 200 * int(os.environ["RANK"]))
    step = DataParallelStepper.step
    DataParallelStepper.step = lambda *arguments: time.sleep(0.25) or step(*arguments)


def a_meter_on_rank_0_only():
    if os.environ["RANK"] == "0":
        CpuBackend.open_power_meter = lambda _: nullcontext(lambda: 100.0)


@pytest.mark.slow
def test_ranks_are_summed_over_the_timed_run_alone(tiny, tmp_path):
    settings = tiny["llama31"] | {"ENERGY": 1, "WARMUP_TRAIN_STEPS": 4}  # As long as the run.
    result = run_ranks(2, "llama31", settings, tmp_path / "ranks", "--json", before=a_meter_on_each_rank)
    [run] = json.loads(result.out)["sets"][0]["runs"]
    assert run["device_energy_joules"] == pytest.approx(400 * seconds_of(result.log()), rel=0.2)


@pytest.mark.slow
def test_a_missing_meter_stops_the_run_before_the_clock(tiny, train, meter, tmp_path):
    train("llama31", tiny["llama31"], "--energy").assert_refused("ENERGY=1", "DEVICE=cpu")
    meter(lambda: 0)
    train("llama31", tiny["llama31"], "--energy").assert_refused("ENERGY=1", "reads 0 W")
    result = run_ranks(2, "llama31", tiny["llama31"], tmp_path / "ranks", "--energy", before=a_meter_on_rank_0_only)
    assert result.status == 2 and "power of rank 1" in result.err and not result.logdir.exists(), result.err


def test_a_meter_that_fails_in_a_run_costs_only_the_figure(tiny, train, monkeypatch, on_marker):
    broken = []

    def read_watts():
        if broken:
            raise OSError("GPU is lost")
        return 100.0

    @contextmanager
    def open_meter(_):
        yield read_watts
        read_watts()  # It fails to close, too.

    monkeypatch.setattr(CpuBackend, "open_power_meter", open_meter)
    on_marker("run_start", lambda: broken.append(True))
    result = train("llama31", tiny["llama31"] | {"TARGET": 99}, "--energy")
    [run] = check(result.logdir)[0].runs
    assert (result.status, run.converged, run.compliant, run.device_energy_joules) == (0, True, True, None)
    assert "GPU is lost" in result.out and "devices only" not in result.out


@pytest.mark.gpu
def test_a_gpu_reports_its_power(tiny, train):
    pytest.importorskip("pynvml")
    log = train("llama31", tiny["llama31"] | {"DEVICE": "cuda", "COMPILE": 0, "MAX_STEPS": 40}, "--energy").log()
    assert 10 < log.value("device_energy") / seconds_of(log) < 2000
