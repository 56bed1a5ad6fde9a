import gc
import json
import os
import platform
import shlex
import signal
import subprocess
from itertools import count
from unittest import mock

# PRECISION=auto then means fp32 on every CPU, also in the processes that tests start. Tests of bf16 ask for it.
if platform.machine() == "x86_64":
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import pytest
import torch

from mlperf_train.cli import main
from mlperf_train.config.dialects.translate import translated_names
from mlperf_train.config.load import load_config
from mlperf_train.config.registry import settings_class
from mlperf_train.data.datasets import seed_all
from mlperf_train.score.cli import main as score_main
from tests.support.assets import llama_rows, stock_bert, write_parquet, write_tiny_benchmarks
from tests.support.helpers import FAMILIES, ROOT, Answer, Result, flags
from tests.support.own_benchmarks import isolated, on_two_ranks  # noqa: F401

# Tests send these signals to child processes, which would ignore them under `nohup` or a shell's `&`.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

_LONGEST_FILES = ("test_mini", "test_layouts", "test_slurm", "test_processes", "test_official_route")
_LONGEST_FILES += ("test_gaudi_runs", "test_qualify_slurm", "test_docs", "test_runs", "test_resuming_exactly")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in _LONGEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    # Every run collects garbage, which takes half a second if it must scan all the libraries that the tests import.
    gc.collect()
    gc.freeze()
    seed_generators()


def pytest_runtest_call(item):
    seed_generators()


def seed_generators():
    """The draws of a test and of its fixtures must not depend on which tests the worker ran before."""
    seed_all(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """Keep the developer's exported settings and caches away from the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for family in FAMILIES:
            names = settings_class(family).names()
            ours = [f"MLPERF_TRAIN_{name}" for name in ("PUBLISHED", "SOURCED", "MIRROR")]
            for name in (*names, *translated_names(family), *ours):
                patch.delenv(name, raising=False)
        patch.setenv("MLPERF_TRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        if "CC" not in os.environ:
            patch.setenv("CC", shlex.quote(str(ROOT / "tests/support/cached_cc")))
            patch.setenv("CACHED_CC_FOLDER", str(tmp_path_factory.mktemp("built")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def own_environment():
    """Restore the environment, since a command exports its config's variables."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_benchmarks(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def aligned(tiny, tmp_path_factory):
    """Return `tiny` with sizes that FP8 accepts."""
    root = tmp_path_factory.mktemp("aligned")
    stock_bert(intermediate_size=64).save_pretrained(root / "bert")
    write_parquet(root / "reports/train-00000-of-00001.parquet", llama_rows(13, 0, length=32))
    write_parquet(root / "reports/validation-00000-of-00001.parquet", llama_rows(7, 1, hide_prompts=True, length=32))
    changes = {
        "bert": {"MODEL": root / "bert"},
        "llama_lora": {"DATADIR": root / "reports"},
        "llama31": {"SEQ_LENGTH": 32},
    }
    return {family: settings | changes.get(family, {}) for family, settings in tiny.items()}


@pytest.fixture
def train(tmp_path, capsys):
    """Call `mlperf-train run` in this process. Each call logs into a new folder, unless one is given."""
    numbers = count()

    def run(name, settings, *arguments, logdir=None, command="run"):
        logdir = logdir or tmp_path / f"logs{next(numbers)}"
        capsys.readouterr()
        status = main([command, name, *flags(settings | {"LOGDIR": logdir}), *map(str, arguments)])
        return Result(status, *capsys.readouterr(), logdir)

    return run


@pytest.fixture
def score(capsys):
    """Call `mlperf-score --json` in this process, and return its exit status and its sets."""

    def run(*arguments):
        capsys.readouterr()
        status = score_main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)["sets"]

    return run


@pytest.fixture
def on_marker(monkeypatch):
    """Call a function just after the engine writes a key."""
    from mlperf_train.mllog.later_evaluations import LaterEvaluations
    from mlperf_train.mllog.run_log import RunLog

    def register(wanted, react):
        write = RunLog.write

        def write_and_react(self, key, *value, **metadata):
            write(self, key, *value, **metadata)
            if key == wanted:
                react()

        monkeypatch.setattr(RunLog, "write", write_and_react)
        if wanted == "run_stop":
            monkeypatch.setattr(
                LaterEvaluations, "stop", lambda *rest, stop=LaterEvaluations.stop: stop(*rest) or react()
            )

    return register


@pytest.fixture
def ask(capsys):
    """Call any command of `mlperf-score` in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = score_main(list(map(str, arguments)))
        return Answer(status, *capsys.readouterr())

    return run


@pytest.fixture
def export(monkeypatch):
    def run(text):
        listing = subprocess.check_output(["bash", "-c", f"export {text}; env -0"], env={}, text=True)
        for entry in listing.strip("\0").split("\0"):
            name, _, value = entry.partition("=")
            if name not in ("_", "PWD", "SHLVL"):
                monkeypatch.setenv(name, value)

    return run


@pytest.fixture
def from_file(tmp_path):
    def load(family, text, *assignments):
        (tmp_path / "config_x.sh").write_text(f"export {text}\n")
        return load_config(family, tmp_path / "config_x.sh", assignments)

    return load


@pytest.fixture(params=["file", "environment", "both"])
def load(request, export, from_file):
    """Load a config of these exports from a file, from the environment, or from both."""

    def run(family, text, *assignments):
        if request.param != "file":
            export(text)
        if request.param == "environment":
            return load_config(family, None, assignments)
        return from_file(family, text, *assignments)

    return run
