from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from mlperf_train.benchmarks.rgat.compress import OFFSETS, SOURCES
from mlperf_train.benchmarks.rgat.data import Edges
from mlperf_train.benchmarks.rgat.order import ComputedShuffle
from mlperf_train.benchmarks.rgat.sampler import Sampler
from mlperf_train.benchmarks.rgat.schema import CITES, FULL, GraphCounts
from mlperf_train.benchmarks.rgat.sizes import WARMED_GROWTH, Sizes
from mlperf_train.errors import InputError
from tests.support.graphs import converted, reference_edges, write_hollow

BOTH = pytest.mark.parametrize("compiled", [True, False], ids=["C", "NumPy"])
PAPERS = np.arange(0, 400, 40)


def sampler_of(job, compiled=True, **changes):
    benchmark = converted(job)
    sampler = Sampler(replace(benchmark.sizes, **changes), Edges(benchmark.inputs.folder), compiled)
    assert sampler.in_c == compiled
    return sampler


def drawn(subgraph):
    """Return the sources that were drawn, by relation, hop and destination."""
    found = {}
    for table, slots in zip(subgraph.shapes.tables, subgraph.edges.split(subgraph.shapes.slots), strict=True):
        source, name, destination = table.relation
        nodes = subgraph.nodes[destination][sum(subgraph.shapes.levels[destination][: table.hop]) :]
        for node, row in zip(nodes, slots.view(table.rows, -1).numpy(), strict=False):
            assert node >= 0 or (row < 0).all()
            if node >= 0:
                found[name, table.hop, int(node)] = subgraph.nodes[source][row[row >= 0]].tolist()
    return found


@BOTH
def test_each_node_is_expanded_once_with_its_hops_fan_out_for_each_relation(job, graph, compiled):
    found, edges = drawn(sampler_of(job, compiled).sample(PAPERS, 5)), reference_edges(graph)
    frontier = seen = {("paper", int(paper)) for paper in PAPERS}
    for hop, fan_out in enumerate((4, 3, 2)):
        reached = set()
        for (source, name, destination), pairs in edges.items():
            for node in (node for kind, node in frontier if kind == destination):
                own, all_of_them = found.pop((name, hop, node)), pairs[pairs[:, 1] == node, 0].tolist()
                assert len(own) == min(fan_out, len(all_of_them)) and Counter(own) <= Counter(all_of_them)
                reached |= {(source, each) for each in own}
        frontier, seen = reached - seen, seen | reached
    assert found == {} and len(seen) > 200


def test_a_seed_repeats_its_edges_in_c_and_in_numpy(job):
    in_c, in_numpy = (sampler_of(job, compiled).sample(PAPERS, 5) for compiled in (True, False))
    assert in_c.edges.equal(in_numpy.edges) and drawn(in_c) == drawn(in_numpy) != drawn(
        sampler_of(job).sample(PAPERS, 6)
    )


@BOTH
def test_a_batch_that_does_not_fit_gets_larger_shapes_and_keeps_every_edge(job, compiled):
    usual = sampler_of(job, compiled)
    too_few = [(1, {kind: [0] * 4 for kind in usual.sizes.counts.nodes})]
    fitting, enlarged = usual.sample(PAPERS, 5), sampler_of(job, compiled, per_seed=too_few).sample(PAPERS, 5)
    assert fitting.growth == 0 < enlarged.growth and drawn(fitting) == drawn(enlarged)


def test_the_measured_shapes_hold_batches_of_any_size(job):
    sampler, rng = sampler_of(job), np.random.default_rng(0)
    sizes = [1, 2, 3, 7, 12, 30, 100] * 8
    assert not any(sampler.sample(rng.choice(400, size, replace=False), n).growth for n, size in enumerate(sizes))


def test_shapes_are_computed_once_for_each_size_and_growth():
    sizes = Sizes(FULL, (15, 10, 5))
    assert sizes.shapes(64) is sizes.shapes(64, 0)
    others = sizes.shapes(64), sizes.shapes(64, 1), sizes.shapes(65), replace(sizes, fan_out=(2, 2, 2)).shapes(64)
    assert len({tuple(shapes.rows) for shapes in others}) == 4


@pytest.mark.parametrize(("seeds", "spread"), [(512, 0.8), (1024, 2), (2048, 3)])
def test_the_warmed_shapes_are_ten_standard_deviations_above_the_mean(seeds, spread):
    """A batch beyond them would compile on the clock, and need memory beside the CUDA graphs'."""
    sizes = Sizes(FULL, (15, 10, 5), spreads={kind: [spread] * 4 for kind in FULL.nodes})
    for kind in ("paper", "author", "institute", "fos"):
        mean, rows = sizes.mean_levels(seeds)[kind][-1], sizes.shapes(seeds, WARMED_GROWTH).levels[kind][-1]
        assert rows >= mean * (1 + 10 * spread / seeds**0.5)


def citing(folder, offsets, sources, fan_out, compiled):
    """Return a sampler of one hop, on papers that have only these edges."""
    (folder / "cites").mkdir(exist_ok=True)
    np.asarray(offsets, np.int64).tofile(folder / "cites" / OFFSETS)
    with (folder / "cites" / SOURCES).open("ab") as file:
        file.write(np.asarray(sources, np.int32).tobytes())
    counts = GraphCounts({"paper": len(offsets) - 1}, {CITES.name: len(sources)}, 1)
    return Sampler(Sizes(counts, (fan_out,)), Edges(folder), compiled)


@BOTH
def test_all_subsets_of_a_nodes_edges_are_equally_likely(tmp_path, compiled):
    """4,000 nodes have the same 7 edges. Their draws must be independent of each other, and from batch to batch."""
    sampler = citing(tmp_path, 7 * np.arange(4001), np.tile(np.arange(7), 4000), 3, compiled)
    first, second = ([frozenset(each) for each in drawn(sampler.sample(np.arange(4000), n)).values()] for n in (0, 1))
    counts = Counter(first + second)
    assert len(counts) == 35 and {len(subset) for subset in counts} == {3}
    assert chisquare(list(counts.values())).pvalue > 0.001
    for others in (second, first[1:] + first[:1]):
        assert np.mean([a == b for a, b in zip(first, others, strict=True)]) == pytest.approx(1 / 35, abs=0.01)


@BOTH
def test_offsets_beyond_32_bits(tmp_path, compiled):
    write_hollow(tmp_path / "cites" / SOURCES, 4 * 2**32)
    sampler = citing(tmp_path, [0, 2**32, 2**32 + 2, 2**32 + 3], [2, 1, 1], 2, compiled)
    assert drawn(sampler.sample(np.arange(3), 0)) == {
        ("cites", 0, 0): [0, 0],
        ("cites", 0, 1): [2, 1],
        ("cites", 0, 2): [1],
    }
    (tmp_path / "cites" / SOURCES).unlink()


@BOTH
@pytest.mark.parametrize(("offsets", "sources"), [([0, 9, 2], [0, 1]), ([0, 1, 2], [0, 2]), ([0, 1, 3], [0, 1])])
def test_a_damaged_graph_is_named(tmp_path, compiled, offsets, sources):
    with pytest.raises(InputError, match=r"cites .*Delete it"):
        citing(tmp_path, offsets, sources, 2, compiled).sample(np.arange(2), 0)


@pytest.mark.parametrize("count", [1, 2, 16, 17, 1000])
def test_each_epoch_has_every_seed_once(count):
    epochs = ComputedShuffle(count, 1).at(np.arange(3 * count)).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    other = ComputedShuffle(count, 2).at(np.arange(count))
    assert count < 16 or len({tuple(each) for each in (*epochs, other)}) == 4


def test_a_batch_is_spread_over_all_official_seeds():
    batch = ComputedShuffle(94_605_581, 0).at(np.arange(16_384))
    for cells in (batch * 64 // 94_605_581, batch % 64, batch[1:] % 8 * 8 + batch[:-1] % 8):
        assert chisquare(np.bincount(cells, minlength=64)).pvalue > 0.001
