"""Small graphs in IGBH's form."""

import numpy as np

from mlperf_train.benchmarks.rgat.benchmark import RgatBenchmark
from mlperf_train.benchmarks.rgat.mini import write_igbh
from mlperf_train.benchmarks.rgat.schema import STORED
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.data.conversion import convert
from mlperf_train.host.cache import STORE
from mlperf_train.settings import parse_settings

NODES = {"paper": 27, "author": 19, "institute": 5, "fos": 7, "journal": 3, "conference": 2}
EDGES = {"cites": 50, "written_by": 45, "affiliated_to": 25, "topic": 60, "published": 35, "venue": 30}
MODEL = {"HIDDEN_SIZE": 8, "NUM_HEADS": 2, "NUM_CLASSES": 5, "NEIGHBOURS": "4,3,2", "VALIDATION_FRAC": 0.26}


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
    settings = MODEL | {"DATADIR": write_graph(root), "BATCHSIZE": 8, "EVAL_FREQUENCY": 1, "LR": 0.01, "TARGET": 1}
    converted(settings | {"COMPILE": 0})
    return settings
