"""`mlperf-score`, on hand-made logs, on our committed runs and on published ones."""

import json
import subprocess
import sys
import tarfile

import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from mlperf_train.score.cli import main

CORPUS = ROOT.parent / "shared/corpus"


def records(minutes, seed, name="resnet_mini", status="success"):
    start, place = 1_700_000_000_000 + seed * 10**8, {"epoch_num": 1}
    stop = start + round(minutes * 60_000)
    values = {"cache_clear": False, "init_start": None, "submission_benchmark": name, "submission_division": "closed"}
    values |= {"seed": seed, "quality_target": 0.8, "global_batch_size": 8, "gradient_accumulation_steps": 1}
    values |= {"train_samples": 9, "eval_samples": 9, "init_stop": None, "run_start": None, "block_start": None}
    found = {key: {"time_ms": start, "value": value, "metadata": {}} for key, value in values.items()}
    for key, value, metadata in (
        ("block_stop", None, place),
        ("eval_accuracy", 0.9, place),
        ("run_stop", None, {"status": status}),
    ):
        found[key] = {"time_ms": stop, "value": value, "metadata": metadata}
    return found


def text(found):
    return "".join(f":::MLLOG {json.dumps({'key': key, **record})}\n" for key, record in found.items())


def write_set(folder, times, name="resnet_mini", aborted=()):
    folder.mkdir(exist_ok=True)
    for index, minutes in enumerate(times):
        status = "aborted" if index in aborted else "success"
        (folder / f"result_{index}.txt").write_text(text(records(minutes, index, name, status)))
    return folder


@pytest.fixture
def score(capsys):
    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)["sets"]

    return run


@pytest.mark.parametrize(
    ("name", "times", "aborted", "expected"),
    [
        ("resnet", [5, 1, 2, 3, 10], (), (2 + 3 + 5) / 3),
        ("resnet", [5, 1, 2, 3, 10], (1,), (3 + 5 + 10) / 3),
        ("resnet", [5, 1, 2, 3, 10], (1, 2), None),
        ("resnet", [1, 2, 3, 4, 5, 9, 20], (), (3 + 4 + 5) / 3),  # The median of three windows.
        ("resnet_mini", [1, 7, 2], (), 2),
        ("bert_custom", [1, 2, 3, 4, 5, 9, 20], (), (2 + 3 + 4 + 5 + 9) / 5),
    ],
)
def test_olympic_score(tmp_path, score, name, times, aborted, expected):
    status, [result] = score(write_set(tmp_path, times, name, aborted))
    assert (status, result["valid"]) == ((0, True) if expected else (1, False))
    assert result["minutes"] == pytest.approx(expected)
    assert [run["minutes"] for run in result["runs"]] == times


def test_too_few_runs_give_an_estimate_and_no_score(tmp_path, score):
    status, [result] = score(write_set(tmp_path, [1, 3], "bert"))
    assert (status, result["minutes"], result["estimate_minutes"]) == (1, None, 2)


def test_sets_are_found_by_folder_and_nothing_is_written(tmp_path, score):
    write_set(tmp_path / "job[1]", [1, 2, 3])
    write_set(tmp_path / "my runs", [4, 5, 6], "bert_mini")
    (tmp_path / "my runs/scaling.json").write_text('{"scaling_factor": 1.5}')
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert [(found["minutes_unscaled"], found["minutes"]) for found in score(tmp_path, tmp_path)[1]] == [
        (2, 2),
        (5, 7.5),
    ]
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


@pytest.mark.parametrize(
    ("change", "rule", "line"),
    [
        (lambda found: found.pop("init_stop"), "missing-key", None),
        (lambda found: found.pop("gradient_accumulation_steps"), "missing-key", None),
        (lambda found: found.update(run_start=found.pop("run_start")), "clock-order", 15),
        (lambda found: found["run_stop"].update(time_ms=5), "clock-order", 16),
        (lambda found: found["init_start"].update(time_ms=1_700_000_000_000 - 30 * 60_000), "init-time", 11),
        (lambda found: found["run_stop"].update(metadata={}), "missing-metadata", 16),
        (lambda found: found["eval_accuracy"].update(metadata={}), "missing-metadata", 15),
        (lambda found: found["eval_accuracy"].update(value=0.79), "target", 16),
        (lambda found: found["eval_accuracy"].update(value=None), "target", 16),
        (lambda found: found["submission_division"].update(value="half"), "bad-value", 4),
        (lambda found: found["train_samples"].update(time_ms="noon"), "damaged-record", 9),
        (lambda found: found.update(again=found["run_stop"] | {"key": "run_stop"}), "repeated-key", 17),
    ],
)
def test_a_broken_rule_fails_check_and_makes_the_run_the_slowest(tmp_path, score, change, rule, line):
    assert score("check", write_set(tmp_path, [1, 2, 3]))[0] == 0
    change(broken := records(1, 0))
    (tmp_path / "result_0.txt").write_text(text(broken))
    status, [result] = score("check", tmp_path)
    assert (status, result["minutes"], result["runs"][0]["compliant"], score(tmp_path)[0]) == (1, 3, False, 0)
    assert (rule, line) in [(finding["rule"], finding["line"]) for finding in result["findings"]]


@pytest.mark.parametrize(
    ("key", "value", "rule"), [("global_batch_size", 4, "mixed-runs"), ("seed", 1, "repeated-run")]
)
def test_runs_that_do_not_belong_together_have_no_score(tmp_path, score, key, value, rule):
    (odd := records(1, 0))[key]["value"] = value
    (write_set(tmp_path, [1, 2, 3]) / "result_0.txt").write_text(text(odd))
    status, [result] = score(tmp_path)
    assert (status, [finding["rule"] for finding in result["findings"]]) == (1, [rule])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_text_around_records_change_nothing(tmp_path, score, encoding):
    expected = score("check", write_set(tmp_path, [2, 1, 3]))
    noisy = text(records(2, 0)).replace(":::", "\x1b[0m 3: 50%|█\r:::").replace("\n", " \r\nnoise\r\n")
    (tmp_path / "result_0.txt").write_bytes(noisy.encode(encoding))
    assert score("check", tmp_path) == expected


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=2)
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    key=st.sampled_from(list(records(1, 0))), part=st.sampled_from(["time_ms", "value", "metadata"]), value=JSON_VALUES
)
def test_no_value_in_a_record_raises(tmp_path_factory, key, part, value):
    folder = write_set(tmp_path_factory.getbasetemp() / "odd", [1, 2, 3])
    (odd := records(1, 0))[key][part] = value
    (folder / "result_0.txt").write_text(text(odd))
    assert main(["check", str(folder)]) in (0, 1)


def test_a_logged_name_stays_text(tmp_path, capsys):
    assert main([str(write_set(tmp_path, [1], "\x1b[2J\n  time to train: 0"))]) == 1
    assert all("\x1b" not in line and not line.startswith("  time") for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("name", "words"), [("nowhere", "does not exist"), ("empty", "no result_"), ("notes.txt", "no :::MLLOG")]
)
def test_nothing_readable(tmp_path, capsys, name, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    assert main([str(tmp_path / name)]) == 2 and words in capsys.readouterr().err


def test_the_committed_runs_pass(score):
    status, sets = score("check", ROOT / "logs/examples")
    assert (status, {found["benchmark"] for found in sets}) == (0, {"resnet_mini", "bert_mini", "llama_lora_mini"})


def test_the_scorer_starts_without_the_heavy_libraries():
    code = (
        "import sys, mlperf_train.score.cli; sys.exit(bool({'torch', 'pandas', 'scipy', 'numpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif(not CORPUS.is_dir(), reason="the published logs are not beside this checkout")
@pytest.mark.parametrize("archive", ["v4.0", "v5.0"])
def test_published_sets_of_our_benchmarks_get_their_official_score(tmp_path, score, archive):
    with tarfile.open(CORPUS / f"{archive}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    known = [entry for entry in json.loads((CORPUS / "expected.json").read_text())["sets"] if entry["round"] == archive]
    ours = [entry for entry in known if entry["benchmark"] in ("resnet", "bert", "llama2_70b_lora")]
    assert ours
    for entry in ours:
        assert score(tmp_path / entry["path"])[1][0]["minutes"] == pytest.approx(entry["expected_minutes"], rel=1e-6)
