"""The summaries behind the page: outliers, the matrix, the inventory and the trend."""

from mlperf_train.score.qualification.inventory import inventory_of
from mlperf_train.score.qualification.matrix import matrix_of
from mlperf_train.score.qualification.result import Figure, Finding, Link, Qualification
from mlperf_train.score.qualification.spread import spreads
from mlperf_train.score.qualification.trend import in_order, trend_of
from tests.support.made_qualifications import faulty, healthy


def outliers(values, higher_is_better=True, blamed=()):
    figures = [Figure("compute", "x", "", value, f"n{at}", None, higher_is_better) for at, value in enumerate(values)]
    findings = [Finding("error", "compute", node, None, "slow") for node in blamed]
    total = Figure("compute", "x", "", sum(values))
    of_nodes, _ = spreads(Qualification(False, [], findings, figures=[*figures, total]))
    return [figure.node for figure in of_nodes.outliers]


def test_an_outlier_is_clearly_worse_than_its_peers():
    assert outliers([100, 80, 101, 50, 99, 150, 100]) == ["n3", "n1"]
    assert outliers([100, 80, 101, 50, 99, 150, 100], higher_is_better=False) == ["n5"]
    assert outliers([0, 0, 1, 0, 7], higher_is_better=False) == ["n4", "n2"]
    assert outliers([100, 100, 100, 95]) == []


def test_scatter_names_no_node_without_a_finding():
    assert outliers([70, 85, 100, 115, 130]) == outliers([100, 60]) == []
    assert outliers([100, 60], blamed=["n1"]) == ["n1"]


def test_a_slow_link_is_not_hidden_by_the_fast_ones_in_its_cell():
    matrix = matrix_of(faulty(512))
    assert (len(matrix.labels), matrix.nodes_per_row, matrix.labels[32]) == (64, 8, "gpu256")
    assert {place for place, cell in matrix.cells.items() if cell.shade < 3} == {(0, 0), (0, 32), (32, 0)}


def test_a_link_that_was_measured_again_counts_once_at_its_best():
    links = [Link("a", "b", 20, 9), Link("b", "a", 99, 9), Link("c", "d", 100, 9), Link("a", "a", 400, 3)]
    cells = matrix_of(Qualification(True, [], [], links=links)).cells
    shares = {place: cell.share for place, cell in cells.items()}
    assert shares == {(0, 0): 1, (0, 1): 0.99, (1, 0): 0.99, (2, 3): 1, (3, 2): 1}


def test_the_inventory_groups_the_nodes_by_value():
    nodes = faulty(4).nodes
    del nodes[0].inventory["versions"]
    assert {item.name: item.values for item in inventory_of(nodes)} == {
        "driver": [("570.86", ["gpu000", "gpu002"]), ("550.54", ["gpu001"])],
        "devices name": [("8 x H100", ["gpu000", "gpu001", "gpu002"])],
        "devices power limit": [("8 x 700", ["gpu000", "gpu002"]), ("3 x 700, 400, 4 x 700", ["gpu001"])],
        "versions nccl": [("2.27", ["gpu001", "gpu002"]), ("not reported", ["gpu000"])],
    }


def test_runs_are_ordered_by_the_instant_of_their_start():
    starts = ["2026-03-01T09:00:00Z", "2026-03-01T10:00:00+02:00", "", "2026-03-01T08:30:00"]
    assert [name for name, _ in in_order([(at, healthy(1, start)) for at, start in enumerate(starts)])] == [2, 1, 3, 0]


def test_the_trend_compares_only_runs_that_measured_a_figure():
    runs = [faulty(4), healthy(4), healthy(4, speed=0.8), faulty(4)]
    runs[0].figures = runs[3].figures = []
    trend = trend_of([("", run) for run in runs])
    [matmul] = (series for series in trend.series if series.first.worst.name == "fp8 matmul")
    assert (list(matmul.spreads), matmul.change, trend.alike) == ([2, 3], "20.0% worse", True)
    assert trend.faults == [(name, [1, 4]) for name in ("gpu001", "gpu002", "gpu003")]
    assert not trend_of([("", healthy(1)), ("", healthy(2))]).alike
