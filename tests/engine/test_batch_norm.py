"""Accumulation averages the statistics of training batch norms, and no other buffer."""

import torch
from torch import nn

from mlperf_train.benchmarks.resnet.benchmark import Classifier
from tests.support.helpers import make_benchmark, make_stepper


class FrozenNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def test_other_buffers_keep_their_exact_values(tiny, monkeypatch):
    """The mean of three equal floats is often not that float."""
    build = Classifier.__init__

    def build_with_constants(model, *arguments):
        build(model, *arguments)
        model.register_buffer("anchors", torch.rand(50, 4))
        model.frozen = FrozenNorm(200, affine=False)
        model.frozen.running_mean.uniform_()

    monkeypatch.setattr(Classifier, "__init__", build_with_constants)
    benchmark = make_benchmark("resnet", tiny["resnet"] | {"BATCHSIZE": 6, "GRADIENT_STEPS": 3})
    stepper = make_stepper(benchmark)
    before = {name: buffer.clone() for name, buffer in stepper.model.named_buffers()}
    stepper.step([benchmark.synthetic_batch(2, torch.Generator())] * 3, 0.1)
    changed = {name for name, buffer in stepper.model.named_buffers() if not torch.equal(buffer, before[name])}
    assert "network.bn1.running_mean" in changed and not changed & {"anchors", "frozen.running_mean"}
