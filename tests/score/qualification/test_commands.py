"""What `mlperf-score` does with the results of `qualify` and `bench`."""

import shutil
import subprocess
import sys

import pytest

from mlperf_train.score.qualification.files import as_json, write_qualification
from tests.support.made_logs import write_set
from tests.support.made_qualifications import faulty, healthy


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_qualification(faulty(4), root / "march")
    write_qualification(healthy(1, "2026-04-01T00:00:00Z"), root / "april")
    return root


@pytest.mark.parametrize("command", [[], ["check"], ["--json"]])
def test_scoring_a_qualification_says_what_it_is(ask, runs, command):
    for path in (runs / "march", runs / "march/qualify.json"):
        ask(*command, path).assert_refused(2, "`mlperf-train qualify` (verdict: failed)", "mlperf-score report")


def test_logs_beside_a_qualification_are_scored_as_before(ask, runs, tmp_path):
    before = ask(logs := write_set(tmp_path / "logs"))
    shutil.copytree(runs / "march", logs, dirs_exist_ok=True)
    assert ask(logs) == before and before.status == 0


def test_a_report_finds_each_result_once_wherever_it_lies(ask, runs, tmp_path):
    (saved := tmp_path / "saved.JSON").write_text(as_json(healthy(1)), "utf-16")
    archive = shutil.make_archive(tmp_path / "sent", "zip", runs, "march")
    paths = runs, runs / "april", runs / "march/qualify.json", saved, archive
    answer = ask("report", *paths, "-o", tmp_path / "page.html", "--json")
    assert (answer.status, answer.err, answer.json["sets"], answer.json["qualifications"]) == (0, "", 0, 4)
    page = (tmp_path / "page.html").read_text()
    assert "sent.zip/march" in page and "did not test the same nodes" in page and str(runs.parent) not in page


def test_a_damaged_result_stops_the_report(ask, runs, tmp_path):
    (tmp_path / "qualify.json").write_text(as_json(healthy(1))[:300])
    ask("report", runs, tmp_path, "-o", tmp_path / "page.html").assert_refused(2, "qualify.json", "cut off")
    assert not (tmp_path / "page.html").exists()


@pytest.mark.slow
def test_scoring_plain_logs_loads_none_of_this(tmp_path):
    script = "import sys; from mlperf_train.score.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, "check", write_set(tmp_path)], text=True)
    assert "score.sets" in loaded and "score.qualification" not in loaded and "score.report" not in loaded
