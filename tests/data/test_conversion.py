"""A conversion survives kills, full disks and other jobs, and can be shared among the tasks of an array."""

import errno
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from mlperf_train.data.conversion import Conversion, Part, convert
from mlperf_train.errors import InputError
from tests.support.helpers import ROOT


def conversion_of(folder, builds, size=1):
    return Conversion("count", folder / "out", [Part(str(number), build, size) for number, build in enumerate(builds)])


def write(path):
    path.write_text(str(os.getpid()))


def die(path):
    path.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)


def names(folder):
    return sorted(path.name for path in (folder / "out").iterdir() if path.suffix != ".lock")


def test_the_tasks_of_an_array_build_each_part_once(tmp_path):
    built = []
    conversion = conversion_of(tmp_path, [lambda path: built.append(write(path))] * 5)
    assert not convert(conversion, share=(1, 3)) and names(tmp_path) == ["1", "4"]
    assert not convert(conversion, share=(6, 7)) and not convert(conversion, share=(0, 3))
    assert convert(conversion, share=(2, 3)) and convert(conversion) and len(built) == 5


@pytest.mark.parametrize(("parts", "share"), [(1, (3, 4)), (3, (0, 1))])
def test_a_second_job_takes_the_free_parts_and_waits_for_the_busy_one(tmp_path, monkeypatch, parts, share):
    started, waiting, builders = threading.Event(), threading.Event(), []

    def build(path):
        builders.append(threading.get_ident())
        write(path)
        if not started.is_set():
            started.set()
            assert waiting.wait(20)

    monkeypatch.setattr("mlperf_train.data.conversion.note", lambda text: "waiting" in text and waiting.set())
    conversion = conversion_of(tmp_path, [build] * parts)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(convert, conversion)
        assert started.wait(20) and convert(conversion, share) and first.result()
    assert builders[1:] == [threading.get_ident()] * (parts - 1) and len(names(tmp_path)) == parts


def test_a_full_disk_keeps_the_finished_parts_and_no_draft(tmp_path):
    def fill(path):
        write(path)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(InputError, match=r"cannot write .*out/1: No space left"):
        convert(conversion_of(tmp_path, [write, fill]))
    assert names(tmp_path) == ["0"] and convert(conversion_of(tmp_path, [fill, write]))


def test_the_free_space_must_hold_the_missing_parts(tmp_path, monkeypatch):
    conversion, usage = conversion_of(tmp_path, [write] * 3, size=1000), shutil.disk_usage(tmp_path)
    convert(conversion, share=(0, 3))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1999))
    with pytest.raises(InputError, match=r"GB to count, and .*out has .* GB free"):
        convert(conversion)
    assert names(tmp_path) == ["0"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2000))
    assert convert(conversion)


@pytest.mark.slow
def test_a_killed_worker_is_named_and_the_next_call_removes_its_draft(tmp_path):
    with pytest.raises(InputError, match="worker processes was killed while converting"):
        convert(conversion_of(tmp_path, [die, die], size=20 << 20))
    assert list(tmp_path.rglob("draft")) and not {"0", "1"} & {*names(tmp_path)}
    assert convert(conversion_of(tmp_path, [write, write])) and names(tmp_path) == ["0", "1"]


@pytest.mark.parametrize(
    ("array", "arguments", "output"),
    [
        ((), [], "-m mlperf_train prepare some"),
        ((0, 0, 7, 8), [], "-m mlperf_train prepare some --part 0/8"),
        ((4, 1, 4, 4), ["other/one", "--set", "A=1"], "-m mlperf_train prepare other/one --set A=1 --part 3/4"),
        ((2, 0, 4, 3), [], "prepare.sub: the array must be one range without gaps, such as --array=0-7"),
    ],
)
def test_the_slurm_script_turns_an_arrays_index_into_a_share(array, arguments, output):
    variables = {"PATH": os.environ["PATH"], "SLURM_JOB_ID": "1", "BENCHMARK": "some", "MLPERF_PYTHON": "echo"}
    for name, value in zip(("ID", "MIN", "MAX", "COUNT"), array, strict=False):
        variables[f"SLURM_ARRAY_TASK_{name}"] = str(value)
    run = partial(subprocess.run, env=variables, capture_output=True, text=True)
    result = run(["bash", ROOT / "slurm/prepare.sub", *arguments])
    assert (result.stdout + result.stderr).strip() == output and result.returncode == 2 * ("gaps" in output)
