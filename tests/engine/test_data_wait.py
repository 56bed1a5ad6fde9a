"""The wait for data: its arithmetic on a scripted device, and real runs on slow and fast storage."""

import os
import shlex
import time
from functools import partial
from types import SimpleNamespace

import pytest

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.benchmarks.resnet.data import ClassFolder
from mlperf_train.cli import main
from mlperf_train.commands import input_advice
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.engine import blocks
from mlperf_train.engine import run as engine_run
from tests.support.ranks import run_ranks

STEPS = 20


class ScriptedDevice:
    """Stands in for the clock, the feed, the stepper and a device's queue. Only what is scripted takes time."""

    gradient_norm, workers, stage = None, 1, DeviceStage()

    def __init__(self, fetch, launch, work, decode):
        self.fetch, self.launch, self.work, self.decode = fetch, launch, work, decode
        self.now = self.busy_until = self.decoded = self.blocked_on_timestamps = 0.0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def load(self, _):
        while True:
            self.now += self.fetch
            self.decoded = max(self.decoded, self.now) + self.decode
            self.busy_until = max(self.busy_until, self.decoded)
            yield []

    def step(self, *_):
        self.busy_until = max(max(self.busy_until, self.now) + self.work, self.now + self.launch)
        self.now += self.launch

    def evaluate(self, _):
        return {"loss": 0.0}

    def timestamp(self):
        return max(self.now, self.busy_until)

    def seconds_between(self, earlier, later):
        self.blocked_on_timestamps += max(0, later - self.now)
        return later - earlier

    def read_async(self, _):
        return partial(self._wait_until, self.timestamp())

    def _wait_until(self, moment):
        self.now = max(self.now, moment)
        return 1.0


@pytest.mark.parametrize(
    ("fetch", "launch", "work", "decode", "first_wait", "later_waits", "block_seconds"),
    [
        pytest.param(8, 1, 10, 0, 8, 0, 8 + STEPS * 10, id="the host blocks behind queued work"),
        pytest.param(14, 1, 10, 0, 14, 5, STEPS * 15 + 9, id="the queue runs dry"),
        pytest.param(3, 10, 0, 0, 3, 3, STEPS * 13, id="the step is on the host"),
        pytest.param(0, 1, 10, 14, 14, 4, STEPS * 14 + 10, id="the device waits for its own decoder"),
    ],
)
def test_only_an_idle_device_counts(
    tiny, train, monkeypatch, fetch, launch, work, decode, first_wait, later_waits, block_seconds
):
    device = ScriptedDevice(fetch, launch, work, decode)
    for name in ("timestamp", "seconds_between", "read_async"):
        monkeypatch.setattr(CpuBackend, name, getattr(device, name))
    monkeypatch.setattr(blocks, "time", SimpleNamespace(perf_counter=lambda: device.now))
    for name in ("Feed", "build_stepper"):
        monkeypatch.setattr(engine_run, name, lambda *_, **__: device)
    one_block = {"MAX_STEPS": STEPS, "VAL_CHECK_INTERVAL": STEPS, "WARMUP_TRAIN_STEPS": 0}
    result = train("llama31", tiny["llama31"] | one_block)
    [block] = result.log().all("tracked_stats")
    waited = first_wait + (STEPS - 1) * later_waits
    assert block.value["throughput"] == pytest.approx(STEPS * 4 / block_seconds)
    assert block.value["data_wait"] == pytest.approx(waited / block_seconds, abs=1e-4)
    assert ("input-bound" in result.err) == ((STEPS - 1) * later_waits >= 10)
    assert device.blocked_on_timestamps == 0


def slow_storage(patch=setattr, rank=None):
    """A twentieth of a second for each image, which is far more than a tiny step takes."""
    original = ClassFolder.open

    def opened(shard):
        read = original(shard)
        return lambda start, stop: time.sleep(0.05 * (stop - start)) or read(start, stop)

    if rank is None or os.environ["RANK"] == str(rank):
        patch(ClassFolder, "open", opened)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_slow_storage_makes_a_run_input_bound(tiny, train, monkeypatch, workers):
    settings = tiny["resnet"] | {"NUM_WORKERS": workers, "BATCHSIZE": 8, "NUMEPOCHS": 1}
    with monkeypatch.context() as patch:
        slow_storage(patch.setattr)
        patch.setattr(input_advice, "_SECONDS_WORTH_SAVING", 0)
        result = train("resnet", settings)
    log = result.log()
    assert log.value("tracked_stats")["data_wait"] > 0.3 and log.value("tracked_stats")["data_wait_rank"] == 0
    assert (log.value("data_loader"), log.value("host_fallbacks")) == ({"workers": workers, "decoder": "host"}, 0)
    assert "run 1/1: input-bound" in result.err and f"copy {settings['DATADIR']} to faster storage" in result.err
    if workers:
        command = shlex.split(result.err.partition("measure the loader alone: ")[2].splitlines()[0])
        assert main([*command[1:], "--steps", "2"]) == 0


@pytest.mark.slow
def test_a_loader_that_keeps_ahead_is_not_blamed(tiny, train, monkeypatch):
    step = engine_run.build_stepper

    def slow_stepper(*arguments):
        stepper = step(*arguments)
        stepper.step = lambda *given, original=stepper.step: time.sleep(0.4) or original(*given)
        return stepper

    monkeypatch.setattr(engine_run, "build_stepper", slow_stepper)
    monkeypatch.setattr(input_advice, "_SECONDS_WORTH_SAVING", 0)
    result = train("resnet", tiny["resnet"] | {"NUM_WORKERS": 1, "WARMUP_TRAIN_STEPS": 0})
    assert "input-bound" not in result.err and "NUM_WORKERS" not in result.err


@pytest.mark.slow
def test_a_run_of_seconds_gets_no_advice(tiny, train, monkeypatch):
    slow_storage(monkeypatch.setattr)
    result = train("resnet", tiny["resnet"] | {"NUM_WORKERS": 0, "BATCHSIZE": 8, "NUMEPOCHS": 1})
    assert result.log().value("tracked_stats")["data_wait"] > 0.3 and "waited" not in result.err


def slow_rank_1():
    slow_storage(rank=1)
    input_advice._SECONDS_WORTH_SAVING = 0


@pytest.mark.slow
def test_the_worst_rank_is_named(tiny, tmp_path):
    settings = tiny["resnet"] | {"BATCHSIZE": 4, "NUMEPOCHS": 1}
    result = run_ranks(2, "resnet", settings, tmp_path / "run", before=slow_rank_1)
    assert result.log().value("tracked_stats")["data_wait_rank"] == 1
    assert "input-bound: rank 1 on " in result.err and "the worst of 2" in result.err
