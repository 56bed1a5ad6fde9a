"""`prepare` packs BERT's samples into rows, and `run`, `plan` and `bench` find them."""

import errno
import json
import os
import pickle
import shlex
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch

from mlperf_train.benchmarks.bert import rows
from mlperf_train.benchmarks.bert.packing import pack
from mlperf_train.cli import main
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.plan.assumed import Assumed
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine import run as engine_run
from tests.support.assets import POSITIONS, write_hdf5
from tests.support.bert_assets import official_lengths, rows_of_two_on_average, sample_of, write_tfrecord
from tests.support.helpers import make_benchmark, read_all, settings_of

SAMPLES = [sample for row in rows_of_two_on_average(60) for sample in row]
WRITERS = {"varlength": write_hdf5, "fixed": lambda *given: write_hdf5(*given, fixed=True), "tfrecord": write_tfrecord}


@pytest.fixture
def unpacked(tiny, tmp_path, monkeypatch):
    """Three files, which become four parts."""
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(rows, "_MAX_IN_A_PART", 30)

    def settings(form="varlength", samples=SAMPLES):
        for number, some in enumerate((samples[:7], samples[7:70], samples[70:])):
            WRITERS[form](tmp_path / f"my data/part-{number:05}-of-00003", some)
        places = {"DATADIR": tmp_path / "my data", "EVALDIR": tiny["bert"]["DATADIR"] / "eval"}
        return tiny["bert"] | places | {"PACKED_ROWS": 1}

    return settings


def parts(tmp_path):
    return {path: path.read_bytes() for path in sorted(tmp_path.glob("cache/packed/*/part_*"))}


def slow_paths(settings, replicas=1):
    return estimator_of(Assumed(settings_of("bert", settings), replicas).benchmark).slow_paths()


def test_official_lengths_fill_rows_as_nvidias_do_and_in_no_order():
    rng = np.random.default_rng(0)
    lengths = official_lengths(rng, 20_000)
    packed = pack(lengths, 512, rng)
    assert sorted(number for row in packed for number in row) == list(range(len(lengths)))
    assert all(1 <= len(row) <= 3 and lengths[row].sum() <= 512 for row in packed)
    assert 1.995 < len(lengths) / len(packed) <= 2
    for trait in (len, lambda row: lengths[row[0]], lambda row: row[0]):
        values = np.array(list(map(trait, packed)))
        assert abs(np.corrcoef(values, range(len(packed)))[0, 1]) < 0.04
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.04


@pytest.mark.parametrize("seed", range(20))
def test_any_lengths_are_packed_once_and_never_over_two_in_a_row_on_average(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.integers(1, 40))
    lengths = rng.integers(1, rng.integers(1, width + 1) + 1, rng.integers(1, 80))
    packed = pack(lengths, width, rng)
    assert sorted(number for row in packed for number in row) == list(range(len(lengths)))
    assert all(1 <= len(row) <= 3 and lengths[row].sum() <= width for row in packed)
    assert len(lengths) <= 2 * len(packed)


@pytest.mark.parametrize("form", WRITERS)
def test_the_rows_hold_every_sample_once_and_the_data_stays_as_it_is(unpacked, train, tmp_path, form):
    settings = unpacked(form)
    before = {path: path.stat().st_mtime_ns for path in (settings["DATADIR"], *settings["DATADIR"].iterdir())}
    assert json.loads(train("bert", settings, "--json", command="prepare").out)["train_samples"] == len(SAMPLES)
    assert {path: path.stat().st_mtime_ns for path in before} == before and len(parts(tmp_path)) == 4
    found = [
        each for row in read_all(make_benchmark("bert", settings).training_split(0))[::2] for each in row["packed"]
    ]
    names = ("tokens", "segments", "masked", "labels", "next_sentence")
    assert Counter(tuple(tuple(np.ravel(each[name])) for name in names) for each in found) == Counter(
        tuple(tuple(np.ravel(value)) for value in sample.values()) for sample in SAMPLES
    )


def test_a_run_is_told_the_command_that_packs_and_then_finds_the_rows(unpacked, train, tmp_path, monkeypatch):
    settings, cleared = unpacked() | {"CLEAR_CACHES": 1}, []
    monkeypatch.setattr(engine_run, "clear_page_cache", cleared.extend)
    before, (advice,) = train("bert", settings), slow_paths(settings)
    assert advice in before.err and not before.log().all("samples_in_a_row") and not parts(tmp_path)
    assert "export PACKED_ROWS=0" in (before.logdir / "config_0.sh").read_text()
    assert main(shlex.split(advice.partition("mlperf-train ")[2])) == 0
    after = train("bert", settings)
    assert "single samples" not in after.err and not slow_paths(settings)
    assert (after.log().value("train_samples"), after.log().value("samples_in_a_row")) == (len(SAMPLES), 2)
    assert after.log().first("data_fingerprint").metadata["verified"] and set(parts(tmp_path)) <= set(cleared)
    assert not make_benchmark("bert", settings | {"PACKED_ROWS": 0}).inputs.rows
    assert not make_benchmark("bert", settings | {"BATCHSIZE": 3}).inputs.rows
    write_hdf5(settings["DATADIR"] / "part-00000-of-00003", SAMPLES[:6])
    assert not make_benchmark("bert", settings).inputs.rows and slow_paths(settings) == [advice]


def test_samples_too_long_to_pack_stay_single(unpacked, train, tmp_path):
    settings = unpacked(samples=[sample_of(POSITIONS, seed) for seed in range(80)])
    result = train("bert", settings, command="prepare")
    assert result.status == 0 and "hold 1.00 samples each" in result.err and not parts(tmp_path)
    (advice,) = slow_paths(settings | {"CUDA_GRAPHS": 1}, replicas=8)
    assert "without CUDA graphs" in advice and "mlperf-train prepare" not in advice
    assert len(make_benchmark("bert", settings).training_split(0)) == 80


def test_packing_resumes_after_a_full_disk_and_mends_a_cut_part(unpacked, train, tmp_path, monkeypatch):
    settings, room = unpacked(), iter([True, True, False])

    def sync(_):
        if not next(room):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        train("bert", settings, command="prepare").assert_refused("No space left", "MLPERF_TRAIN_CACHE")
    finished = {path: path.stat().st_mtime_ns for path in parts(tmp_path)}
    folder = min(finished).parent
    assert sorted(folder.iterdir()) == list(finished) and len(finished) == 2 and slow_paths(settings)
    assert "packing 60 samples" in train("bert", settings, command="prepare").err
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    whole = parts(tmp_path)
    os.truncate(min(whole), 3000)
    assert slow_paths(settings) and "packing 30 samples" in train("bert", settings, command="prepare").err
    assert parts(tmp_path) == whole


def test_a_part_keeps_the_attribute_by_which_every_release_resumes(unpacked, train, tmp_path):
    train("bert", unpacked(), command="prepare")
    with h5py.File(min(parts(tmp_path))) as file:
        assert list(file.attrs) == ["most_words"]


def test_too_little_space_is_found_first(unpacked, train, tmp_path, monkeypatch):
    settings, usage = unpacked(), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_000))
    train("bert", settings, command="prepare").assert_refused("GB free", tmp_path / "cache", "MLPERF_TRAIN_CACHE")
    assert not parts(tmp_path)


def test_two_jobs_and_any_order_give_the_same_files_under_the_umask(unpacked, tmp_path, monkeypatch, capsys):
    split, umask = make_benchmark("bert", unpacked()).inputs.train, os.umask(0o027)
    try:
        with ThreadPoolExecutor(2) as jobs:
            made = list(jobs.map(rows.make_rows, [split] * 2, [POSITIONS] * 2))
    finally:
        os.umask(umask)
    assert [len(each.split) for each in made] == [len(SAMPLES)] * 2 and capsys.readouterr().err.count(
        "packing 120"
    ) == 1
    folder = min(first := parts(tmp_path)).parent
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    assert folder.stat().st_mode & 0o777 == 0o750
    shutil.rmtree(folder)
    monkeypatch.setattr(
        rows, "map_files", lambda job, items, *_: list(map(job, pickle.loads(pickle.dumps(items[::-1]))))
    )
    rows.make_rows(split, POSITIONS)
    assert parts(tmp_path) == first


@pytest.mark.parametrize("name", ["bert/DGXH100", "bert/H100x1", "bert/GB200x512"])
def test_bench_of_a_shipped_config_has_the_packed_shape_with_no_data(name):
    settings = settings_of(name, {})
    benchmark = synthetic_benchmark(settings, settings.dgxnnodes * settings.dgxngpu)[0]
    (batch,) = benchmark.warm_up_batches(settings.micro_batch, torch.Generator())
    assert len(batch["tokens"]) == settings.micro_batch * 256 and not estimator_of(benchmark).slow_paths()


def test_files_of_long_and_of_short_samples_are_packed_together(unpacked, train, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK", 2)
    lengths = [POSITIONS] * 40 + [POSITIONS // 4] * 120
    settings = unpacked(samples=[sample_of(length, seed) for seed, length in enumerate(lengths)])
    monkeypatch.setattr(rows, "_MAX_IN_A_PART", 40)
    train("bert", settings, command="prepare")
    assert make_benchmark("bert", settings).inputs.rows.samples_in_a_row == 2
