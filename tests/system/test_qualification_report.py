"""Open the pages of `qualify` and `bench` in Chromium."""

import json

import pytest

from mlperf_train.score.qualification.files import write_qualification
from mlperf_train.score.qualification.result import Finding, Threshold
from mlperf_train.score.text import figure
from tests.support.made_logs import write_paced
from tests.support.made_qualifications import faulty, healthy
from tests.system.test_report import MARKUP, browser, watched  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):  # noqa: F811
    root, results = tmp_path_factory.mktemp("qualified"), {1: healthy(1), 4: faulty(4), 512: faulty(512)}
    for nodes, result in results.items():
        write_qualification(result, root / str(nodes))
    with (
        watched(browser, root / "1/report.html") as one,
        watched(browser, root / "4/report.html") as four,
        watched(browser, root / "512/report.html") as many,
    ):
        yield {1: one, 4: four, 512: many}


def rows(page, table):
    return [" ".join(row.split()) for row in page.locator(f"{table} tbody tr").all_inner_texts()]


def fits(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    needed = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size({"width": 1150, "height": 800})
    return needed == width


@pytest.mark.parametrize("nodes", [4, 512])
def test_the_first_screen_says_what_failed_and_the_rest_shows_where(pages, nodes):
    page = pages[nodes]
    assert page.locator("h2").all_inner_texts()[:4] == [
        "✗ Failed",
        "Nodes",
        "Bandwidth between nodes",
        "Training and scaling",
    ]
    assert page.locator("#verdict code").inner_text() == f"--exclude={faulty(nodes).exclude}"
    assert rows(page, ".found")[0] == "gpu001, rank 11 error in compute bf16 matmul is slow, in TFLOP/s 700 420"
    assert page.locator(".found tbody tr").first.bounding_box()["y"] < 750
    assert [page.locator(f".map .node{state}").count() for state in ("", ".failed", ".lost")] == [nodes, 2, 1]
    slow = page.locator(".matrix .s0").evaluate_all("cells => cells.map(cell => cell.title)")
    assert slow and all("gpu002" in title and title.endswith(": 45 GB/s") for title in slow)
    assert page.locator("#figures .bad").all_inner_texts() == ["gpu001, rank 11: 420"]
    assert rows(page, ".differences")[1] == "550.54 gpu001" and page.locator("#scaling svg").count() == 3
    assert rows(page, "#thresholds") == ["slow device 90% of the median Healthy devices differ by a few percent."]


def test_one_node_passes_only_the_stages_that_ran(pages):
    page = pages[1]
    assert page.locator("#verdict h2").inner_text() == "✓ Passed in 5 of 7 stages"
    assert [row for row in rows(page, "#stages") if "passed" not in row] == [
        "storage \N{EN DASH} not run DATADIR is not set",
        "soak \N{EN DASH} not run --minutes was not given",
    ]
    assert page.locator(".bad, code, #scaling svg, .matrix").count() == 0 and len(rows(page, ".links")) == 1


def test_a_link_lies_in_the_row_and_column_of_its_nodes(pages):
    def middle(selector, text=None):
        box = pages[4].locator(f".matrix {selector}", has_text=text).last.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    for title, row, column in (("gpu000 and gpu002", "gpu002", "gpu000"), ("gpu001:", "gpu001", "gpu001")):
        expected = middle(".column", column)[0], middle(".row", row)[1]
        assert middle(f"[title^='{title}']") == pytest.approx(expected, abs=1)


def test_the_curve_falls_by_the_loss_of_efficiency(pages):
    """The axis starts at zero, and a device of 4,096 has 83% of its rate on one node."""
    curve, plot = (
        pages[512]
        .locator("#scaling svg")
        .first.evaluate(
            """svg => ["path[clip-path][style*='#0072b2']", "path[clip-path][style*='#e2e2e2']"].map(part => {
            const box = svg.querySelector(part).getBBox(); return [box.y, box.y + box.height] })"""
        )
    )
    assert (plot[1] - curve[1]) / (plot[1] - curve[0]) == pytest.approx(512**-0.03, abs=0.005)


@pytest.mark.parametrize("nodes", [1, 4, 512])
def test_it_is_small_fits_a_phone_and_prints(pages, nodes):
    page = pages[nodes]
    assert len(page.content()) < 150_000 and page.locator("*").count() < 3000
    assert page.locator(".matrix small").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
    assert fits(page, 320) and fits(page, 820)
    assert 2 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 4


def test_markup_is_text_and_hundreds_of_findings_come_last(browser, tmp_path):  # noqa: F811
    result = faulty(4)
    result.system = result.started = result.exclude = result.stages[4].name = result.stages[4].note = MARKUP
    result.nodes[0].name = result.links[0].a = result.links[0].b = result.scaling[0].config = MARKUP
    result.scaling[1].config = result.figures[0].name = result.figures[0].unit = result.figures[0].node = MARKUP
    result.nodes[0].inventory[MARKUP], result.thresholds = MARKUP, [Threshold(MARKUP, MARKUP, MARKUP)]
    result.findings += [Finding("error", MARKUP, MARKUP, rank, MARKUP, MARKUP, MARKUP) for rank in range(200)]
    write_qualification(result, tmp_path)
    with watched(browser, tmp_path / "report.html") as page:
        assert page.locator("img, script").count() == 0 and fits(page, 320)
        assert all(MARKUP in part for part in page.locator("main > *").all_inner_texts())
        assert (
            page.locator(".matrix i")
            .evaluate_all("all => all.map(cell => cell.title)")
            .count(f"{MARKUP}: {result.links[0].bus_gb_per_second:.4g} GB/s")
            == 1
        )
        assert (len(rows(page, "#findings")), len(rows(page, "#further"))) == (10, 195)


def test_several_folders_give_a_trend_beside_the_logs(browser, ask, tmp_path):  # noqa: F811
    results = {"b": healthy(4), "a": faulty(4, started="2026-04-01T10:00:00Z", speed=0.85)}
    results["b"].stages.pop(3)
    for name, result in results.items():
        write_qualification(result, tmp_path / "weekly" / name)
    answer = ask("report", tmp_path / "weekly", write_paced(tmp_path / "logs", 5), "-o", tmp_path / "all.html")
    assert (answer.status, answer.err) == (0, "")
    with watched(browser, tmp_path / "all.html") as page:
        first, second = rows(page, ".runs")
        assert first.startswith("1. weekly/b 2026-03-01 10:00 UTC") and second.startswith("2. weekly/a 2026-04-01")
        assert (first.count("not run"), second.count("not run"), second.count("failed")) == (3, 2, 4)
        assert rows(page, ".changes")[1].endswith("15.0% worse") and page.locator("#trend svg").count() == 6
        assert page.locator("#verdict h2").inner_text() == "✗ Failed" and page.locator("#set-1 svg").count() == 3
        assert str(tmp_path) not in page.content() and fits(page, 320) and fits(page, 820)


def test_the_json_of_bench_is_shown_apart_from_scores(browser, ask, train, tiny, tmp_path):  # noqa: F811
    ran = train("bert", tiny["bert"] | {"DEVICE": "cpu"}, "--steps", 1, "--json", command="bench")
    real, saved = json.loads(ran.out), tmp_path / "saved"
    saved.mkdir()
    halved = {name: real[name] / 2 for name in ("samples_per_second", "tflops_per_device")}
    (saved / "a.json").write_text(ran.out)
    (saved / "b.json").write_text(json.dumps(real | halved | {"ranks": [{"rank": 3, "host": MARKUP, "slow": True}]}))
    (saved / "cut.json").write_text(ran.out[:-30])
    (tmp_path / "job.out").write_text("starting\n" + json.dumps(real | {"flops_per_sample": 1e12}))
    ask(saved / "a.json").assert_refused(2, "a result of `mlperf-train bench`")
    ask("report", saved / "cut.json", "-o", tmp_path / "page.html").assert_refused(2, "cut short")
    answer = ask("report", saved, tmp_path / "job.out", "-o", tmp_path / "page.html", "--json")
    assert (answer.json["sets"], answer.json["bench_results"], len(answer.json["skipped"])) == (0, 3, 1)
    with watched(browser, tmp_path / "page.html") as page:
        assert page.title() == "Synthetic throughput" and page.locator("#bench table").count() == 2
        first, second, _ = rows(page, "#bench")
        assert first.startswith("saved/a.json") and figure(real["samples_per_second"]) in first.split()
        assert f"slow: rank 3 on {MARKUP}" in second and page.locator("img, script").count() == 0
        whole, half, _ = (bar.bounding_box()["width"] for bar in page.locator("#bench .own").all())
        assert half == pytest.approx(whole / 2, abs=1) and fits(page, 320)
