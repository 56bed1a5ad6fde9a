"""Small graphs in IGBH's form."""

import json
from dataclasses import asdict

import numpy as np

from mlperf_train.benchmarks.rgat.benchmark import RgatBenchmark
from mlperf_train.benchmarks.rgat.compress import OFFSETS, SOURCES
from mlperf_train.benchmarks.rgat.data import COUNTS, TRAIN, VALIDATION, Prepared
from mlperf_train.benchmarks.rgat.mini import write_igbh
from mlperf_train.benchmarks.rgat.schema import FULL, STORED
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.data.conversion import convert
from mlperf_train.host.cache import STORE
from mlperf_train.settings_parser import parse_settings

NODES = {"paper": 27, "author": 19, "institute": 5, "fos": 7, "journal": 3, "conference": 2}
EDGES = {"cites": 50, "written_by": 45, "affiliated_to": 25, "topic": 60, "published": 35, "venue": 30}
MODEL = {"HIDDEN_SIZE": 8, "NUM_HEADS": 2, "NUM_CLASSES": 5, "NEIGHBOURS": "4,3,2", "VALIDATION_FRAC": 0.26}
TWO_HOPS = {"NEIGHBOURS": "3,2"}  # This takes less than half as long to compile.


def random_graph(nodes=NODES, edges=EDGES, features=16):
    """Return features, edges and labels. The edges have repeats and self loops, and some nodes have none."""
    rng = np.random.default_rng(0)
    pairs = {
        name: rng.integers([nodes[source], nodes[destination]], size=(edges[name], 2))
        for source, name, destination in STORED
        if name in edges
    }
    values = {kind: rng.standard_normal((count, features), np.float32) for kind, count in nodes.items()}
    return values, pairs, rng.integers(MODEL["NUM_CLASSES"], size=nodes["paper"])


def reference_edges(graph):
    """Return each relation's [source, destination] pairs, as the reference derives them from the files."""
    features, stored, _ = graph
    edges = {relation: stored[relation.name] for relation in STORED[1:] if relation.name in stored}
    edges |= {relation.reversed(): pairs[:, ::-1] for relation, pairs in edges.items()}
    loops = np.arange(len(features["paper"])).repeat(2).reshape(-1, 2)
    cites = np.concatenate([stored["cites"][stored["cites"][:, 0] != stored["cites"][:, 1]], loops])
    return edges | {STORED[0]: np.concatenate([cites, cites[:, ::-1]])}


def write_graph(root, graph=None):
    """The store keeps what is converted in `root`."""
    write_igbh(root / "tiny/processed", *graph or random_graph())
    (root / STORE).mkdir()
    return root


def converted(settings):
    """Return the benchmark, without the reading and the reports of `prepare`."""
    parsed = parse_settings(RgatSettings, {name: str(value) for name, value in settings.items()})
    folder = parsed.datadir
    while conversion := RgatBenchmark.find_conversion(parsed, folder):
        convert(conversion)
        folder = conversion.folder
    return RgatBenchmark(parsed, RgatBenchmark.find_inputs(parsed, folder), replicas=1)


def write_tiny_graph(root):
    """Return the settings for four steps on 16 seeds, with 7 to evaluate."""
    folder = converted(MODEL | {"DATADIR": write_graph(root / "raw"), "COMPILE": 0}).inputs.folder.rename(
        root / "graph"
    )
    converted(MODEL | {"DATADIR": folder, "COMPILE": 0} | TWO_HOPS)
    return MODEL | {"DATADIR": folder, "BATCHSIZE": 8, "EVAL_FREQUENCY": 1, "LR": 0.01, "TARGET": 1}


def write_hollow_igbh(folder):
    """Write what `prepare` makes of IGBH-full in FP8, as sparse files."""
    prepared = Prepared(folder, RgatSettings(feature_dtype="fp8"))
    sizes = {prepared.seeds / TRAIN: 8 * 94_605_581, prepared.seeds / VALIDATION: 8 * 788_379}
    for relation in FULL.relations:
        sizes[folder / relation.name / OFFSETS] = 8 * (FULL.nodes[relation.destination] + 1)
        sizes[folder / relation.name / SOURCES] = 4 * FULL.edge_count(relation)
    for files in prepared.features(FULL).values():
        sizes |= {
            path: 1024 * min(files.per_file, files.count - n * files.per_file) for n, path in enumerate(files.paths)
        }
    for path, size in sizes.items():
        write_hollow(path, size)
    (folder / COUNTS).write_text(json.dumps(asdict(FULL)))
    prepared.sizes.write_text("{}")
    return folder


def write_hollow(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
