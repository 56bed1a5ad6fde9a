"""The files and the text of a qualification."""

import json
import math
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from mlperf_train.errors import InputError
from mlperf_train.score.qualification import files
from mlperf_train.score.qualification.files import as_json, read_qualification, write_qualification
from mlperf_train.score.qualification.junit import as_junit
from mlperf_train.score.qualification.result import Figure, Finding, Link, Qualification, Scaling, Stage
from mlperf_train.score.qualification.text import as_text
from tests.support.made_qualifications import faulty, healthy

STARTED = Qualification(False, [Stage("inventory", "passed"), Stage("compute", "incomplete")], [])


def cases(result):
    root = ElementTree.fromstring(as_junit(result))
    return root, {case.get("name"): case[0] for case in root.iter("testcase")}


def test_a_folder_is_written_again_and_read_back(tmp_path):
    write_qualification(STARTED, tmp_path / "new/out")
    assert read_qualification(tmp_path / "new/out") == STARTED
    write_qualification(result := faulty(4), tmp_path / "new/out")
    assert read_qualification(tmp_path / "new/out") == read_qualification(tmp_path / "new/out/qualify.json") == result
    assert sorted(path.name for path in (tmp_path / "new/out").iterdir()) == [
        "junit.xml",
        "qualify.json",
        "report.html",
    ]
    stored = json.loads((tmp_path / "new/out/qualify.json").read_text())
    assert list(stored["findings"][1].items())[:4] == [
        ("severity", "error"),
        ("stage", "compute"),
        ("node", "gpu001"),
        ("rank", 11),
    ]


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0, -1.0])
def test_what_a_broken_device_measures_is_kept_in_standard_json(tmp_path, value):
    result = faulty(4)
    result.figures[0].value = result.findings[1].measured = result.scaling[0].samples_per_second = value
    result.figures.append(Figure("soak", "drift", "", value))
    result.links.append(Link("gpu000", "gpu003", value, value))
    result.scaling += [Scaling("broken", nodes, nodes, value, value) for nodes in (0, 1, 2)]
    write_qualification(result, tmp_path)
    json.loads((tmp_path / "qualify.json").read_text(), parse_constant=pytest.fail)
    back = read_qualification(tmp_path)
    assert repr(back.figures[0].value) == repr(value) and f"measured {value:g})" in as_text(back)
    assert f"gpu000, rank 0: {value:g}<" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_a_shell_on_windows_saved_is_read(tmp_path, encoding):
    (tmp_path / "saved").write_text(as_json(healthy(1)), encoding, newline="\r\n")
    assert read_qualification(tmp_path / "saved") == healthy(1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:500], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: "[1]", "not a result of `mlperf-train qualify`"),
        (lambda text: '{"sets": []}', "not a result of `mlperf-train qualify`"),
        (lambda text: '{"format": 2}', "format 2, from a later release"),
        (lambda text: text.replace('"skipped"', '"fine"'), r"'fine' - at `\$.stages\[4\].status"),
        (lambda text: text.replace('"passed": true,', ""), "missing required field `passed`"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda text: text + " " * 10**5, "larger than"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, monkeypatch, change, cause):
    monkeypatch.setattr(files, "_MAX_BYTES", 10**5)
    (tmp_path / "qualify.json").write_text(change(as_json(healthy(1))))
    with pytest.raises(InputError, match=f"qualify.json.*{cause}"):
        read_qualification(tmp_path)


def test_a_missing_result_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no qualify\.json"):
        read_qualification(tmp_path)
    with pytest.raises(InputError, match="nowhere: No such file"):
        read_qualification(tmp_path / "nowhere")


def test_the_text_has_the_verdict_stages_findings_and_nodes_to_exclude():
    lines = as_text(faulty(4)).splitlines()
    assert lines[:2] == ["FAILED: DGXH100, 4 nodes, 18.8 min", "2 of 4 nodes failed: gpu001, gpu002."]
    assert "error: compute: gpu001, rank 11: bf16 matmul is slow, in TFLOP/s (expected 700, measured 420)" in lines
    assert ["storage", "not", "run", "DATADIR", "is", "not", "set"] in map(str.split, lines)
    assert lines[-1] == "--exclude=gpu[001-003]"
    assert as_text(healthy(1)).splitlines()[:2] == ["PASSED: DGXH100, 1 node, 18.8 min", "Not run: storage, soak."]


def test_the_text_stays_short_and_no_stage_hides_another():
    result = faulty(512)
    for node in result.nodes:
        node.status = "failed"
        result.findings.insert(0, Finding("error", "inventory", node.name, None, "a device is missing", 8, 7))
    text = as_text(result)
    assert len(text.splitlines()) < 35 and len(text) < 2500
    assert "gpu511: it did not answer" in text and "and 502 more: 500 errors, 1 warning, 1 note" in text


def test_a_node_is_named_once():
    findings = [Finding("error", "compute", "n1", None, message) for message in ("n1 hung", "slower than n10")]
    lines = as_text(replace(STARTED, findings=findings)).splitlines()
    assert lines[-2:] == ["error: compute: n1 hung", "error: compute: n1: slower than n10"]


def test_numbers_that_differ_are_not_rounded_to_the_same():
    finding = Finding("error", "correctness", "a", 0, "its loss differs", 6.907755, 6.907761)
    assert "(expected 6.907755, measured 6.907761)" in as_text(replace(STARTED, findings=[finding]))


def test_names_stay_text_in_the_terminal_the_shell_and_xml():
    result, name = faulty(4), "a; $(b) <c>&\x1b[2J\nPASSED\udc80"
    result.nodes[1].name = result.findings[1].node = result.findings[1].message = result.stages[4].note = name
    result.exclude = "a; $(b)"
    text = as_text(result)
    assert "\x1b" not in text and "\nPASSED" not in text
    assert shlex.split(text.splitlines()[-1]) == ["--exclude=a; $(b)"]
    assert cases(result)[1][r"a; $(b) <c>&\x1b[2J\nPASSED\udc80"].tag == "failure"


def test_junit_fails_the_stages_and_nodes_that_failed():
    root, found = cases(faulty(4))
    failed = [name for name, case in found.items() if case.tag == "failure"]
    assert failed == ["compute", "network", "training", "verdict", "gpu001", "gpu002", "gpu003"]
    assert [name for name, case in found.items() if case.tag == "skipped"] == ["storage", "soak"]
    assert [root.get(name) for name in ("tests", "failures", "skipped")] == ["12", "7", "2"]
    assert "expected 180, measured 45" in found["gpu002"].get("message")
    assert cases(healthy(4))[0].get("failures") == "0"


@pytest.mark.parametrize("result", [STARTED, Qualification(True, [Stage("compute", "skipped")], [])])
def test_a_run_that_has_not_judged_anything_is_not_shown_as_passed(tmp_path, result):
    result = replace(result, nodes=healthy(1).nodes)
    write_qualification(result, tmp_path)
    found, page = cases(result)[1], (tmp_path / "report.html").read_text()
    assert as_text(result).startswith("INCOMPLETE") and "Incomplete</h2>" in page and "no fault found" not in page
    assert [found[name].tag for name in ("compute", "gpu000", "verdict")] == ["skipped", "skipped", "failure"]
