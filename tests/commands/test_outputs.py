"""What a run writes is whole, follows the umask, and replaces nothing that another run wrote."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

from mlperf_train.benchmarks.llm import checkpoint
from mlperf_train.commands.outputs import claim_run_files, place_weights
from mlperf_train.errors import InputError
from mlperf_train.host import cache
from mlperf_train.host.writing import draft_in, new_folder, write_file
from tests.support.full_disk import file_size_limit
from tests.support.helpers import FAMILIES, settings_of
from tests.support.ranks import run_ranks

BRIEF = {"WARMUP_TRAIN_STEPS": 0}


@pytest.fixture
def group_umask():
    before = os.umask(0o007)
    yield
    os.umask(before)


def complaints(result):
    assert result.status == 2 and "Traceback" not in result.err, result.err
    return {line for line in result.err.splitlines() if line.startswith("mlperf-train:")}


def modes(folder):
    return {stat.filemode(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize("family", FAMILIES)
def test_all_that_a_run_leaves_follows_the_umask(tiny, train, tmp_path, monkeypatch, group_umask, family):
    monkeypatch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path / "out/cache"))
    train(family, tiny[family], command="prepare")
    train(family, tiny[family] | BRIEF | {"SAVE_DIR": tmp_path / "out/saved"}, logdir=tmp_path / "out/logs")
    assert list(tmp_path.glob("out/saved/*.safetensors")) and not list(tmp_path.glob("out/**/.*"))
    assert modes(tmp_path / "out") == {"drwxrwx---", "-rw-rw----"}


def test_drafted_folders_follow_the_umask(tmp_path, group_umask):
    with new_folder(tmp_path / "out/tree") as draft:
        write_file(draft / "inner/file", b"text")
    cache.build_once(tmp_path / "out/entry", lambda folder: (folder / "file").touch())
    assert modes(tmp_path / "out") == {"drwxrwx---", "-rw-rw----"}


@pytest.mark.parametrize(
    ("runs", "theirs", "ours"),
    [
        (1, "adapter_model.safetensors", ["run_0"]),
        (1, "config.json", ["run_0"]),
        (2, "run_0/model.safetensors", ["run_0-1", "run_1"]),
    ],
)
def test_weights_go_beside_those_that_another_run_saved_meanwhile(tiny, train, tmp_path, on_marker, runs, theirs, ours):
    saved = tmp_path / "saved"
    on_marker("init_start", lambda: (saved / theirs).exists() or write_file(saved / theirs, b"theirs"))
    result = train("bert", tiny["bert"] | BRIEF | {"SAVE_DIR": saved}, "--runs", runs)
    expected = {theirs, *(f"{folder}/{name}" for folder in ours for name in ("config.json", "model.safetensors"))}
    assert {str(path.relative_to(saved)) for path in saved.rglob("*") if path.is_file()} == expected
    assert (saved / theirs).read_bytes() == b"theirs" and f"saved the weights in {saved / ours[0]}\n" in result.err


def test_runs_that_finish_at_the_same_moment_all_keep_their_weights(tmp_path):
    together, names = Barrier(8), ("config.json", "model.safetensors")

    def finish(run):
        with draft_in(tmp_path) as draft:
            for name in names:
                write_file(draft / name, bytes([run]))
            together.wait()
            return place_weights(draft, tmp_path, 0, only_run=True)

    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(finish, range(8)))
    assert all((folder / name).read_bytes() == bytes([run]) for run, folder in enumerate(folders) for name in names)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_disk_that_fills_with_the_weights(tiny, train, tmp_path, on_marker, family):
    with ExitStack() as limits:
        on_marker("run_stop", lambda: limits.enter_context(file_size_limit(3000)))
        result = train(family, tiny[family] | BRIEF | {"SAVE_DIR": tmp_path / "saved"})
    [message] = complaints(result)
    assert f"cannot write the weights to {tmp_path / 'saved'}: File too large" in message
    assert result.log().first("run_stop") and not list((tmp_path / "saved").iterdir())


def fill_up_at_the_first_of_many_files():
    write = checkpoint.write_tensors
    checkpoint._FILE_BYTES = 30_000

    def write_too_much(*arguments):
        with file_size_limit(3000):
            write(*arguments)

    checkpoint.write_tensors = write_too_much


@pytest.mark.slow
def test_ranks_that_gather_the_weights_all_hear_of_a_full_disk(tiny, tmp_path):
    settings = tiny["llama31"] | BRIEF | {"TP": 2, "MAX_STEPS": 2, "SAVE_DIR": tmp_path / "saved"}
    result = run_ranks(2, "llama31", settings, tmp_path / "job", before=fill_up_at_the_first_of_many_files)
    [message] = complaints(result)
    assert "cannot write the weights" in message and not list((tmp_path / "saved").iterdir())


def test_a_disk_that_fills_before_the_clock_leaves_no_run(tiny, train):
    with file_size_limit(3000):
        result = train("bert", tiny["bert"])
    result.assert_refused("result_0.txt", "File too large")
    assert not list(result.logdir.iterdir())


def test_a_disk_that_fills_on_the_clock_leaves_whole_records(tiny, train, tmp_path, on_marker):
    log = tmp_path / "logs/result_0.txt"
    with ExitStack() as limits:
        on_marker("run_start", lambda: limits.enter_context(file_size_limit(log.stat().st_size + 50)))
        result = train("bert", tiny["bert"] | BRIEF, logdir=log.parent)
    assert complaints(result) == {f"mlperf-train: {log}: File too large"}
    assert json.loads(log.read_text().splitlines()[-1].removeprefix(":::MLLOG"))["key"] == "run_start"


def test_a_resolved_config_that_does_not_fit_frees_its_number(tmp_path):
    settings = settings_of("bert", {})
    with file_size_limit(50), pytest.raises(InputError, match=r"cannot write .*config_0\.sh"):
        claim_run_files(tmp_path, settings)
    assert not list(tmp_path.iterdir())


def test_a_full_cache_keeps_no_part_of_an_entry(tmp_path):
    with file_size_limit(50):
        cache.write_entry(tmp_path / "digest", bytes(100))
        with pytest.raises(InputError, match=r"cannot write .*MLPERF_TRAIN_CACHE"):
            cache.build_once(tmp_path / "data", lambda folder: (folder / "file").write_bytes(bytes(100)))
    assert {path.name for path in tmp_path.iterdir()} <= {"data.lock"}
