"""`mlperf-train bench --part input`."""

import json
import mmap
import os
import time
from dataclasses import replace
from statistics import fmean

import pytest

from mlperf_train.commands.bench import host_memory, photographs
from mlperf_train.commands.bench.input_report import InputReport, LoaderRate, as_text
from mlperf_train.data.images import host_decoder, jpeg
from mlperf_train.data.split import Reader
from tests.support.helpers import flags
from tests.support.ranks import fork_ranks


@pytest.fixture
def bench(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(photographs, "_DIFFERENT", 2)
    return lambda name, settings, *arguments: train(name, settings, "--part", "input", *arguments, command="bench")


def test_generated_photographs_have_imagenets_size():
    files = [photographs.photograph(seed) for seed in range(8)]
    assert {jpeg.read_header(file)[:2] for file in files} == {(375, 500)}
    assert 60_000 < fmean(map(len, files)) < 130_000  # ImageNet's mean is about 110 kB.


@pytest.mark.parametrize("family", ["resnet", "bridgetower", "retinanet"])
def test_it_sweeps_workers_on_generated_photographs_and_leaves_no_file(tiny, bench, tmp_path, family):
    result = bench(family, tiny[family] | {"DATADIR": ""}, "--workers", "0,2", "--steps", 3, "--json")
    found = json.loads(result.out)
    loaders = found["loaders"]
    assert result.status == 0 and found["generated"] and found["model_samples_per_second"] > 0
    assert [(each["decoder"], each["workers"], each["steps"]) for each in loaders] == [("host", 0, 3), ("host", 2, 3)]
    assert found["samples_per_second"] == max(each["samples_per_second"] for each in loaders)
    assert all(each["host_memory_gib"] > 0.1 for each in loaders) and not list(tmp_path.iterdir())


def test_the_rate_counts_only_what_was_decoded_on_its_clock(tiny, bench, monkeypatch):
    decoded, decode = [], host_decoder.decode_view
    monkeypatch.setattr(host_decoder, "decode_view", lambda *given: decoded.append(decode(*given)))
    monkeypatch.setattr(
        "mlperf_train.commands.bench.input.time", type("Clock", (), {"perf_counter": lambda: len(decoded) / 50})
    )
    found = json.loads(bench("resnet", tiny["resnet"], "--no-model", "--json").out)
    assert found["samples_per_second"] == pytest.approx(50) and found["model_samples_per_second"] is None
    assert not found["generated"] and found["data"] == f"33 samples in {tiny['resnet']['DATADIR']}"


def test_text_data_is_timed_too(tiny, bench):
    result = bench("bert", tiny["bert"], "--steps", 2, "--no-model")
    assert result.status == 0 and "75 samples" in result.out and "Not an MLPerf result" in result.out


def slow_second_rank():
    read = Reader.read
    if os.environ["RANK"] == "1":
        Reader.read = lambda *given: time.sleep(0.5) or read(*given)


@pytest.mark.slow
def test_several_ranks_go_at_the_pace_of_the_slowest(tiny, tmp_path):
    arguments = ["bench", "resnet", *flags(tiny["resnet"]), "--part", "input", "--steps", "2", "--no-model", "--json"]
    found = json.loads(fork_ranks(2, arguments, tmp_path / "ranks", slow_second_rank).out)
    assert (found["world_size"], found["global_batch_size"]) == (2, 32) and found["samples_per_second"] < 32 / 0.5


def test_a_loader_slower_than_the_model_is_called_input_bound():
    report = InputReport("resnet", "data", True, "GPU", 1, 4, 8, 300, [LoaderRate("host", 3, 9, 300, 1, 0)], 1200, None)
    assert "would wait 75% of its time" in as_text(report) and " 0.25 " in as_text(report)
    assert "Input-bound" not in as_text(replace(report, model_samples_per_second=200))


def test_the_peak_includes_memory_that_is_freed_before_the_end():
    def hold(size):
        with mmap.mmap(-1, size) as held:
            held[::4096] = b"x" * len(held[::4096])
            time.sleep(0.5)

    assert host_memory.peak_during(lambda: hold(2**28)) - host_memory.peak_during(lambda: hold(1)) > 2**27


@pytest.mark.slow
def test_bad_input(tiny, bench, train):
    bench("resnet", tiny["resnet"], "--workers", "2,many").assert_refused("NUM_WORKERS", "many")
    bench("resnet", tiny["resnet"], "--decoders", "dali").assert_refused("DECODER", "dali")
    bench("resnet", tiny["resnet"], "--decoders", "host,device").assert_refused("DECODER=device", "DEVICE=cpu")
    bench("resnet", tiny["resnet"] | {"DATADIR": "nowhere"}).assert_refused("nowhere")
    bench("bert", tiny["bert"], "--decoders", "host").assert_refused("no images")
    bench("bert", tiny["bert"] | {"DATADIR": ""}).assert_refused("needs DATADIR")
    train("resnet", tiny["resnet"], "--workers", 2, command="bench").assert_refused("--part input")
