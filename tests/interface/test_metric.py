"""A metric sees each held-out sample once, on any number of ranks."""

import pytest
import torch

from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark
from mlperf_train.interface.metric import WholeSetMetric
from tests.support.helpers import make_benchmark, read_all
from tests.support.ranks import run_ranks


def terms(_benchmark, _model, batch):
    return batch["pixels"].float().mean((1, 2)), batch["labels"]


def checksum(colours, labels):
    """Changes if a sample is lost, repeated or moved."""
    return ((colours.double().sum(1) + labels) * torch.arange(1, len(labels) + 1)).sum() / -1e6


def use_the_checksum():
    ResNetBenchmark.evaluate = terms
    ResNetBenchmark.build_metric = lambda _, backend: WholeSetMetric("top-1", backend, checksum)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_metric_gets_each_held_out_sample_once_and_in_order(tiny, tmp_path, ranks):
    settings = tiny["resnet"] | {"BATCHSIZE": 4, "NUMEPOCHS": 1}
    benchmark = make_benchmark("resnet", settings)
    whole = benchmark.collate(read_all(benchmark.inputs.evaluation), None)
    assert len(whole["labels"]) % 4
    result = run_ranks(ranks, "resnet", settings, tmp_path / "run", before=use_the_checksum)
    assert result.log().value("eval_accuracy") == pytest.approx(checksum(*terms(None, None, whole)).item())
