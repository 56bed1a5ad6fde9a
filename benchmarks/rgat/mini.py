"""A small graph in IGBH's own form, whose labels no paper's features reveal.

Every node is in one of four groups, and only the features of fields of study and institutes show theirs. A paper's
label names the group of its fields, which are one hop away, and that of its authors' institutes, which are two.
"""

from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.rgat.schema import STORED, GraphCounts
from mlperf_train.host.cache import STORE

GROUPS = 4
COUNTS = GraphCounts(
    {"paper": 40_000, "author": 20_000, "institute": 400, "fos": 400, "journal": 40, "conference": 40},
    {"cites": 80_000, "written_by": 120_000, "affiliated_to": 20_000, "topic": 120_000}
    | {"published": 20_000, "venue": 10_000},
    32,
)
_NOISE = 0.1  # The fraction of a paper's fields and authors that are from any group.


def write_igbh(folder: Path, features: dict[str, np.ndarray], edges: dict[str, np.ndarray], labels: np.ndarray) -> None:
    arrays = {f"{kind}/node_feat.npy": values for kind, values in features.items()}
    arrays |= {f"{'__'.join(each)}/edge_index.npy": edges[each.name] for each in STORED if each.name in edges}
    for name, values in (arrays | {"paper/node_label_2K.npy": labels}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, values)


def write_mini_data(folder: Path) -> None:
    rng, nodes = np.random.default_rng(0), COUNTS.nodes
    by_field, by_institute = rng.integers(GROUPS, size=(2, nodes["paper"]))
    groups = {"topic": by_field, "written_by": by_institute, "affiliated_to": np.arange(nodes["author"]) % GROUPS}
    edges = {}
    for source, name, destination in STORED:
        count = COUNTS.edges[name]
        sources, others = np.resize(rng.permutation(nodes[source]), count), rng.integers(nodes[destination], size=count)
        if name in groups:
            is_noise = rng.random(count) < _NOISE * (source == "paper")
            others = np.where(is_noise, others, others - others % GROUPS + groups[name][sources])
        edges[name] = np.stack([sources, others], axis=1)
    features = {kind: rng.standard_normal((count, COUNTS.features), np.float32) for kind, count in nodes.items()}
    for kind in ("fos", "institute"):
        features[kind] += rng.standard_normal((GROUPS, COUNTS.features), np.float32)[np.arange(nodes[kind]) % GROUPS]
    write_igbh(folder / "processed", features, edges, GROUPS * by_field + by_institute)
    (folder / STORE).mkdir()  # The converted graph then lies in this folder too.
