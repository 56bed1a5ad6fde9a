"""What the engine offers any benchmark: a run without a target, and a metric over the whole held-out set."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark
from mlperf_train.ops.kernels import Kernels
from mlperf_train.rules import facts
from tests.support.helpers import make_benchmark, read_all
from tests.support.ranks import run_ranks


@pytest.fixture
def untargeted(tiny, monkeypatch):
    """ResNet, with a row of facts that has no ruleset and no targets. An epoch has two steps."""
    row = replace(facts.FACTS["resnet"], ruleset=None, official_target=None, mini_target=None)
    monkeypatch.setattr(facts, "_ROWS", (row,))
    monkeypatch.setitem(facts.FACTS, "resnet", row)
    return tiny["resnet"] | {"TARGET": ""}


def test_a_run_goes_to_its_last_step_and_is_scored_from_the_fourth(untargeted, train, score):
    result = train("resnet", untargeted | {"NUMEPOCHS": 3})
    log = result.log()
    assert (result.status, log.records[-1].metadata["status"], log.first("quality_target")) == (0, "success", None)
    starts, stops, evaluations = (log.all(key) for key in ("block_start", "block_stop", "eval_accuracy"))
    assert [start.metadata["samples_count"] for start in starts] == [0, 32, 48, 64]
    assert [evaluation.metadata["samples_count"] for evaluation in evaluations] == [32, 64, 96]
    pause = log.all("eval_stop")[1].time_ms - log.all("eval_start")[1].time_ms
    status, [scored] = score("check", "--strict", result.logdir)
    assert (status, scored["quality"]) == (0, evaluations[-1].value)
    assert scored["samples_per_second"] == pytest.approx(48_000 / (stops[-1].time_ms - starts[2].time_ms - pause))
    assert "(not an MLPerf benchmark): train for 6 steps" in result.err and "target" not in result.err


def test_a_short_run_succeeds_and_says_why_it_has_no_throughput(untargeted, train):
    result = train("resnet", untargeted | {"NUMEPOCHS": 1})
    assert result.status == 0 and "the run has 3 step(s), and its first 3 are not counted" in result.out


def test_a_target_is_refused(untargeted, train):
    train("resnet", untargeted | {"TARGET": 0.5}).assert_refused("TARGET=0.5", "has no target")


def test_prepare_takes_any_number_of_samples_and_plan_times_the_whole_schedule(untargeted, train):
    assert train("resnet", untargeted, command="prepare").status == 0
    planned = train("resnet", {"NUMEPOCHS": 2, "BATCHSIZE": 1000}, "--throughput", 1000, "--json", command="plan")
    forecast = json.loads(planned.out)
    assert (planned.status, forecast["benchmark"], forecast["division"]) == (0, "resnet", None)
    assert (forecast["samples_to_converge"], forecast["minutes"]) == (None, round(2 * 1281 / 60, 2))


def terms(_benchmark, _model, batch):
    return batch["pixels"].float().mean((1, 2)), batch["labels"]


def checksum(_benchmark, colours, labels):
    """Changes if a sample is lost, repeated or moved."""
    return ((colours.double().sum(1) + labels) * torch.arange(1, len(labels) + 1)).sum() / -1e6


def use_the_checksum():
    ResNetBenchmark.needs_whole_set, ResNetBenchmark.evaluate, ResNetBenchmark.metric = True, terms, checksum


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_metric_gets_each_held_out_sample_once_and_in_order(tiny, tmp_path, ranks):
    settings = tiny["resnet"] | {"BATCHSIZE": 4, "NUMEPOCHS": 1}
    benchmark = make_benchmark("resnet", settings)
    whole = benchmark.collate(read_all(benchmark.inputs.evaluation), None)
    assert len(whole["labels"]) % 4
    result = run_ranks(ranks, "resnet", settings, tmp_path / "run", before=use_the_checksum)
    assert result.log().value("eval_accuracy") == pytest.approx(checksum(None, *terms(None, None, whole)).item())


def test_attention_sees_all_keys_but_the_masked_ones():
    query, (key, value) = torch.randn(2, 3, 5, 8), torch.randn(2, 2, 3, 7, 8)
    lengths = [7, 4]
    found = Kernels().attention(query, key, value, torch.arange(7) < torch.tensor(lengths)[:, None])
    for row, length in enumerate(lengths):
        weights = F.softmax(query[row] @ key[row, :, :length].mT / 8**0.5, dim=-1)
        torch.testing.assert_close(found[row], weights @ value[row, :, :length])
    assert not torch.allclose(Kernels().attention(query, key, value, dropout=0.5)[0], found[0])
