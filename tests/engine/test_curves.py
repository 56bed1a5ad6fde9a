"""TENSORBOARD=1, read back with TensorBoard's own readers."""

import sys
import threading
from collections import Counter

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.engine.curves import Curves
from tests.support.helpers import make_benchmark
from tests.support.made_logs import write_set
from tests.support.trees import contents


def read(folder):
    reader = event_accumulator.EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def attempt(folder, steps, loss):
    with Curves(folder, "accuracy") as curves:
        for step in steps:
            curves.queueing(step)
            curves.trained(step + 1, loss, 0.5, 100)
            if step % 2:
                curves.evaluated(step + 1, loss)


def test_each_run_has_the_curves_of_its_log(tiny, train, ask):
    result = train("bert", tiny["bert"] | {"TENSORBOARD": 1, "NEXP": 2})
    benchmark = make_benchmark("bert", tiny["bert"])
    assert sorted(path.name for path in (result.logdir / "tensorboard").iterdir()) == ["run_0", "run_1"]
    for index in range(2):
        found = {tag: dict(points) for tag, points in read(result.logdir / f"tensorboard/run_{index}").items()}
        log = result.log(index)
        assert found["train/learning_rate"] == pytest.approx({n + 1: benchmark.learning_rate(n) for n in range(4)})
        for stats, quality in zip(log.all("tracked_stats"), log.all("eval_accuracy"), strict=True):
            step = stats.metadata["step"]
            assert found["train/loss"][step] == pytest.approx(stats.value["train_loss"])
            assert found["train/samples_per_second"][step] == pytest.approx(stats.value["throughput"])
            assert found["eval/MLM accuracy"][step] == pytest.approx(quality.value)
    answer = ask(result.logdir)
    assert "result_1.txt" in answer.out and "tensorboard" not in answer.out + answer.err


def test_it_adds_no_wait_for_the_device_and_no_write_on_the_training_thread(tiny, train, monkeypatch):
    calls, writers = Counter(), set()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or original(*a, **k))

    for name in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
        count(torch.Tensor, name)
    for name in ("synchronize", "read_async", "seconds_between"):
        count(CpuBackend, name)
    for name in ("write", "flush", "close"):
        monkeypatch.setattr(RecordWriter, name, lambda *_: writers.add(threading.current_thread()))
    counts = []
    for switch in (0, 0, 1):  # The first run also fills caches.
        calls.clear()
        train("bert", tiny["bert"] | {"TENSORBOARD": switch})
        counts.append(dict(calls))
    assert counts[1] == counts[2] and counts[1]["read_async"] >= 4 and counts[1]["synchronize"]
    assert writers and threading.current_thread() not in writers


def test_a_resumed_run_has_one_curve(tmp_path):
    attempt(tmp_path, range(7), 3)
    with next(tmp_path.iterdir()).open("ab") as killed:
        killed.write(b"\x40\0\0")
    attempt(tmp_path, range(0), 9)
    attempt(tmp_path, range(4, 9), 2)
    attempt(tmp_path, range(4, 6), 1)
    found = read(tmp_path)
    assert found["train/loss"] == [(1, 3), (2, 3), (3, 3), (4, 3), (5, 1), (6, 1)]
    assert found["eval/accuracy"] == [(2, 3), (4, 3), (6, 1)]
    of_the_server = plugin_event_accumulator.EventAccumulator(str(tmp_path), size_guidance={"tensors": 0}).Reload()
    assert [each.step for each in of_the_server.Tensors("train/loss")] == [1, 2, 3, 4, 5, 6]


def test_a_full_disk_costs_the_curves_and_not_the_run(tiny, train, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(RecordWriter, "flush", full)
    result = train("bridgetower", tiny["bridgetower"] | {"TENSORBOARD": 1})
    assert result.status == 0 and "are incomplete: No space left" in result.err


def test_what_would_lose_the_curves_is_refused_before_the_clock(tiny, train, monkeypatch, tmp_path):
    (tmp_path / "tensorboard").touch()
    train("bert", tiny["bert"] | {"TENSORBOARD": 1}, logdir=tmp_path).assert_refused("cannot write TensorBoard's")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    train("bert", tiny["bert"] | {"TENSORBOARD": 1}).assert_refused('pip install ".[tensorboard]"')


def test_pack_ignores_the_events(ask, tmp_path):
    runs = write_set(tmp_path / "runs")
    before = ask("pack", runs, "-o", tmp_path / "before/acme")
    attempt(runs / "tensorboard/run_0", range(50), 1)
    after = ask("pack", runs, "-o", tmp_path / "after/acme")
    assert after.status == 0 and after.err == before.err.replace("before/", "after/")
    assert list(contents(tmp_path / "after").values()) == list(contents(tmp_path / "before").values())
