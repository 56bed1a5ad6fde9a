"""From IGBH's files to those that training reads."""

import json
import shutil
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch

from mlperf_train.benchmarks.rgat import compress, data, sources
from mlperf_train.benchmarks.rgat.conversion import split_counts
from mlperf_train.benchmarks.rgat.data import DTYPES, Edges, Prepared
from mlperf_train.benchmarks.rgat.igbh import Array, find_igbh
from mlperf_train.benchmarks.rgat.schema import CITES, FULL, STORED
from mlperf_train.data.sharded_rows import RowOwners, ShardedRows
from mlperf_train.errors import InputError
from mlperf_train.parallel.world import World
from tests.download.conftest import mirror  # noqa: F401
from tests.support.graphs import MODEL, converted, random_graph, reference_edges, write_graph, write_hollow
from tests.support.helpers import read_all
from tests.support.mirrored import md5

SMALL = MODEL | {"COMPILE": 0, "TARGET": 1}
LABELS, TOPICS = "paper/node_label_2K.npy", "paper__topic__fos/edge_index.npy"


@pytest.fixture
def processed(tmp_path):
    return write_graph(tmp_path / "igbh") / "tiny/processed"


@pytest.fixture
def prepare(train):
    return partial(train, "rgat", command="prepare")


def contents(benchmark):
    folder = benchmark.inputs.folder
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_the_edges_are_the_references_with_two_self_loops_and_all_repeats(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(compress, "CHUNK", 128)
    monkeypatch.setattr(compress, "_BINS", 64)
    benchmark = converted(SMALL | {"DATADIR": write_graph(tmp_path, graph)})
    expected = reference_edges(graph)
    assert set(benchmark.inputs.counts.relations) == set(expected) and len(expected) == 11
    for relation, pairs in expected.items():
        offsets, found = Edges(benchmark.inputs.folder).of(relation)
        destinations = np.arange(len(graph[0][relation.destination])).repeat(np.diff(offsets))
        assert sorted(zip(found, destinations, strict=True)) == sorted(map(tuple, pairs))
        assert relation != CITES or (np.bincount(found[found == destinations]) == 2).all()


def test_sorting_takes_no_more_memory_for_more_edges(tmp_path, monkeypatch):
    monkeypatch.setattr(compress, "CHUNK", 2**14)
    monkeypatch.setattr(compress, "_BINS", 2**10)

    def peak(count):
        np.random.default_rng(0).integers(count // 10, size=(count, 2)).tofile(path := tmp_path / f"{count}.npy")
        tracemalloc.start()
        compress.compress(CITES, Array(path, np.dtype("i8"), (count, 2)), {"paper": count // 10}, tmp_path / str(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(160_000) < 1.3 * peak(40_000)


def test_the_seeds_are_split_as_in_the_reference_whatever_the_runs_seed(job, graph):
    inputs, order = (
        converted(job | {"SEED": 99}).inputs,
        torch.randperm(400, generator=torch.Generator().manual_seed(42)),
    )
    for split, papers in ((inputs.train, order[:240]), (inputs.evaluation, order[240:260])):
        assert [(row["paper"], row["label"]) for row in read_all(split)] == [(n, graph[2][n]) for n in papers.tolist()]
    # The official split would change if torch shuffled otherwise than the reference's version.
    assert torch.randperm(10, generator=torch.Generator().manual_seed(42)).tolist() == [2, 6, 1, 8, 4, 5, 0, 9, 3, 7]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_node_gets_its_own_features(graph, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(data, "ROWS_IN_A_FILE", 128)
    benchmark = converted(SMALL | {"DATADIR": write_graph(tmp_path, graph), "FEATURE_DTYPE": dtype})
    files = Prepared(benchmark.inputs.folder, benchmark.settings).features(benchmark.inputs.counts)
    owners = RowOwners(list(files.values()), ranks=1)
    rows = ShardedRows(owners, 16 * DTYPES[dtype].itemsize, World(), torch.device("cpu"), None)
    rows.load()
    wanted = {kind: np.arange(each.count, dtype=np.int32)[::-1] for kind, each in files.items()}
    found = rows.fetch({"requests": torch.from_numpy(owners.route(list(wanted.values()), 1)["requests"])}, 0)
    expected = torch.from_numpy(np.concatenate([graph[0][kind][nodes] for kind, nodes in wanted.items()]))
    assert found.view(DTYPES[dtype]).float().equal(expected.to(DTYPES[dtype]).float())


def test_the_forms_of_the_large_sizes_give_the_same_files(tmp_path):
    """They have no headers, and their labels are floats. Other tools write other types and orders."""
    features, edges, labels = graph = random_graph(features=1024)
    plain, other = (write_graph(tmp_path / name, graph) / "tiny/processed" for name in ("plain", "other"))
    for kind in ("paper", "author"):
        features[kind].tofile(other / kind / "node_feat.npy")
    labels.astype(np.float32).tofile(other / LABELS)
    np.save(other / TOPICS, np.asfortranarray(edges["topic"].astype(">u4")))
    np.save(other / "fos/node_feat.npy", np.asfortranarray(features["fos"].astype(np.float64)))
    assert contents(converted(SMALL | {"DATADIR": plain})) == contents(converted(SMALL | {"DATADIR": other.parent}))


def hollow(processed, papers):
    for kind, count in {"paper": papers, "author": 10, "institute": 1, "fos": 1, "journal": 1, "conference": 1}.items():
        write_hollow(processed / kind / "node_feat.npy", 4096 * count)
    for name in (LABELS, "paper/node_label_19.npy"):
        write_hollow(processed / name, 4 * papers)
    try:
        return find_igbh(processed, 2983), find_igbh(processed, 19)
    finally:
        shutil.rmtree(processed / "paper")  # A backup tool would see a terabyte.


def test_only_the_labelled_papers_of_the_full_size_are_seeds(processed):
    fine, coarse = hollow(processed, FULL.nodes["paper"])
    assert split_counts(fine.labelled, 0.005) == (94_605_581, 788_379) and len(fine.counts.relations) == 11
    assert (fine.labels.path.name, coarse.labels.path.name) == ("node_label_2K.npy", "node_label_19.npy")
    with pytest.raises(InputError, match="before November 2023"):
        hollow(processed, FULL.nodes["paper"] - 4_957_567)


def test_the_sizes_below_large_have_seven_relations(processed):
    tiny = hollow(processed, 100_000)[0]
    assert (tiny.labelled, len(tiny.counts.relations), len(tiny.counts.nodes)) == (100_000, 7, 4)


def test_a_graph_without_journals_and_conferences_trains(processed, prepare, train):
    for relation in STORED[-2:]:
        shutil.rmtree(processed / "__".join(relation)), shutil.rmtree(processed / relation.destination)
    (processed / "graph.json").write_text('{"name": "my own"}')  # A user's notes do not mark a converted folder.
    settings = SMALL | {"DATADIR": processed, "BATCHSIZE": 16, "NUM_WORKERS": 0, "WARMUP_TRAIN_STEPS": 0}
    train("rgat", settings).assert_refused("not prepared", "mlperf-train prepare")
    assert prepare(settings).status == 0 and train("rgat", settings).log().value("model")["relations"] == 7


def change(name, index, value):
    def damage(folder):
        array = np.load(folder / name).astype(type(value))
        array[index] = value
        np.save(folder / name, array)

    return damage


def cut(folder):
    (folder / TOPICS).write_bytes((folder / TOPICS).read_bytes()[:-8])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (change(TOPICS, (11, 1), 7), [TOPICS, "row 12", "fos 7"]),
        (change(TOPICS, (0, 0), -1), [TOPICS, "row 1,", "paper -1"]),
        (change(TOPICS, (0, 0), 1.0), [TOPICS, "float64", "whole numbers"]),
        (change("author/node_feat.npy", (3, 2), float("nan")), ["author/node_feat.npy", "row 4", "nan"]),
        (change("fos/node_feat.npy", (0, 2), 300.0), ["fos/node_feat.npy", "row 1", "300", "FEATURE_DTYPE=fp8"]),
        (change(LABELS, slice(None), 5), [LABELS, "holds 5", "NUM_CLASSES=5"]),
        (change(LABELS, slice(None), 0.5), [LABELS, "holds 0.5"]),
        (cut, [TOPICS, "cut short"]),
        (lambda folder: np.save(folder / LABELS, np.zeros(26)), [LABELS, "27 papers"]),
        (lambda folder: np.save(folder / "fos/node_feat.npy", np.zeros((7, 3))), ["fos/node_feat.npy", "16 features"]),
        (lambda folder: (folder / "author/node_feat.npy").write_bytes(b"<html>"), ["author/node_feat.npy", "header"]),
        (lambda folder: (folder / TOPICS).write_bytes(b""), [TOPICS]),
        (lambda folder: (folder / "journal/node_feat.npy").unlink(), ["journal/node_feat.npy", "No such file"]),
        (lambda folder: shutil.copytree(folder, folder.parents[1] / "small/processed"), ["several graphs", "small"]),
        (shutil.rmtree, ["no IGBH graph"]),
    ],
)
def test_a_bad_file_or_row_is_named(processed, prepare, damage, words):
    damage(processed)
    prepare(SMALL | {"DATADIR": processed.parents[1], "FEATURE_DTYPE": "fp8"}).assert_refused(*words)


def test_a_converted_file_that_is_cut_short_is_named_before_the_clock(tiny, train, tmp_path):
    folder = shutil.copytree(tiny["rgat"]["DATADIR"], tmp_path / "graph")
    (folder / "author-fp16-0").write_bytes(b"12")
    train("rgat", tiny["rgat"] | {"DATADIR": folder}).assert_refused("author-fp16-0", "Delete it")


def test_a_download_is_checked_file_by_file_although_they_share_their_names(
    processed,
    mirror,  # noqa: F811
    prepare,
    tmp_path,
    monkeypatch,
):
    files = {name: (processed / f"{name}.npy").read_bytes() for name in sources._FILES}
    mirror.publish("gnn-igbh-dataset-full", {f"full/processed/{name}.npy": each for name, each in files.items()})
    monkeypatch.setattr(sources, "_FILES", {name: md5(content) for name, content in files.items()})

    def verdict(folder, *arguments):
        return json.loads(prepare(SMALL | {"DATADIR": folder}, "--json", *arguments).out)["verified_files"]

    assert verdict(tmp_path / "new", "--download").items() >= {("data", "verified"), ("data_files", 13)}
    change(TOPICS, (0, 0), 26)(inside := tmp_path / "new/full/processed")
    assert verdict(inside).items() >= {("data", "different"), ("data_files", 12)}
