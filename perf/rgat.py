"""Time R-GAT's step against PyTorch Geometric's on the same sampled batches, and its sampler on two sizes of graph.

    python perf/rgat.py [--part step|sampling] [--device cuda] [--seeds N]

The graphs are random, with IGBH's mean degrees. On a CPU the figures are CPU time. Run it from the project's root.
"""

import argparse
import sys
import time
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.rgat.benchmark import RgatBenchmark, RgatInputs
from mlperf_train.benchmarks.rgat.compress import OFFSETS, SOURCES
from mlperf_train.benchmarks.rgat.data import Edges
from mlperf_train.benchmarks.rgat.sampler import Sampler
from mlperf_train.benchmarks.rgat.schema import CITES, FULL, GraphCounts
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.benchmarks.rgat.sizes import Sizes
from mlperf_train.data.sharded_rows import RowFiles, RowOwners
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.interface.estimator import size_only_splits
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World

sys.path.insert(0, str(Path(__file__).parents[1]))
PAPERS, BATCHES, ROUNDS = 1_000_000, 2, 3
FAN_OUT = RgatSettings().fan_out


def random_graph(folder: Path, papers: int) -> Sampler:
    """The rarer node types have a tenth of their counts in IGBH-full, whatever the number of papers."""
    scale, rng = papers / FULL.nodes["paper"], np.random.default_rng(0)
    nodes = FULL.nodes | {kind: round(FULL.nodes[kind] * scale) for kind in ("paper", "author")}
    nodes |= {kind: FULL.nodes[kind] // 10 for kind in nodes.keys() - {"paper", "author"}}
    sizes = Sizes(GraphCounts(nodes, {name: round(n * scale) for name, n in FULL.edges.items()}, 1024), FAN_OUT)
    for relation in sizes.counts.relations:
        count, loops = nodes[relation.destination], 2 * (relation == CITES)
        mean = sizes.counts.edge_count(relation) / count - loops
        at_most_one = sizes.largest_degrees.get(relation.name) == 1
        degrees = rng.random(count) < mean if at_most_one else rng.geometric(1 / (1 + mean), count) - 1
        offsets = np.concatenate([[0], np.cumsum(degrees + loops)])
        sources = rng.integers(nodes[relation.source], size=offsets[-1], dtype=np.int32)
        for loop in range(loops):
            sources[offsets[:-1] + loop] = np.arange(count)
        (folder / relation.name).mkdir()
        offsets.tofile(folder / relation.name / OFFSETS)
        sources.tofile(folder / relation.name / SOURCES)
    return Sampler(sizes, Edges(folder), compiled=True)


def draw(sampler: Sampler, seeds: int, number: int):
    papers = np.random.default_rng(number).choice(sampler.sizes.counts.nodes["paper"], seeds, replace=False)
    return sampler.sample(papers, number)


def time_sampling(seeds: int) -> None:
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        samplers = {papers: random_graph(Path(at), papers) for papers, at in ((PAPERS, small), (10 * PAPERS, large))}
        seconds, found = {papers: [] for papers in samplers}, {}
        for number in range(20):
            for papers, sampler in samplers.items():
                began = time.process_time()
                found[papers] = draw(sampler, seeds, number)
                seconds[papers].append(time.process_time() - began)
    times = {papers: median(each[5:]) for papers, each in seconds.items()}  # The first ones map the pages.
    for papers, subgraph in found.items():
        nodes, edges = sum(map(sum, subgraph.level_counts().values())), int((subgraph.edges >= 0).sum())
        print(
            f"sampling {seeds} seeds among {papers:>10,} papers: {1000 * times[papers]:.1f} ms for {nodes:,} nodes and "
            f"{edges:,} edges, or {seeds / times[papers]:,.0f} seeds/s on one core"
        )
    print(f"ten times the graph takes {times[10 * PAPERS] / times[PAPERS]:.2f} times as long")
    owners, began = RowOwners([RowFiles([], count, 2**22) for count in FULL.nodes.values()], 8), time.process_time()
    owners.route(list(subgraph.nodes.values()), 256)
    print(f"sorting its nodes by their owners among 8 ranks: {1000 * (time.process_time() - began):.1f} ms")


def time_steps(device: str, seeds: int) -> None:
    from tests.support.geometric import GeometricRgat, geometric_inputs

    settings = RgatSettings(device=device, batchsize=seeds, cuda_graphs=device == "cuda")
    backend, clock = open_backend(settings, Placement()), time.process_time if device == "cpu" else time.perf_counter
    with TemporaryDirectory() as folder:
        sampler = random_graph(Path(folder), PAPERS if device == "cpu" else 10 * PAPERS)
        subgraphs = [draw(sampler, seeds, number) for number in range(BATCHES)]
    inputs = RgatInputs(*size_only_splits(RgatBenchmark.official_traits), None, sampler.sizes.counts)
    benchmark, batches, theirs = RgatBenchmark(settings, inputs, 1), [], []

    def moved(tensors: dict) -> dict:
        return {name: tensor.to(backend.device) for name, tensor in tensors.items()}

    for subgraph in subgraphs:
        features = torch.randn(1021, 1024).half()[torch.randint(1021, [sum(subgraph.shapes.rows)])]
        batch = subgraph.shapes.unpack(subgraph.edges, features) | {"seeds": torch.from_numpy(subgraph.seeds)}
        batches.append(moved(batch | {"labels": torch.randint(2983, [seeds])}))
        by_layer = [geometric_inputs(subgraph, batch, hops) for hops in (3, 2, 1)]
        trimmed = [({kind: len(rows) for kind, rows in x.items()}, moved(edges)) for x, edges, _ in by_layer]
        theirs.append((moved(by_layer[0][0]), trimmed, by_layer[0][2].to(backend.device), batches[-1]["labels"]))
    stepper = DataParallelStepper(benchmark, backend, World())
    model = GeometricRgat(**asdict(benchmark.shape) | {"relations": inputs.counts.relations}, dropout=0.2)
    optimizer = torch.optim.Adam(model.to(backend.device).parameters(), fused=True)

    def geometric_step(number: int, trims: bool) -> None:
        x, trimmed, rows, labels = theirs[number % BATCHES]
        with backend.autocast():
            logits = model(x, trimmed[0][1], trimmed if trims else None)[rows]
        F.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    contenders = {
        "mlperf-train": lambda number: stepper.step([batches[number % BATCHES]], 0.001),
        "PyTorch Geometric, with trimmed layers": lambda number: geometric_step(number, trims=True),
        "PyTorch Geometric, as in the reference": lambda number: geometric_step(number, trims=False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(backend.min_warm_up_steps + ROUNDS):
        for name, step in contenders.items():
            began = clock()
            step(number)
            backend.synchronize()
            seconds[name].append(clock() - began)
    times = {name: median(each[-ROUNDS:]) for name, each in seconds.items()}
    print(f"a step of {seeds} seeds on {backend.describe()}, in {backend.precision}")
    for name, taken in times.items():
        print(f"  {name:<40}{seeds / taken:>10,.1f} seeds/s{taken / times['mlperf-train']:>7.2f} x our time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=("step", "sampling"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seeds", type=int, help="the batch size")
    options = parser.parse_args()
    if options.part != "sampling":
        time_steps(options.device, options.seeds or (16 if options.device == "cpu" else 512))
    if options.part != "step":
        time_sampling(options.seeds or 256)


if __name__ == "__main__":
    main()
