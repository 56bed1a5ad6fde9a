"""What every registered benchmark must do. A new one only needs its settings in `write_tiny_benchmarks`."""

import os
from itertools import groupby

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from mlperf_train.backends.select import open_backend
from mlperf_train.config.load import shipped_configs
from mlperf_train.config.registry import estimator_class
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.parallel.placement import Placement
from mlperf_train.rules.facts import FACTS
from mlperf_train.score import check
from tests.support.helpers import FAMILIES, ROOT, make_benchmark, make_stepper

pytestmark = pytest.mark.parametrize("family", FAMILIES)
SETUP = ["cache_clear", "init_start", "init_stop", "run_start"]
TRAINING, EVALUATION = ["block_start", "block_stop"], ["eval_start", "eval_accuracy", "eval_stop"]
TINY_STEPS = 4


def test_it_has_a_mini_a_readme_and_a_small_model(family):
    assert f"{family}/mini" in shipped_configs() and (ROOT / "benchmarks" / family / "README.md").is_file()
    assert {"fp32", "bfloat16"} <= estimator_class(family).small_model.tolerances.keys()


def test_its_log_is_compliant(tiny, train, family):
    """The tiny settings have a target that is out of reach, or none."""
    result, has_target = train(family, tiny[family]), FACTS[family].has_target
    log = result.log()
    blocks = [*TRAINING, *EVALUATION, *TRAINING * (1 if has_target else 2), *EVALUATION]  # See UNCOUNTED_STEPS.
    if FACTS[family].evaluated_offline:
        blocks = TRAINING * 2 + ["eval_start", *["eval_accuracy"] * len(FACTS[family].metrics), "eval_stop"] * 2
    markers = [record.key for record in log.records if record.key in (*SETUP, *blocks, "run_stop")]
    assert markers == [*SETUP, *blocks, "run_stop"]
    ending = result.status, log.records[-1].metadata["status"], log.records[-1].metadata.get("cause")
    assert ending == ((1, "aborted", "target_missed") if has_target else (0, "success", None))
    assert (log.value("submission_benchmark"), log.value("cache_clear")) == (f"{family}_custom", False)
    assert check(log.path)[0].runs[0].compliant and ("not comparable with MLPerf" in result.out or not has_target)
    assert not any(os.path.isabs(record.metadata["file"]) for record in log.records)  # noqa: PTH117


@pytest.mark.slow
def test_seeds_differ_and_a_resolved_config_alone_repeats_the_losses(tiny, train, monkeypatch, tmp_path, family):
    first = train(family, tiny[family] | {"SEED": ""}, "--runs", 2)
    assert first.log(0).value("seed") != first.log(1).value("seed") and first.curve(0) != first.curve(1)
    monkeypatch.chdir(tmp_path)
    for name, value in {"LR": "5", "SEED": "1", "NEXP": "4", "EVALDIR": "/nowhere"}.items():
        monkeypatch.setenv(name, value)
    again = train(family, {"NUM_WORKERS": 2}, "--config", first.logdir / "config_1.sh")
    assert again.curve() == first.curve(1) and len(list(again.logdir.glob("result_*"))) == 1


@pytest.mark.slow
def test_it_saves_trained_weights_that_the_warm_up_does_not_change(tiny, train, tmp_path, monkeypatch, family):
    """Leftover weights, statistics, optimizer moments, step counts or dropout state would each change the result."""
    rates, step = [], DataParallelStepper.step
    monkeypatch.setattr(DataParallelStepper, "step", lambda *arguments: rates.append(arguments[2]) or step(*arguments))

    def saved(name, changes):
        train(family, tiny[family] | changes | {"SAVE_DIR": tmp_path / name})
        return load_file(next((tmp_path / name).glob("*.safetensors")))

    cold, warm = (saved(f"after {count}", {"WARMUP_TRAIN_STEPS": count}) for count in (0, 3))
    benchmark = make_benchmark(family, tiny[family])
    benchmark.adapt_to_kernels(open_backend(benchmark.settings, Placement()).kernels)
    shapes = len(list(benchmark.warm_up_batches(benchmark.batching.micro, torch.Generator())))
    assert len(rates) == 2 * TINY_STEPS + 3 * shapes and all(rates)
    assert cold and all(torch.equal(tensor, warm[name]) for name, tensor in cold.items())
    slower = saved("slower", {"WARMUP_TRAIN_STEPS": 0, "LR": tiny[family]["LR"] / 2})
    assert not all(torch.equal(tensor, slower[name]) for name, tensor in cold.items())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_it_reads_no_sample_before_run_start(tiny, train, tmp_path, monkeypatch, on_marker, family, workers):
    """There are two runs, so that the second cannot use what the first has decoded."""
    events, inputs = tmp_path / "events", make_benchmark(family, tiny[family]).inputs

    def record(event):
        with events.open("a") as file:  # Workers are other processes.
            file.write(f"{event}\n")

    for kind in {type(shard) for shard in inputs.train.shards + inputs.evaluation.shards}:
        monkeypatch.setattr(kind, "open", lambda shard, original=kind.open: record("read") or original(shard))
    on_marker("init_start", lambda: record("init_start"))
    on_marker("run_start", lambda: record("run_start"))
    train(family, tiny[family] | {"NUM_WORKERS": workers}, "--runs", 2)
    assert [event for event, _ in groupby(events.read_text().split())] == ["init_start", "run_start", "read"] * 2


def test_a_step_reads_no_value_back(tiny, family):
    benchmark, reads = make_benchmark(family, tiny[family] | {"COMPILE": 0}), []  # Without the CPU's own loops.

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith(("_local_scalar_dense", "nonzero", "masked_select", "_unique")):
                reads.append(function)
            return function(*args, **(kwargs or {}))

    stepper, batch = make_stepper(benchmark), benchmark.synthetic_batch(2, torch.Generator())
    with Watch():
        loss = stepper.step([batch, batch], 0.1)
        assert reads == []
        loss.item()
    assert reads
