"""Ways to drive the product from a test."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.llm.stage import LlamaStage
from mlperf_train.benchmarks.llm.weights import StartingWeights
from mlperf_train.commands.prepare import prepare
from mlperf_train.config.load import load_config
from mlperf_train.config.registry import families, settings_class
from mlperf_train.data.split import Reader
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.engine.steppers.local_modules import LocalModulesStepper
from mlperf_train.mllog.reader import read_log
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World

ROOT = Path(__file__).parents[2]
TENSORFLOW = ROOT / "tests/support/fixtures/tensorflow"
FAMILIES = tuple(families())
FP8_FAMILIES = tuple(family for family in FAMILIES if settings_class(family).takes_fp8)
NO_DROPOUT = {family: {} for family in FAMILIES} | {"llama_lora": {"LORA_DROPOUT": 0}}
NO_DROPOUT |= {family: {"DROPOUT": 0} for family in ("bert", "bridgetower", "rgat")}
COMMAND = [sys.executable, "-m", "mlperf_train"]


@dataclass
class Result:
    status: int
    out: str
    err: str
    logdir: Path

    def log(self, index=0):
        return read_log(self.logdir / f"result_{index}.txt")

    def curve(self, index=0):
        """Return each block's training loss, followed by the evaluations."""
        log = self.log(index)
        losses = [record.value["train_loss"] for record in log.all("tracked_stats")]
        return losses + [record.value for record in log.all("eval_accuracy")]

    def assert_refused(self, *words):
        """Assert that one message names the cause, and that no run was logged."""
        complaints = [line for line in self.err.splitlines() if line.startswith("mlperf-train:")]
        assert self.status == 2 and len(complaints) == 1 and "Traceback" not in self.err, self.err
        assert all(str(word) in complaints[0] for word in words), complaints[0]
        assert not list(self.logdir.glob("result_*"))


@dataclass
class Answer:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def assert_refused(self, status, *words):
        assert (self.status, self.out) == (status, "") and self.err.count("mlperf-score: ") == 1, self
        assert all(str(word) in self.err for word in words), self.err


def figures(result: Result):
    """Return the curve of a run that missed its target, and each block's last gradient norm."""
    assert result.status == 1 and "Traceback" not in result.err, result.err
    return result.curve() + [record.value["gradient_norm"] for record in result.log().all("tracked_stats")]


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def run_process(arguments, logdir, launcher=COMMAND):
    command = [*launcher, "run", *map(str, arguments), "--logdir", str(logdir)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return Result(process.returncode, process.stdout, process.stderr, logdir)


def settings_of(name, settings):
    return load_config(name, None, flags(settings)[1::2]).settings


def batch_and_layout(settings):
    layout = settings.layout(settings.dgxnnodes * settings.dgxngpu)
    return layout.dp * settings.batch_sizes()[0], layout


def make_benchmark(name, settings, replicas=1):
    return prepare(settings_of(name, settings), replicas, thorough=False).benchmark


def make_stepper(benchmark):
    backend = open_backend(benchmark.settings, Placement())
    benchmark.adapt_to_kernels(backend.kernels)
    return (LocalModulesStepper if benchmark.has_local_modules else DataParallelStepper)(benchmark, backend, World())


def load_llama(spec, matmuls=None, dtype=torch.float32):
    llama = spec.skeleton(Kernels(matmuls), dtype)
    LlamaStage(llama, StartingWeights(spec)).materialize(torch.device("cpu"), compact=True)
    return llama


def read_all(split):
    return Reader(split).read(np.arange(len(split)))


def relative_error(found, expected):
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())


def package_checker(tree, ruleset, usage="training"):
    """Return the output of MLCommons' checker, whose exit status is always 0."""
    command = [sys.executable, "-m", "mlperf_logging.package_checker", tree, usage, ruleset]
    return subprocess.run(command, cwd=tree.parent, capture_output=True, text=True).stderr[-3000:]
