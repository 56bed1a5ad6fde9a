"""Scores of official sets: run counts, windows, scaling, energy and rulesets."""

import json
import shutil

import pytest

from mlperf_train import score as api
from mlperf_train.score.cli import main
from tests.support.made_logs import (
    MAY_2025,
    SCORE,
    SCORE_WITHOUT_THE_FASTEST,
    TIMES,
    MadeLog,
    findings,
    lora_log,
    write_set,
    write_submission,
)

YEAR = 365 * 86_400_000
REFERENCE_MEAN = 9536 / 3  # The rules' worked example: LoRA at a global batch of 8.


def test_a_clean_set_has_no_finding_even_when_strict(tmp_path, score):
    status, [result] = score("check", "--strict", write_submission(tmp_path))
    assert (status, result["minutes"], result["scaling_factor"], result["findings"]) == (0, SCORE, 1, [])
    assert [(run["minutes"], run["counted"]) for run in result["runs"]] == [(t, 10 < t < 30) for t in TIMES]
    assert result["convergence"]["lowest_mean"] == pytest.approx(2960.63, abs=0.005)


@pytest.mark.parametrize(("change", "verdict"), [(MadeLog.abort, 0), (lambda log: log.drop("run_stop"), 1)])
def test_one_aborted_or_unfinished_run_is_the_slowest(tmp_path, score, change, verdict):
    status, [result] = score(write_set(tmp_path, change=change))
    assert (status, result["minutes"], score("check", tmp_path)[0]) == (0, SCORE_WITHOUT_THE_FASTEST, verdict)
    assert (result["runs"][0]["converged"], result["runs"][0]["compliant"]) == (False, False)
    assert findings(result, "not-converged")[0]["effect"] == "the run counts as the slowest"


def test_an_aborted_run_is_the_slowest_where_no_rule_file_objects(tmp_path, score):
    status, [result] = score(write_set(tmp_path, change=MadeLog.abort, changed=range(10), submission_division="open"))
    assert (status, result["minutes"], all(run["compliant"] for run in result["runs"])) == (1, None, True)


@pytest.mark.parametrize(
    ("change", "changed", "rule", "words"),
    [
        (MadeLog.abort, (2, 5), "failed-runs", ["did not converge: result_2.txt, result_5.txt"]),
        (lambda log: log.drop("run_stop"), (2, 5), "failed-runs", ["result_2.txt, result_5.txt"]),
        (lambda log: log.set("global_batch_size", 16), (4,), "mixed-runs", ["16 in result_4.txt", "8 in result_0.txt"]),
    ],
)
def test_no_score_names_the_cause_and_the_files(tmp_path, score, change, changed, rule, words):
    status, [result] = score(write_set(tmp_path, change=change, changed=changed))
    [finding] = findings(result, rule)
    assert (status, result["minutes"], result["estimate_minutes"]) == (1, None, None)
    assert finding["effect"] == "the set has no score" and all(word in finding["message"] for word in words)


@pytest.mark.parametrize("division", ["closed", "open"])
def test_a_log_copied_twice_gives_no_score(tmp_path, score, division):
    shutil.copy(write_set(tmp_path, submission_division=division) / "result_1.txt", tmp_path / "result_9.txt")
    status, [result] = score(tmp_path)
    assert (status, result["minutes"]) == (1, None)
    assert "result_9.txt is a copy of result_1.txt" in findings(result, "repeated-run")[0]["message"]


def test_more_runs_give_the_median_window_by_launch_time(tmp_path, score):
    # The windows score 1, 1 and 2 minutes above 10; the names sort the other way round.
    times = [10] * 8 + [18, 18, 10, 18]
    for index, minutes in enumerate(times):
        (tmp_path / f"result_{20 - index}.txt").write_text(lora_log(minutes, index).text())
    _, [result] = score(tmp_path)
    assert (result["minutes"], sum(run["counted"] for run in result["runs"])) == (11, 8)


def test_an_invalid_median_window_gives_no_score(tmp_path, score):
    assert score(write_set(tmp_path, [*TIMES, 12, 12], MadeLog.abort, changed=(0, 1)))[0] == 0
    assert score(write_set(tmp_path, [*TIMES, 12, 12], MadeLog.abort, changed=(1, 2)))[0] == 1


def test_fewer_runs_give_a_labelled_estimate(tmp_path, score, capsys):
    status, [result] = score(write_set(tmp_path, [10, 11, 13, 30]))
    assert (status, result["minutes"], result["estimate_minutes"]) == (1, None, 12)
    assert main([str(tmp_path)]) == 1 and "no valid score; estimate: 12.000 min" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "filed", "factor", "rules", "verdict"),
    [
        ({"samples": 3072}, None, REFERENCE_MEAN / 3072, [], 0),
        ({"samples": 3072}, REFERENCE_MEAN / 3072, REFERENCE_MEAN / 3072, [], 0),
        ({"samples": 3072}, 1.5, 1.5, ["scaling"], 0),
        ({"samples": 3072}, 0.5, 0.5, ["scaling"], 1),
        ({"samples": 3072, "submission_division": "open"}, None, 1, [], 0),
        ({"samples": 2688}, None, 1, ["convergence"], 1),
        ({"samples": 2688, "submission_division": "open"}, None, 1, [], 0),
        ({"batch": 256}, None, 1, ["convergence"], 1),
    ],
)
def test_scaling_and_convergence(tmp_path, score, options, filed, factor, rules, verdict):
    write_set(tmp_path, **options)
    if filed:
        (tmp_path / "scaling.json").write_text(json.dumps({"scaling_factor": filed}), encoding="utf-8-sig")
    status, [result] = score("check", tmp_path)
    assert (result["minutes_unscaled"], result["scaling_factor"]) == (SCORE, pytest.approx(factor))
    assert result["minutes"] == pytest.approx(SCORE * factor)
    assert (status, [finding["rule"] for finding in result["findings"]]) == (verdict, rules)


@pytest.mark.parametrize("content", ["", "[1.1]", '{"scaling_factor": "1.1"}', '{"scaling_factor": 0}', "[" * 10**5])
def test_an_unusable_scaling_file_gives_no_score(tmp_path, score, content):
    (write_set(tmp_path) / "scaling.json").write_text(content)
    status, [result] = score(tmp_path)
    assert (status, result["minutes"], [finding["rule"] for finding in result["findings"]]) == (1, None, ["scaling"])


def write_power(folder, index, watts):
    node, switch = MadeLog(), MadeLog()
    node.add("power_measurement_start", None, 0)
    node.add("conversion_eff", 0.5, 0)
    for minute, factor in ((10, 4), (40, 4 / 3)):
        node.add("power_reading", watts * factor, minute * 60_000)
    node.add("power_measurement_stop", None, 40 * 60_000)
    node.add("power_reading", 10**6, 50 * 60_000)
    switch.add("interconnect_power_est", 100)
    (place := folder / f"power/result_{index}").mkdir(parents=True)
    (place / "node_0.txt").write_text(node.text())
    (place / "sw_0.txt").write_text(switch.text())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(path.read_text()[:-20]),
        lambda path: path.write_text("".join(path.read_text().splitlines(keepends=True)[:3])),
        lambda path: path.write_text(path.read_text().replace("3600", "null", 1)),
    ],
)
def test_energy_is_that_of_the_counted_runs_if_all_are_measured(tmp_path, score, damage):
    write_set(tmp_path)
    for index in range(10):
        write_power(tmp_path, index, watts=900 if 0 < index < 9 else 5)
    _, [result] = score(tmp_path)
    assert result["energy_joules"] == pytest.approx(1000 * SCORE * 60)
    damage(tmp_path / "power/result_5/node_0.txt")
    _, [result] = score(tmp_path)
    assert (result["minutes"], result["energy_joules"]) == (SCORE, None)
    assert findings(result, "power")[-1]["effect"] == "the set has no energy figure"


@pytest.mark.parametrize(
    ("folder", "options", "flags", "ruleset", "reason"),
    [
        ("runs", {}, [], "5.0.0", "the date of the runs, 2025-05-01"),
        ("runs", {"date": MAY_2025 - YEAR}, [], "4.0.0", "the date of the runs"),
        ("runs", {"date": 0}, [], "4.0.0", "the date of the runs, 1970-01-01"),
        ("pytorch_v5.1/runs", {}, [], "5.0.0", "the date of the runs"),
        ("mlperf_v3.1_container", {}, [], "5.0.0", "the date of the runs"),
        ("my_results_5.1", {}, [], "5.1.0", "in the path"),
        ("v5.1/runs", {}, [], "5.1.0", "'v5.1' in the path"),
        ("training_results_v4.1-main/runs", {}, [], "4.1.0", "in the path"),
        ("v5.1/runs", {"ruleset": "4.1.0"}, [], "4.1.0", "as the logs record"),
        ("v5.1/runs", {"ruleset": "4.1.0"}, ["--ruleset", "v4.0"], "4.0.0", "as asked"),
    ],
)
def test_the_ruleset_is_inferred(tmp_path, score, folder, options, flags, ruleset, reason):
    status, [result] = score(write_set(tmp_path / folder, **options), *flags)
    assert (status, result["ruleset"]) == (0, ruleset) and reason in result["ruleset_reason"]


def test_an_earlier_ruleset_is_suggested_for_old_code_run_later(tmp_path, score):
    status, [result] = score(write_set(tmp_path, date=MAY_2025 + 2 * YEAR))
    assert (status, result["ruleset"]) == (1, "6.1.0")
    assert "--ruleset 6.0.0" in findings(result, "ruleset")[0]["message"]


@pytest.mark.parametrize(
    ("options", "flags", "words"),
    [
        ({}, ["--ruleset", "2.1"], "ruleset 2.1.0 (as asked) lacks llama2_70b_lora"),
        ({"ruleset": "99.0.0"}, [], "ruleset 99.0.0 (as the logs record) lacks"),
        ({"submission_benchmark": "resnet_tiny"}, [], "'resnet_tiny'"),
    ],
)
def test_a_benchmark_that_the_ruleset_lacks_gets_one_finding(tmp_path, score, options, flags, words):
    status, [result] = score(write_set(tmp_path, **options), *flags)
    [finding] = result["findings"]
    assert (status, finding["rule"]) == (1, "benchmark") and words in finding["message"]


def test_an_unknown_ruleset_is_wrong_usage(tmp_path, capsys):
    assert main([str(write_set(tmp_path)), "--ruleset", "../5.0"]) == 2 and "5.1.0" in capsys.readouterr().err


def test_the_python_api(tmp_path):
    [result] = api.score(str(write_set(tmp_path, lora_alpha=16)))
    assert (result.minutes, result.passed, result.runs[0].file) == (SCORE, True, tmp_path / "result_0.txt")
    [result] = api.check(tmp_path, strict=True, ruleset="5.1")
    assert (result.ruleset, result.passed, result.findings[0].rule) == ("5.1.0", False, "fixed-value")
    assert api.read_log(str(tmp_path / "result_1.txt")).value("seed") == 101
    with pytest.raises(api.InputError, match="does not exist"):
        api.score(tmp_path / "nowhere")


def test_minigo_of_the_first_round_is_timed_by_its_saved_model(tmp_path, score):
    for index, minutes in enumerate(TIMES):
        records = {"submission_benchmark": ("minigo", {}), "run_start": (None, {})}
        records["eval_result"] = (None, {"timestamp": minutes * 60})
        fields = {key: json.dumps({"value": value, "metadata": metadata}) for key, (value, metadata) in records.items()}
        lines = (f":::MLL {1_560_000_000 + index}.5 {key}: {text}\n" for key, text in fields.items())
        (tmp_path / f"result_{index}.txt").write_text("".join(lines))
    status, [result] = score(tmp_path)
    assert (status, result["ruleset"], result["minutes"], score("check", tmp_path)[0]) == (0, "0.6.0", SCORE, 1)


def test_mixed_divisions_score_and_fail_the_check(tmp_path, score):
    status, [result] = score("check", write_set(tmp_path, change=lambda log: log.set("submission_division", "open")))
    assert (status, result["minutes"], result["division"], len(findings(result, "mixed-runs"))) == (
        1,
        SCORE,
        "closed",
        1,
    )
