"""What `check` finds in a run, and how it says so."""

import json

import pytest

from tests.support.made_logs import (
    SCORE,
    SCORE_WITHOUT_THE_FASTEST,
    MadeLog,
    findings,
    lora_log,
    write_set,
    write_submission,
)


def stop_first(log):
    log.insert(log.line("run_start") - 1, log.pop())


@pytest.mark.parametrize(
    ("change", "rule", "at", "message"),
    [
        (lambda log: log.set("lora_rank", 8), "bad-value", "lora_rank", "lora_rank is 8; expected 16"),
        (lambda log: log.set("lora_rank", "16"), "bad-value", "lora_rank", "lora_rank is '16'; expected 16"),
        (lambda log: log.drop("lora_alpha"), "missing-key", None, "there is no lora_alpha record; expected one"),
        (lambda log: log.add("lora_alpha", 1), "repeated-key", "lora_alpha", "is 1 here and 32 on line 17"),
        (stop_first, "clock-order", "run_stop", "run_stop has no run_start before it"),
        (lambda log: log.find("run_stop").update(time_ms=0), "clock-order", "run_stop", "before run_start"),
        (lambda log: log.find("init_start").update(time_ms=0), "init-time", "init_stop", "expected less than 30"),
        (lambda log: log.find("run_stop").pop("metadata"), "missing-metadata", "run_stop", "has no status"),
        (
            lambda log: log.find("eval_accuracy", -1).pop("metadata"),
            "missing-metadata",
            "eval_accuracy",
            "samples_count",
        ),
        (lambda log: log.set("eval_accuracy", None, -1), "bad-quality", "eval_accuracy", "eval_accuracy is null"),
        (lambda log: log.set("eval_accuracy", float("nan"), -1), "bad-quality", "eval_accuracy", "is nan"),
        (
            lambda log: log.set("eval_accuracy", 0.93, -1),
            "target",
            "eval_accuracy",
            "the last is 0.93; expected at most 0.925 and above 0.0",
        ),
        (lambda log: log.extend(lora_log(9, 20)[1:2]), "appended-runs", "init_start", "two runs are appended"),
    ],
)
def test_a_finding_has_its_true_line_its_values_and_its_effect(tmp_path, score, change, rule, at, message):
    change(log := lora_log(10))
    (write_set(tmp_path) / "result_0.txt").write_text("a banner\n\n" + log.text())
    status, [result] = score("check", tmp_path)
    assert (status, result["minutes"], result["runs"][0]["compliant"]) == (1, SCORE_WITHOUT_THE_FASTEST, False)
    [finding] = [finding for finding in findings(result, rule) if message in finding["message"]]
    assert (finding["file"], finding["line"]) == (str(tmp_path / "result_0.txt"), at and log.line(at, -1) + 2)
    assert findings(result, severity="error")[0]["effect"] == "the run counts as the slowest"


@pytest.mark.parametrize("kept", [-1, -10, 20, 19])
def test_a_requeued_run_is_named_as_one(tmp_path, score, kept):
    first = lora_log(10)
    del first[kept:]
    (write_set(tmp_path) / "result_0.txt").write_text(first.text() + lora_log(1, 20).text())
    _, [result] = score(tmp_path)
    assert (result["minutes"], findings(result, "appended-runs")[0]["line"]) == (
        SCORE_WITHOUT_THE_FASTEST,
        len(first) + 2,
    )


def test_ranks_may_repeat_a_value(tmp_path, score):
    status, [result] = score("check", write_set(tmp_path, change=lambda log: log.add("lora_rank", 16)))
    assert (status, result["minutes"], len(findings(result, "repeated-key", "warning"))) == (0, SCORE, 1)


@pytest.mark.parametrize("key", ["submission_division", "submission_benchmark"])
def test_a_logged_name_never_becomes_a_path_or_code(tmp_path, score, key):
    rules = f"- BEGIN:\n    CODE: open({str(tmp_path / 'ran')!r}, 'w')\n"
    for name in ("mine.yaml", "mine_common.yaml"):
        (tmp_path / name).write_text(rules)
    names = ["../" * 30 + str(tmp_path / "mine"), f"'); open({str(tmp_path / 'ran')!r}, 'w'); ('"]
    for name in names:
        assert score("check", write_set(tmp_path / "runs", **{key: name}))[0] == 1
    assert not (tmp_path / "ran").exists()


def test_logged_text_is_never_multiplied(tmp_path, score):
    options = {"submission_benchmark": "llama31_405b", "opt_base_learning_rate": "x" * 900_000}
    _, [result] = score(write_set(tmp_path, [1], **options))
    [finding] = [each for each in findings(result, "bad-value") if "opt_base_learning_rate" in each["message"]]
    assert len(finding["message"]) < 300 and finding["message"].endswith("expected exactly 0.00064 / 1152")


@pytest.mark.parametrize(
    ("options", "rule", "message"),
    [
        ({"lora_alpha": 1}, "fixed-value", "lora_alpha is 1; expected 32"),
        ({"opt_gradient_clip_norm": 9}, "fixed-value", "opt_gradient_clip_norm is 9; expected 0.3"),
        ({"opt_adamw_weight_decay": 0}, "fixed-value", "expected 0.0001"),
        ({"eval_samples": 10}, "evaluation-size", "eval_samples is 10; expected the whole set, 173"),
        ({"cache_clear": False}, "cache-clear", "cache_clear is false; expected true"),
        ({"every": 192}, "cadence", "1728 comes 192 after the one before; expected one every 384"),
        ({"every": 960}, "cadence", "expected one every 384"),
        ({"first": 3072}, "cadence", "the first evaluation is at samples_count 3072; expected 1536"),
    ],
)
def test_strict_adds_the_written_rules(tmp_path, score, options, rule, message):
    assert score("check", write_set(tmp_path, **options))[0] == 0
    status, [result] = score("check", "--strict", tmp_path)
    assert (status, result["minutes"], {finding["rule"] for finding in result["findings"]}) == (1, SCORE, {rule})
    assert message in result["findings"][0]["message"] and result["findings"][0]["line"]


def test_strict_allows_whole_batches_and_leaves_the_open_division_free(tmp_path, score):
    assert score("check", "--strict", write_set(tmp_path, batch=9, first=1548, every=387, samples=4000))[0] == 0
    assert score("check", "--strict", write_set(tmp_path, every=192, lora_alpha=1, submission_division="open"))[0] == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda log: log.set("seed", 101), "seed 101 is also in result_0.txt"),
        (lambda log: log.set("seed", "soon"), "expected a whole number"),
        (lambda log: log.drop("seed"), "no seed record"),
        (lambda log: log.find("seed").update(metadata={}), "no file and lineno"),
    ],
)
def test_the_seed_rule_applies_only_to_the_closed_division(tmp_path, score, change, words):
    status, [result] = score("check", write_set(tmp_path, change=change))
    assert (status, result["minutes"]) == (1, SCORE) and words in findings(result, "seed")[0]["message"]
    assert score("check", write_set(tmp_path, change=change, submission_division="open"))[0] == 0


def test_a_submission_may_waive_a_check(tmp_path, score):
    folder = write_submission(tmp_path, samples=2688, change=lambda log: log.drop("seed"))
    (folder / "package_checker_params").write_text("rcp-bypass\r\n")
    assert [finding["rule"] for finding in findings(score("check", tmp_path)[1][0], severity="error")] == ["seed"]
    (folder.parent / "package_checker_params").write_text("seed-checker-bypass")
    assert score("check", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("system", "words"),
    [({"cooling": None}, "lacks cooling"), ({"status": "onprem"}, "'onprem'"), ({"accelerators_per_node": 8}, "text")],
)
def test_the_system_file_is_checked(tmp_path, score, system, words):
    status, [result] = score("check", write_submission(tmp_path, system))
    [finding] = result["findings"]
    assert (status, result["minutes"], finding["file"]) == (1, SCORE, str(tmp_path / "systems/box.json"))
    assert words in finding["message"] and finding["line"] == (None if "lacks" in words else 1)


def test_the_system_file_decides_the_division(tmp_path, score):
    status, [result] = score("check", write_submission(tmp_path, {"division": "Open"}, samples=2688))
    assert (status, result["division"], len(findings(result, "system-file", "warning"))) == (0, "open", 1)
    for content in ("{", json.dumps([])):
        (tmp_path / "systems/box.json").write_text(content)
        assert {finding["rule"] for finding in score("check", tmp_path)[1][0]["findings"]} == {
            "system-file",
            "convergence",
        }


def test_a_requeue_during_initialisation_is_named(tmp_path, score):
    (write_set(tmp_path) / "result_0.txt").write_text(MadeLog(lora_log(10)[:8]).text() + lora_log(1, 20).text())
    assert findings(score(tmp_path)[1][0], "appended-runs")[0]["line"] == 11


@pytest.mark.parametrize(("key", "shift_ms", "minutes"), [("run_start", 60_000, 10), ("run_stop", 60_000, 11)])
def test_a_repeated_marker_never_shortens_a_run(tmp_path, score, key, shift_ms, minutes):
    def repeat(log):
        log.insert(log.line(key), log.find(key) | {"time_ms": log.find(key)["time_ms"] + shift_ms})

    _, [result] = score(write_set(tmp_path, change=repeat))
    assert result["runs"][0]["minutes"] == minutes and "60.000 s" in findings(result, "clock-order")[0]["message"]


def test_a_clock_that_stops_before_the_training_is_never_fast(tmp_path, score):
    def stop_at_once(log):
        log.insert(log.line("run_start"), log.pop() | {"time_ms": log.find("run_start")["time_ms"] + 1000})
        log.find("block_start", -1)["time_ms"] += 60_000

    status, [result] = score("check", write_set(tmp_path, change=stop_at_once))
    assert (status, result["minutes"]) == (1, SCORE_WITHOUT_THE_FASTEST)


@pytest.mark.parametrize(
    ("options", "minutes", "severity"),
    [({"ruleset": "5.0.0"}, None, "error"), ({"submission_division": "open"}, SCORE, "warning")],
)
def test_a_shared_seed_voids_our_own_runs_and_is_named_in_others(tmp_path, score, options, minutes, severity):
    _, [result] = score(write_set(tmp_path, change=lambda log: log.set("seed", 101), **options))
    assert (result["minutes"], findings(result, "repeated-run")[0]["severity"]) == (minutes, severity)
