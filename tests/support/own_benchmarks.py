"""Users' benchmarks for tests: those in own/, and the one that `mlperf-train new` writes."""

import sys

import pytest

from mlperf_train.commands.new.command import write_package
from mlperf_train.config import plug_ins
from tests.support.helpers import ROOT
from tests.support.ranks import fork_ranks

OWN = ROOT / "tests/support/own"


@pytest.fixture
def isolated(monkeypatch, tmp_path):
    """Forget the benchmarks that a test loads from its own folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    plug_ins.installed.cache_clear()
    before = set(sys.modules)
    yield
    plug_ins.installed.cache_clear()
    plug_ins.LOADED.clear()
    for name in sys.modules.keys() - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write_example(folder, addition="", name="mine"):
    """Return the file of a new package. `addition` may use MySettings and MyBenchmark, and replace the exports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_package(name)
    file = folder / name / f"{name}_benchmark.py"
    file.write_text(f"{file.read_text()}{addition}\n")
    return file


def register(site, name, module, package=None):
    """Write what pip leaves of an entry point."""
    (info := site / f"{package or module}-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {package or module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{plug_ins.GROUP}]\n{name} = {module}\n")


@pytest.fixture
def on_two_ranks():
    """Run a command on two ranks, which fork from a process that has imported the users' libraries once."""

    def run(folder, *arguments):
        imports = "deepspeed", "torchvision", "transformers.models.bert.modeling_bert"
        return fork_ranks(2, [*map(str, arguments), "--set", f"LOGDIR={folder / 'logs'}"], folder, imports=imports)

    return run
