"""Whole runs: the clock, the schedule, several ranks, and what `plan` says."""

import json
import os
from functools import partial
from itertools import groupby, islice

import numpy as np
import pytest
import torch

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.rgat import data, mini, sampler, stage
from mlperf_train.benchmarks.rgat.sampler import Sampler
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.data import sharded_rows
from mlperf_train.data.sharded_rows import RowFiles, RowOwners
from mlperf_train.parallel.placement import Placement
from tests.support.graph_stand_in import record_on_the_cpu
from tests.support.graphs import converted
from tests.support.helpers import flags, settings_of
from tests.support.ranks import fork_ranks, run_ranks


@pytest.mark.parametrize(("batch", "interval", "epoch"), [(2048, 288, 5775), (32_768, 18, 361)])
def test_evaluations_are_counted_anew_in_each_epoch(batch, interval, epoch):
    benchmark = synthetic_benchmark(settings_of("rgat", {"BATCHSIZE": batch}), replicas=8)[0]
    steps = list(islice(benchmark.evaluation_steps(), 21))
    assert steps == [*range(interval, 20 * interval + 1, interval), epoch + interval]
    assert [benchmark.epoch_num(step) for step in steps] == [round(0.05 * n, 2) for n in range(1, 22)]


@pytest.mark.slow
def test_no_edge_or_feature_is_read_before_the_clock_and_each_evaluation_samples_anew(
    job, train, monkeypatch, on_marker
):
    events, draws, sample = [], [], Sampler.sample

    def spy(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: events.append("read") or real(*given, **named))

    def sample_and_record(sampler, papers, seed, growth):
        draws.append((tuple(papers), seed, sampler.sizes.fan_out))
        return sample(sampler, papers, seed, growth)

    spy(data, "mapped"), spy(sharded_rows, "_read")
    monkeypatch.setattr(Sampler, "sample", sample_and_record)
    for marker in ("init_start", "run_start"):
        on_marker(marker, partial(events.append, marker))
    result = train("rgat", job | {"BATCHSIZE": 120}, "--runs", 2)
    assert [event for event, _ in groupby(events)] == ["init_start", "run_start", "read"] * 2
    evaluations = [draw for draw in draws if len(draw[0]) == 20]
    assert len(evaluations) == len(set(evaluations)) == 4 and len({draw[::2] for draw in evaluations}) == 1
    assert {draw[2] for draw in draws} == {(4, 3, 2)} and result.log().value("enlarged_batches") == 0


def test_without_a_compiler_a_run_warns_once_and_samples_with_numpy(job, train, monkeypatch):
    for module in (sampler, stage):
        monkeypatch.setattr(module, "library", lambda: "no cc")
    result = train("rgat", job | {"BATCHSIZE": 120}, "--runs", 1)
    assert result.err.count("(no cc). Install a C compiler") == 1
    assert result.log().value("data_loader")["sampler"] == "NumPy"


def test_a_fetch_overlaps_two_steps_and_waits_for_the_one_before_them(job, monkeypatch):
    """A timestamp here is the number of steps that have been queued. Each fetch notes how many must have ended."""
    benchmark, queued, ended, fetches = converted(job | {"COMPILE": 0}), [], [], []
    opened = benchmark.open_device_stage(backend := open_backend(benchmark.settings, Placement()), 1, training=False)
    backend.timestamp, backend.wait_until = queued.__len__, ended.append
    monkeypatch.setattr(opened, "_fetch_step", lambda n: fetches.append((len(queued), ended[-1])) or [lambda: n])
    for [number] in opened.process(iter(range(6)), ahead=2):
        queued.append(number)
    assert queued == list(range(6)) and fetches == [(0, 0), (0, 0), (1, 0), (2, 1), (3, 2), (4, 3)]


@pytest.mark.parametrize("ranks", [2, 3, 72])
def test_each_row_has_one_owner_who_is_asked_for_it(ranks):
    tables = [RowFiles([f"{kind}{n}" for n in range(40)], count, 1024) for kind, count in (("a", 40_000), ("b", 5))]
    owners, held = RowOwners(tables, ranks), {}
    for rank in range(ranks):
        for name, within, first, count in owners.blocks(rank):
            held |= {(rank, first + n): (name[0], int(name[1:]) * 1024 + within + n) for n in range(count)}
    assert len(held) == len(set(held.values())) == 40_005 and max(row for _, row in held) < owners.share
    assert owners.share < 1.05 * 40_005 / ranks
    wanted = [np.array([39_999, -1, 0, *range(7, 30_000, 13)], np.int32), np.array([4, -1, 2], np.int32)]
    routed = owners.route(wanted, 16)
    positions, asked = np.divmod(routed["places"], ranks)
    names = [(kind, row) for kind, rows in zip("ab", wanted, strict=True) for row in rows]
    found = [held[rank, row] for rank, row in zip(asked, routed["requests"][asked, positions], strict=True)]
    assert all(name[1] < 0 or name == each for name, each in zip(names, found, strict=True))


def record_reads_and_graphs(folder):
    record_on_the_cpu(folder)
    read, sample, is_unlucky = sharded_rows._read, Sampler.sample, os.environ["RANK"] == "1"
    Sampler.sample = lambda own, papers, seed, growth: sample(own, papers, seed, growth or is_unlucky * (seed % 3 == 0))

    def read_and_record(path, offset, out, keep):
        with (folder / f"reads{os.environ['RANK']}").open("a") as file:
            file.write(json.dumps([path.name, offset, len(out)]) + "\n" if not keep else "")
        read(path, offset, out, keep)

    sharded_rows._read = read_and_record


@pytest.mark.slow
def test_three_ranks_read_their_own_features_and_enlarge_their_batches_together(job, train, tmp_path):
    """Some of rank 1's micro-batches need larger shapes, whose graph the warm-up has captured too.

    One rank that never enlarges a batch must give the same losses and accuracies.
    """
    settings = job | {"BATCHSIZE": 20, "GRADIENT_STEPS": 2, "CUDA_GRAPHS": 1}
    three = run_ranks(3, "rgat", settings, tmp_path / "three", before=partial(record_reads_and_graphs, tmp_path))
    assert three.status == 1 and "drops no edge" in three.err, three.err
    assert 0 < three.log().value("enlarged_batches") < 15
    assert three.log().value("lowest_numerical_precision_in_comm") == "fp16"
    one = train("rgat", job | {"BATCHSIZE": 60, "GRADIENT_STEPS": 6})
    assert three.curve() == pytest.approx(one.curve(), rel=1e-4) and one.log().value("enlarged_batches") == 0
    [graphs] = {(tmp_path / f"rank{rank}").read_text().partition("run_start")[2] for rank in range(3)}
    assert set(graphs.split()) == {"replay0", "replay1"}
    reads = [list(map(json.loads, (tmp_path / f"reads{rank}").read_text().splitlines())) for rank in range(3)]
    rows = [(name, at) for own in reads for name, start, size in own for at in range(start, start + size, 32)]
    assert len(rows) == len(set(rows)) == sum(converted(job).inputs.counts.nodes.values()) and all(reads)


@pytest.mark.slow
def test_bench_times_the_input_of_two_ranks(job, tmp_path):
    arguments = ["bench", "rgat", *flags(job | {"FEATURE_MEMORY": "device"}), "--part", "input", "--no-model", "--json"]
    result = fork_ranks(2, arguments, tmp_path / "bench")
    assert result.status == 0 and json.loads(result.out)["loaders"][0]["steps"] == 10, result.err


@pytest.mark.slow
def test_the_mini_learns_nothing_without_edges(train, tmp_path):
    """With its edges, it passes 0.5 within 40 steps. Chance is 1 in 16."""
    mini.write_mini_data(tmp_path)
    for path in tmp_path.rglob("edge_index.npy"):
        np.save(path, np.empty((0, 2), np.int64))
    settings = {"DATADIR": tmp_path, "DEVICE": "cpu", "SEED": 1, "NUM_WORKERS": 0, "EVAL_FREQUENCY": 0.25}
    assert train("rgat/mini", settings, command="prepare").status == 0
    result = train("rgat/mini", settings | {"BATCHSIZE": 400}, "--runs", 1)
    assert result.status == 1 and max(record.value for record in result.log().all("eval_accuracy")) < 0.1


def test_plan_says_where_the_features_fit(train):
    def plan(settings):
        return json.loads(train("rgat/DGXH100", settings, "--json", command="plan").out)

    shipped, on_device = plan({}), plan({"FEATURE_MEMORY": "device"})
    assert shipped["fits"] and not on_device["fits"] and on_device["suggestion"] == {"FEATURE_MEMORY": "host"}
    features = 560e9 / 2**30
    assert on_device["memory_gib"] - shipped["memory_gib"] == pytest.approx(features / 8, rel=0.01)
    graph = on_device["host_memory_parts_gib"]["data"]
    assert 55 < graph < 70 and shipped["host_memory_parts_gib"]["data"] - graph == pytest.approx(features, rel=0.01)


@pytest.mark.slow
def test_a_plan_for_few_devices_moves_the_features_to_the_host(train):
    answer = json.loads(train("rgat/DGXB200", {"DGXNGPU": 2}, "--nodes", 1, "--json", command="plan").out)
    assert answer["fits"] and answer["scaled"]["changes"]["FEATURE_MEMORY"] == "host"


@pytest.mark.parametrize("batch", ["BATCHSIZE", "BATCH_SIZE"])
def test_nvidias_config_lists_the_hops_from_the_outside(from_file, batch):
    text = f"FAN_OUT=5,10,15 EPOCHS=1 {batch}=4096 VALIDATION_{batch}=2048 LEARNING_RATE=0.003 HIDDEN_DIM=512"
    text += " WG_SHARDING_LOCATION=cuda FP8_EMBEDDING=1 AMP=1 PAD_NODE_COUNT_TO=3072 WARMUP_MODEL=1"
    found = from_file("rgat", text).settings
    assert (found.fan_out, found.numepochs, found.lr) == ((15, 10, 5), 1, 0.003)
    assert found.batch_sizes() == (4096, 4096, 2048)
    assert (found.feature_memory, found.feature_dtype) == ("device", "fp8")


@pytest.mark.parametrize("text", ["15;10", "0,5", "65", "1,1,1,1,1", "-1"])
def test_a_bad_fan_out_is_refused(train, text):
    train("rgat/mini", {"NEIGHBOURS": text}).assert_refused(f"NEIGHBOURS={text}", "as in 15,10,5")


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["host", "device"])
@pytest.mark.parametrize("dtype", ["fp16", "fp8"])
def test_a_gpu_fetches_the_features_that_a_cpu_does(job, train, memory, dtype):
    converted(settings := job | {"FEATURE_MEMORY": memory, "FEATURE_DTYPE": dtype, "PRECISION": "fp32", "COMPILE": 0})
    found = train("rgat", settings | {"DEVICE": "cuda", "CUDA_GRAPHS": 1, "NUM_WORKERS": 2})
    assert found.curve()[:2] == pytest.approx(train("rgat", settings).curve()[:2], rel=1e-3), found.err


@pytest.mark.gpu
def test_a_gpu_gathers_rows_of_host_memory_with_its_own_kernel():
    backend = open_backend(settings_of("rgat", {"DEVICE": "cuda"}), Placement())
    stored, rows = sharded_rows._host_rows(5000, 1024).random_(256), torch.randint(5000, (20_001,), dtype=torch.int32)
    with backend.map_host_memory(stored) as mapped:
        assert mapped.is_cuda and backend.take_mapped_rows(mapped, rows.cuda()).cpu().equal(stored[rows])
