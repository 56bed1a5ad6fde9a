"""Time R-GAT's step, its sampler and a whole run.

    python perf/rgat.py [--part step|sampling|run] [--device cuda] [--seeds N] [--papers N]

step      our step against PyTorch Geometric's, on the same sampled batches
sampling  the sampler on two sizes of graph, and a worker's whole work for a batch of the H100 config
run       that config on one device, with sampling and the fetch of features; it needs 2.4 kB of disk for each paper,
          and is left out on a CPU unless it is named

The graphs are random, with IGBH's mean degrees. Steps and sampling on a CPU are given in CPU time.
"""

import argparse
import json
import os
import sys
import time
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F

from mlperf_train import cli
from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.rgat.benchmark import RgatBenchmark, RgatInputs
from mlperf_train.benchmarks.rgat.compress import OFFSETS, SOURCES
from mlperf_train.benchmarks.rgat.data import COUNTS, TRAIN, VALIDATION, Edges, Prepared
from mlperf_train.benchmarks.rgat.sampler import Sampler
from mlperf_train.benchmarks.rgat.schema import CITES, FULL, GraphCounts
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.benchmarks.rgat.sizes import Sizes
from mlperf_train.data.conversion import convert
from mlperf_train.data.sharded_rows import RowFiles, RowOwners
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.interface.estimator import size_only_splits
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.score import read_log

sys.path.insert(0, str(Path(__file__).parents[1]))
PAPERS, BATCHES, ROUNDS = 1_000_000, 2, 3
FAN_OUT, H100_SEEDS, H100_RATE = RgatSettings().fan_out, RgatSettings().batchsize, 20_000


def random_graph(folder: Path, papers: int, thinning: int = 10) -> Sampler:
    """The rarer node types have their counts in IGBH-full divided by `thinning`, whatever the number of papers."""
    scale, rng = papers / FULL.nodes["paper"], np.random.default_rng(0)
    nodes = FULL.nodes | {kind: round(FULL.nodes[kind] * scale) for kind in ("paper", "author")}
    nodes |= {kind: FULL.nodes[kind] // thinning for kind in nodes.keys() - {"paper", "author"}}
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


def worker_rate(sampler: Sampler) -> float:
    """Return the seeds/s of a worker, which also sorts each batch's nodes by their owners among 8 ranks."""
    owners, seconds = RowOwners([RowFiles([], count, 2**22) for count in sampler.sizes.counts.nodes.values()], 8), []
    for number in range(ROUNDS):
        began = time.process_time()
        owners.route(list(draw(sampler, H100_SEEDS, number).nodes.values()), 256)
        seconds.append(time.process_time() - began)
    return H100_SEEDS / median(seconds)


def time_sampling(seeds: int, most: int) -> None:
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        samplers = {papers: random_graph(Path(at), papers) for papers, at in ((most // 10, small), (most, large))}
        seconds, found = {papers: [] for papers in samplers}, {}
        for number in range(20):
            for papers, sampler in samplers.items():
                began = time.process_time()
                found[papers] = draw(sampler, seeds, number)
                seconds[papers].append(time.process_time() - began)
        rate, workers = worker_rate(samplers[most]), RgatBenchmark.useful_workers
    times = {papers: median(each[5:]) for papers, each in seconds.items()}  # The first ones map the pages.
    for papers, subgraph in found.items():
        nodes, edges = sum(map(sum, subgraph.level_counts().values())), int((subgraph.edges >= 0).sum())
        print(
            f"sampling {seeds} seeds among {papers:>10,} papers: {1000 * times[papers]:.1f} ms for {nodes:,} nodes and "
            f"{edges:,} edges, or {seeds / times[papers]:,.0f} seeds/s on one core"
        )
    print(f"ten times the graph takes {times[most] / times[most // 10]:.2f} times as long")
    print(
        f"a worker prepares {rate:,.0f} seeds/s in batches of {H100_SEEDS}, "
        f"so {H100_RATE:,} seeds/s keep {H100_RATE / rate:.1f} of a rank's {workers} workers busy"
    )


def write_prepared(folder: Path, papers: int, seeds: int, steps: int) -> None:
    """Write what `prepare` would, with seeds for `steps` steps and one evaluation batch."""
    counts = random_graph(folder, papers, thinning=max(1, 10 * PAPERS // papers)).sizes.counts
    prepared, rng = Prepared(folder, RgatSettings(feature_dtype="fp8")), np.random.default_rng(0)
    block = torch.randn(2**14, counts.features).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    for files in prepared.features(counts).values():
        for number, path in enumerate(files.paths):
            rows = min(files.per_file, files.count - number * files.per_file)
            with path.open("wb") as file:
                file.writelines(block[: rows - first].data for first in range(0, rows, len(block)))
    chosen = rng.choice(papers, (steps + 1) * seeds, replace=False)
    labelled = np.stack([chosen, chosen % prepared.settings.num_classes], axis=1).astype(np.int32)
    prepared.seeds.mkdir()
    labelled[seeds:].tofile(prepared.seeds / TRAIN)
    labelled[:seeds].tofile(prepared.seeds / VALIDATION)
    (folder / COUNTS).write_text(json.dumps(asdict(counts)))
    convert(RgatBenchmark.find_conversion(prepared.settings, folder))


def time_run(device: str, seeds: int, papers: int) -> None:
    """The run has two blocks of steps, and the second includes no start-up time."""
    with TemporaryDirectory() as scratch:
        os.environ["MLPERF_TRAIN_CACHE"] = f"{scratch}/cache"
        (folder := Path(scratch, "graph")).mkdir()
        write_prepared(folder, papers, seeds, steps=4 if device == "cpu" else 200)
        settings = {"DATADIR": folder, "DEVICE": device, "BATCHSIZE": seeds, "NUMEPOCHS": 1, "EVAL_FREQUENCY": 0.5}
        changes = [f"--set={name}={value}" for name, value in (settings | {"TARGET": 1}).items()]
        with redirect_stdout(sys.stderr):
            if cli.main(["run", "rgat/DGXH100", "--devices=1", "--runs=1", f"--logdir={scratch}/logs", *changes]) > 1:
                sys.exit(2)
        log = read_log(Path(scratch, "logs/result_0.txt"))
    last, workers = log.all("tracked_stats")[-1].value, log.value("data_loader")["workers"]
    print(
        f"a run among {papers:,} papers, with {workers} worker(s): {last['throughput']:,.1f} seeds/s in the last "
        f"block, {last['data_wait']:.1%} of it waiting for data, {log.value('enlarged_batches')} enlarged batch(es)"
    )


def time_steps(device: str, seeds: int, papers: int) -> None:
    from tests.support.geometric import GeometricRgat, geometric_inputs

    settings = RgatSettings(device=device, batchsize=seeds, cuda_graphs=device == "cuda")
    backend, clock = open_backend(settings, Placement()), time.process_time if device == "cpu" else time.perf_counter
    with TemporaryDirectory() as folder:
        sampler = random_graph(Path(folder), papers // 10 if device == "cpu" else papers)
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
    parser.add_argument("--part", choices=("step", "sampling", "run"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seeds", type=int, help="the batch size")
    parser.add_argument("--papers", type=int, default=10 * PAPERS, help="the size of the largest graph")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    if options.part in (None, "step"):
        time_steps(options.device, options.seeds or (16 if on_cpu else 512), options.papers)
    if options.part in (None, "sampling"):
        time_sampling(options.seeds or 256, options.papers)
    if options.part == "run" or not (options.part or on_cpu):
        time_run(options.device, options.seeds or (16 if on_cpu else H100_SEEDS), options.papers)


if __name__ == "__main__":
    main()
