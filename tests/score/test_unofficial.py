"""The mini and custom tiers, on hand-made logs and on our committed runs."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlperf_train.rules.facts import FACTS
from mlperf_train.score.cli import main
from tests.support.helpers import ROOT
from tests.support.made_logs import JSON_VALUES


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


@pytest.mark.parametrize(
    ("name", "times", "aborted", "expected"),
    [
        ("resnet_mini", [1, 7, 2], (), 2),
        ("resnet_mini", [5, 1, 2, 3, 10], (1,), (3 + 5 + 10) / 3),
        ("resnet_mini", [5, 1, 2, 3, 10], (1, 2), None),
        ("bert_custom", [1, 2, 3, 4, 5, 9, 20], (), (2 + 3 + 4 + 5 + 9) / 5),
    ],
)
def test_olympic_score(tmp_path, score, name, times, aborted, expected):
    status, [result] = score(write_set(tmp_path, times, name, aborted))
    assert (status, result["valid"]) == ((0, True) if expected else (1, False))
    assert result["minutes"] == pytest.approx(expected)
    assert [run["minutes"] for run in result["runs"]] == times


def test_too_few_runs_give_an_estimate_and_no_score(tmp_path, score):
    status, [result] = score(write_set(tmp_path, [1, 3], "bert_mini"))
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


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    key=st.sampled_from(list(records(1, 0))), part=st.sampled_from(["time_ms", "value", "metadata"]), value=JSON_VALUES
)
def test_no_value_in_a_record_raises(tmp_path_factory, key, part, value):
    folder = write_set(tmp_path_factory.getbasetemp() / "odd", [1, 2, 3])
    (odd := records(1, 0))[key][part] = value
    (folder / "result_0.txt").write_text(text(odd))
    assert main(["check", str(folder)]) in (0, 1)


def test_the_committed_runs_pass(score):
    status, sets = score("check", "--strict", ROOT / "logs/examples")
    assert (status, {found["benchmark"] for found in sets}) == (0, {f"{name}_mini" for name in FACTS})


def test_a_missed_target_breaks_no_rule(tmp_path, score):
    status, [result] = score("check", write_set(tmp_path, [1, 2, 3], aborted=[0]))
    assert (status, result["minutes"], [finding["rule"] for finding in result["findings"]]) == (0, 3, ["not-converged"])


def test_strict_requires_the_shipped_target_of_a_mini_run(tmp_path, score):
    status, [result] = score("check", "--strict", write_set(tmp_path, [1, 2, 3]))
    errors = {finding["message"] for finding in result["findings"] if finding["severity"] == "error"}
    assert (status, result["minutes"], errors) == (1, 2, {"quality_target is 0.8; expected 0.97"})
