"""The table of scores, and the report's summary of each system."""

import shutil

import pytest

from tests.support.helpers import ROOT
from tests.support.made_logs import B200, write_paced

MISSING = "missing: bert, dlrm_dcnv2, llama31_405b, retinanet, rgat, stable_diffusion"


@pytest.fixture
def results(tmp_path):
    write_paced(tmp_path / "acme", 5.2)
    write_paced(tmp_path / "short", 5, runs=2, system=B200 | {"accelerator_model_name": "X\n1 of 1 sets <b>"})
    shutil.copytree(ROOT / "logs/examples", tmp_path / "minis")
    return tmp_path


def test_the_table_has_a_row_for_each_set_under_its_system(results, ask, score):
    answer, sets = ask("--table", results), score(results)[1]
    official, minis, short, summary = (block.splitlines() for block in answer.out.split("\n\n"))
    assert (answer.status, summary) == (1, [f"{len(sets) - 1} of {len(sets)} sets have a valid score"])
    assert (official[0], minis[0], len(minis), len(short)) == ("acme, 8 x B200", "1 x CPU", len(sets), 4)
    assert official[2].split()[:5] == ["llama2_70b_lora", "10", "of", "10", f"{sets[0]['minutes']:.3f}"]
    assert official[3] == f"  official scores for 1 of the 7 benchmarks of Training 5.0.0; {MISSING}"
    assert "no valid score; estimate" in short[2] and "official scores for 0 of the 7" in short[3]
    assert all("not comparable" in row for row in minis[2:])
    assert "FAILED" in ask("check", "--table", results / "short").out.splitlines()[2]


@pytest.mark.slow
def test_the_report_says_how_much_of_the_suite_a_system_has(results, ask):
    ask("report", results / "acme", results / "minis/resnet_mini", "-o", results / "page.html")
    summary = (results / "page.html").read_text().partition('id="scores"')[2].partition("</table>")[0]
    assert summary.count('class="system"') == 2 and MISSING in summary and "98.7%" in summary
