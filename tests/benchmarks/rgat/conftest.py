import pytest

from tests.support.graphs import MODEL, converted, random_graph, write_graph

NODES = {"paper": 400, "author": 500, "institute": 9, "fos": 30, "journal": 4, "conference": 3}
EDGES = {"cites": 900, "written_by": 900, "affiliated_to": 300, "topic": 1000, "published": 200, "venue": 40}


@pytest.fixture(scope="package")
def graph():
    return random_graph(NODES, EDGES)


@pytest.fixture(scope="package")
def job(graph, tmp_path_factory):
    """Return settings for a prepared graph that is large enough for every hop to find new nodes."""
    settings = MODEL | {"DATADIR": write_graph(tmp_path_factory.mktemp("graph"), graph), "VALIDATION_FRAC": 0.05}
    converted(settings)
    run = {"BATCHSIZE": 12, "EVAL_FREQUENCY": 0.5, "NUMEPOCHS": 1, "LR": 0.01, "TARGET": 1, "DROPOUT": 0}
    return settings | run | {"DEVICE": "cpu", "SEED": 3, "NUM_WORKERS": 0, "WARMUP_TRAIN_STEPS": 1}
