"""The model against PyTorch Geometric's layers, which the reference is made of."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.rgat import model as models
from mlperf_train.benchmarks.rgat.data import Edges
from mlperf_train.benchmarks.rgat.model import Network, RgatShape, geometric_names
from mlperf_train.benchmarks.rgat.sampler import Sampler
from mlperf_train.benchmarks.rgat.schema import RELATIONS
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.config.registry import estimator_of
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from tests.support.graphs import TWO_HOPS, converted
from tests.support.helpers import make_stepper, settings_of

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
PAPERS = np.array([5, 17, 5, 399, 0, 250, 31, 32])  # A batch that spans two epochs may repeat a seed.


def sampled(benchmark, features, growth=0):
    subgraph = Sampler(benchmark.sizes, Edges(benchmark.inputs.folder), compiled=False).sample(PAPERS, 1, growth)
    rows = torch.from_numpy(np.concatenate([features[kind][nodes] for kind, nodes in subgraph.nodes.items()]))
    fields = {"seeds": torch.from_numpy(subgraph.seeds), "labels": torch.from_numpy(PAPERS % 5)}
    return subgraph, subgraph.shapes.unpack(subgraph.edges, rows) | fields


def built(benchmark):
    torch.manual_seed(0)
    model = benchmark.build_model(open_backend(benchmark.settings, Placement()))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # A bias of 0 would hide where it is added.
            parameter.detach().normal_(std=0.3)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("form", ["as chosen", "projected first", "summed first", "compiled", "enlarged"])
def test_loss_and_gradients_are_those_of_geometric_with_the_saved_weights(job, graph, tmp_path, monkeypatch, form):
    """Its layers compute every node with every edge. Any change to the attention, sums or activations would show."""
    from tests.support.geometric import GeometricRgat, geometric_inputs

    if "first" in form:
        monkeypatch.setattr(models, "projects_first", lambda *_: form == "projected first")
    benchmark = converted(job | {"COMPILE": 0} | (TWO_HOPS if form == "compiled" else {}))
    ours, (subgraph, batch) = built(benchmark), sampled(benchmark, graph[0], growth=form == "enlarged")
    if form == "compiled":
        ours.network.compile(backend="eager", fullgraph=True)
    benchmark.save(ours, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    theirs = GeometricRgat(**{name: value for name, value in config.items() if name != "neighbours"})
    theirs.load_state_dict(load_file(tmp_path / "model.safetensors"))
    x, edges, rows = geometric_inputs(subgraph, batch, hops=benchmark.shape.layers)
    assert len(edges) == 11 - (form == "compiled")  # No institute is expanded within two hops.
    assert all(levels[-1] for levels in map(subgraph.level_counts().get, ("paper", "author")))
    expected, found = (
        F.cross_entropy(theirs(x, edges)[rows], batch["labels"], reduction="sum"),
        benchmark.loss(ours, batch),
    )
    (2 * expected + found).backward()
    benchmark.loss(ours, batch).backward()  # Gradients must accumulate too.
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    for parameter in ours.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    gradients = geometric_names(ours.network, benchmark.inputs.counts.relations)
    for name, parameter in theirs.named_parameters():
        wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(gradients[name], wanted, rtol=1e-3, atol=1e-5, msg=name)


def test_the_official_model_has_the_references_parameters_and_starting_values():
    network = Network(RgatShape(), RELATIONS, Kernels(), 0.2)
    parameters = list(network.parameters())
    assert (len(parameters), sum(each.numel() for each in parameters)) == (134, 13_115_303)
    assert sum(each.numel() for each in parameters if not each.requires_grad) == 1_845_760
    assert estimator_of(synthetic_benchmark(settings_of("rgat", {}), 1)[0]).trained_parameters() == 13_115_303
    for layer, inputs in zip(network.layers, (1024, 512, 512), strict=True):
        own = layer.relations["topic"]
        for values, fans in ((own.weight, inputs + 512), (own.source, 132), (own.destination, 132)):
            assert 0.95 < values.abs().max() / math.sqrt(6 / fans) <= 1
        assert not own.bias.any() and not torch.equal(own.source, own.destination)


def test_dropout_follows_the_first_two_layers_and_only_in_training(job, graph, monkeypatch):
    benchmark, calls = converted(job | {"DROPOUT": 0.2, "COMPILE": 0}), []
    model, (subgraph, batch) = built(benchmark), sampled(benchmark, graph[0])
    monkeypatch.setattr(model.network._kernels, "dropout", lambda x, rate: calls.append((len(x), rate)) or x)
    model(batch)
    rows = [sum(levels[:hops]) for hops in (3, 2) for levels in subgraph.shapes.levels.values()]
    assert sorted(calls) == sorted((count, 0.2) for count in rows if count)
    calls.clear()
    model.eval()(batch)
    assert {rate for _, rate in calls} == {0}


def test_a_step_is_plain_adam_on_the_mean_loss(job, graph):
    """Adam turns rounding noise into whole steps, so the twin checks each gradient and then takes it over."""
    benchmark = converted(job | {"COMPILE": 0, "BATCHSIZE": len(PAPERS)})
    stepper, twin, batch = make_stepper(benchmark), built(benchmark), sampled(benchmark, graph[0])[1]
    stepper.model.load_state_dict(twin.state_dict())
    adam = torch.optim.Adam(twin.parameters(), lr=0.01)

    def follow(*_):
        F.cross_entropy(twin(batch), batch["labels"]).backward()
        for found, expected in zip(stepper.model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(found.grad, expected.grad, rtol=1e-3, atol=1e-5)
            expected.grad = found.grad
        adam.step()
        adam.zero_grad()

    stepper.optimizer.register_step_pre_hook(follow)
    for step in range(3):
        stepper.step([batch], benchmark.learning_rate(step))
    torch.testing.assert_close(stepper.model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-6)
