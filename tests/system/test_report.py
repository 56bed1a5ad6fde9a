"""Open the page of `mlperf-score report` in Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest

from mlperf_train.score.cli import main
from tests.support.helpers import FAMILIES, ROOT
from tests.support.made_logs import B200, write_paced, write_set

pytestmark = pytest.mark.slow

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)<\\script>{{7*7}}$\\frac$&amp;'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    whole = write_paced(root / "acme", 5.2)
    (whole / "result_5.txt").write_text((whole / "result_5.txt").read_text().replace("success", "aborted"))
    marked = {
        "lowest_numerical_precision_in_linear": MARKUP,
        "name": MARKUP.replace("{", "{{").replace("}", "}}") + "_{}.txt",
    }
    write_set(root / "odd" / MARKUP, times=[10, 11], change=lambda log: log.set("eval_accuracy", {MARKUP: 1}), **marked)
    write_set(root / "odd/unknown", times=[10], submission_benchmark=MARKUP)
    write_paced(root / "odd/system", 5, system=B200 | {"accelerator_model_name": MARKUP})
    assert (
        main(["report", str(whole), str(root / "odd"), str(ROOT / "logs/examples"), "-o", str(root / "page.html")]) == 0
    )
    return root / "page.html"


@contextmanager
def watched(browser, report):
    """Open the report. Any request, dialog, page error or console message fails the test."""
    opened, unexpected = browser.new_page(viewport={"width": 1150, "height": 800}, bypass_csp=True), []
    for event in ("dialog", "pageerror", "console"):
        opened.on(event, lambda what: unexpected.append(what))
    opened.on("request", lambda request: request.url == report.as_uri() or unexpected.append(request.url))
    opened.goto(report.as_uri())
    yield opened
    opened.close()
    assert unexpected == []


@pytest.fixture
def page(browser, report):
    with watched(browser, report) as opened:
        yield opened


def test_a_set_shows_its_score_charts_times_place_and_findings(page, report, score):
    [found], section = score(report.parent / "acme")[1], page.locator("#set-1")
    text = section.inner_text()
    assert f"{found['minutes']:.3f} min" in text and "llama2_70b_lora on 8 x B200" in text
    assert section.locator("figcaption").all_inner_texts() == [
        "loss against samples, target 0.925",
        "loss against time, target 0.925",
        "samples to converge, against the reference's",
    ]
    assert all(chart.bounding_box()["height"] > 150 for chart in section.locator("svg").all())
    assert section.locator(".breakdown tbody tr").count() == 10 and "result_5.txt (failed)" in text
    assert "this set" in section.locator(".published .this").inner_text() and "98.7% of the median of 11" in text
    assert "did not converge" in section.locator(".findings").inner_text()
    assert page.locator("#scores a").count() == page.locator("section").count() == 4 + len(FAMILIES)
    assert page.locator("section").get_by_text("not comparable with").count() == len(FAMILIES)
    assert page.locator("#scores").get_by_text("not comparable with").count() == len(FAMILIES)
    assert "its place is an estimate" not in text and "e+0" not in page.locator("body").inner_text()


def test_a_place_without_a_score_is_called_an_estimate(ask, tmp_path):
    ask("report", write_paced(tmp_path / "acme", 5, runs=2), "-o", tmp_path / "page.html")
    assert "its place is an estimate from 2 runs" in (tmp_path / "page.html").read_text()


def test_the_target_is_drawn_between_the_last_two_evaluations(page):
    """The runs go from 0.94 to 0.92, so 0.925 lies a quarter of the way up."""
    boxes = page.locator("#set-1 svg").first.evaluate(
        """svg => [".target path", "path[clip-path][style*='#0072b2']"].map(part => {
            const box = svg.querySelector(part).getBBox(); return [box.y, box.height] })"""
    )
    (target, _), (top, height) = boxes
    assert (top + height - target) / height == pytest.approx(0.25, abs=0.01)


def test_runs_differ_in_more_than_colour(page):
    lines = page.locator("#set-1 svg").first.locator("path[clip-path]")
    styles = lines.evaluate_all("all => all.map(getComputedStyle).map(style => [style.stroke, style.strokeDasharray])")
    dashes = dict(styles)
    assert len({dashes[colour] for colour in ("rgb(0, 114, 178)", "rgb(118, 118, 118)", "rgb(213, 94, 0)")}) == 3


def test_markup_in_a_name_is_text(page):
    assert page.locator("img, script").count() == 0
    assert (
        MARKUP in page.locator("#set-2 .breakdown").inner_text()
        and MARKUP in page.locator("#set-2 p").first.inner_text()
    )
    assert [MARKUP in title for title in page.locator("h2").all_inner_texts()[1:4]] == [False, True, True]


@pytest.mark.parametrize("width", [320, 375, 768])
def test_it_fits_a_phone_with_legible_charts(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("#set-1 svg text").first.bounding_box()["height"] >= 10
    assert page.locator("#scores td").first.bounding_box()["width"] > 250


def test_it_prints_a_page_for_each_set(page):
    sets = page.locator("section").count()
    assert sets <= page.pdf(format="A4").count(b"/Type /Page\n") <= sets + 3  # The scores and long sets take more.


def test_only_an_earlier_report_is_replaced(ask, tmp_path):
    runs = write_set(tmp_path / "runs", times=[10])
    ask("report", runs, "-o", runs / "result_0.txt").assert_refused(2, "did not write it")
    ask("report", runs, "-o", runs).assert_refused(2, "not a file")
    ask("report", tmp_path / "nowhere", "-o", tmp_path / "page.html").assert_refused(2, "nowhere")
    assert [ask("report", runs, "-o", tmp_path / "page.html").status for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "runs"]
