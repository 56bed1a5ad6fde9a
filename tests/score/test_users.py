"""Logs that state their own goal."""

import csv
import io

import pytest
from hypothesis import given, settings

from mlperf_train.api import RunLog
from mlperf_train.score import check, read_log
from mlperf_train.score.formats import FORMATS
from mlperf_train.score.pack.known import RecordFilter
from tests.support.helpers import ROOT
from tests.support.made_logs import JSON_VALUES, MAY_2025, findings, write_set, write_submission
from tests.support.own_logs import own_log, own_set, read_made, write_logs

LABEL = "not an MLPerf result"


def test_what_the_writer_logs_passes_and_is_labelled_in_every_format(tmp_path):
    for _ in range(3):
        goal = {"metric": "reward", "target": -1.0, "higher_is_better": True, "runs": 3}
        with RunLog(tmp_path, name="my_model", global_batch_size=64, **goal) as log:
            log.start()
            for step in range(1, 40):
                log.evaluated(step - 40.0, samples=64 * step)
    [result] = check(tmp_path, strict=True)
    assert (result.passed, result.tier, result.mlperf_benchmark, result.division) == (True, "custom", False, None)
    assert result.samples_to_converge == 64 * 39
    for write in FORMATS.values():
        assert LABEL in write([result], True) and "reward" in write([result], True)


@pytest.mark.parametrize(
    ("higher", "target", "last", "passed"),
    [(True, 0, 0, True), (True, 0, -0.1, False), (False, -2, -2.5, True), (False, -2, -1, False), (False, 0, 0, True)],
)
def test_a_success_is_checked_against_the_evaluations(tmp_path, score, higher, target, last, passed):
    status, [result] = score("check", own_set(tmp_path, qualities=[last], higher_is_better=higher, target=target))
    assert (status, result["minutes"], bool(findings(result, "target"))) == (
        (0, 2, False) if passed else (1, None, True)
    )


@pytest.mark.parametrize(
    ("runs", "times", "minutes"),
    [(3, [1, 2], None), (5, [1, 2, 3, 4], None), (1, [1], 3), (None, [1], 3), (2, [1, 2], 4.5), (1, [1, 2, 3, 9], 7.5)],
)
def test_the_log_says_how_many_runs_make_a_score(tmp_path, score, runs, times, minutes):
    assert score(own_set(tmp_path, times, runs=runs))[1][0]["minutes"] == minutes


def test_a_failed_run_is_never_averaged_away(tmp_path, score):
    write_logs(tmp_path, own_log(0, runs=1), own_log(1, [0.5], runs=1, status="aborted"))
    assert score(tmp_path)[1][0]["minutes"] is None


def test_a_loop_that_fails_in_its_first_block_only_counts_as_the_slowest(tmp_path, score):
    failed = own_log(0, [], status="aborted")
    failed.insert(-1, own_log(0).find("block_start"))
    failed.find("run_stop")["time_ms"] += 5
    status, [result] = score("check", write_logs(tmp_path, failed, own_log(1), own_log(2, minutes=2)))
    assert (status, result["minutes"], [each["rule"] for each in result["findings"]]) == (0, 6, ["not-converged"])


def test_a_loop_that_fails_before_its_clock_starts_gets_one_error(tmp_path):
    goal = {"metric": "accuracy", "target": 1, "higher_is_better": True}
    with pytest.raises(MemoryError), RunLog(tmp_path, name="my_model", global_batch_size=64, **goal):
        raise MemoryError
    [failed, error] = check(tmp_path)[0].runs[0].findings
    assert "MemoryError" in failed.message and failed.severity == "warning"
    assert "aborted before its clock started" in error.message and error.severity == "error"


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"target": 0.91}, "quality_target"),
        ({"metric": "f1"}, "scoring.metric"),
        ({"higher_is_better": False}, "scoring.higher_is_better"),
        ({"beta": 2}, "beta"),
        ({"beta": 1, "loss_file": "unknown"}, "loss_file"),
    ],
)
def test_other_goals_or_hyperparameters_share_no_score(tmp_path, score, change, name):
    logs = [own_log(index, beta=1, seed=index) for index in range(3)]
    assert score(write_logs(tmp_path, *logs))[0] == 0
    status, [result] = score(write_logs(tmp_path, *logs, own_log(3, seed=3, **{"beta": 1} | change)))
    assert (status, result["estimate_minutes"]) == (1, None) and name in findings(result, "mixed-runs")[0]["message"]


@pytest.mark.parametrize(
    "change",
    [
        {"scoring": "accuracy"},
        {"metric": ""},
        {"higher_is_better": "yes"},
        {"runs": 0},
        {"runs": True},
        {"target": None},
    ],
)
def test_a_malformed_goal_is_a_finding(tmp_path, score, change):
    status, [result] = score(own_set(tmp_path, **change))
    assert status == 1 and [each["line"] for each in findings(result, "scoring", "error")] in ([5] * 3, [6] * 3)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(value=JSON_VALUES)
def test_no_value_in_a_goal_or_hyperparameter_raises(tmp_path_factory, value):
    fields = ("scoring", "metric", "runs", "target", "model", "devices")
    logs = [own_log(index, **{name: value}) for index, name in enumerate(fields)]
    sets = check(write_logs(tmp_path_factory.getbasetemp() / "goals", *logs), strict=True)
    assert all(write(sets, True) for write in FORMATS.values())


def test_a_scoring_record_changes_nothing_for_mlperfs_names_or_ours(tmp_path, score):
    def easy(log):
        log.add("scoring", {"metric": "loss", "higher_is_better": True, "runs": 1}, MAY_2025)
        log.add("quality_target", 0.5)
        log.set("eval_accuracy", 0.93, -1)

    _, [result] = score(write_set(tmp_path / "official", [10], easy))
    assert (result["required_runs"], result["tier"], len(findings(result, "target"))) == (10, "official", 1)
    for name in ("retinanet", "mask", "resnet_custom"):
        assert score(own_set(tmp_path / name, [1], name=name, runs=1))[0] == 1

    logs = [read_made(path) for path in sorted((ROOT / "logs/examples/bert_mini").glob("result_*"))]
    before = score(write_logs(tmp_path / "mini", *logs))
    for log in logs:
        log.drop("scoring")
    logs[0].add("scoring", {"metric": "MLM accuracy", "higher_is_better": True, "runs": None})
    assert score(write_logs(tmp_path / "mini", *logs)) == before and before[0] == 0


def test_names_and_metrics_stay_text(tmp_path, ask):
    words = "=1+1 <b>x</b> |*y*\x1b[2J\n::error::"
    folder = own_set(tmp_path / "logs", name=words, metric=words, target=0, **{words: words})
    for name in FORMATS:
        out = ask(folder, "--format", name).out
        assert "\x1b" not in out and "\n::error" not in out
    assert not any(
        cell.startswith("=") for row in csv.reader(io.StringIO(ask(folder, "--format", "csv").out)) for cell in row
    )
    row = ask(folder, "--format", "markdown").out.splitlines()[2]
    assert "<b>" not in row and row.replace("\\|", "").count("|") == 9
    assert ask("report", folder, "-o", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "<b>x" not in page and LABEL in page and page.count('class="target"') == 2


def test_compare_names_the_hyperparameters_that_differ(tmp_path, ask):
    a = own_set(tmp_path / "a", name="Net", lr=0.1, depth=2, data="/home/me/a")
    b = own_set(tmp_path / "b", (0.5, 1, 2), name="Net", lr=0.3, depth=2, data="/home/me/b", nesterov=True)
    found = ask("compare", a, b, "--benchmark", "Net", "--json").json
    assert found["speedup"] == 2 and found["warnings"] == [f"{side} is {LABEL}" for side in "AB"]
    assert [tuple(each.values()) for each in found["hyperparameters"]] == [
        ("lr", 0.1, 0.3),
        ("data", "a path or URL", "a path or URL"),
        ("nesterov", None, True),
    ]
    assert "  lr: 0.1 and 0.3\n" in ask("compare", a, b).out
    ask("compare", a, own_set(tmp_path / "c", name="Net", target=0.85)).assert_refused(1, "0.9 and 0.85")
    official = write_set(tmp_path / "d"), write_set(tmp_path / "e", opt_base_learning_rate=5e-4)
    assert "  opt_base_learning_rate: 0.0004 and 0.0005" in ask("compare", *official).out


def test_the_other_commands_do_not_take_it_for_mlperfs(tmp_path, ask):
    folder = own_set(tmp_path / "a", (1, 1, 1), name="llama_lora")
    for options in ([], ["--rehearsal"]):
        ask("pack", folder, "-o", tmp_path / "tree", *options).assert_refused(1, "not an MLPerf benchmark")
    ask("compare", folder, ROOT / "logs/examples/llama_lora_mini").assert_refused(2, "different benchmarks")
    assert "NOT JUDGED" in ask("accept", folder).out
    answer = ask("accept", folder, "--baseline", own_set(tmp_path / "b", (1, 1, 1), name="llama_lora"))
    assert answer.status == 0 and LABEL in answer.out

    clone = tmp_path / "training_results_v5.0"
    write_submission(clone / "acme")
    own_set(clone / "acme/results/box/BERT", name="BERT")
    [rebuilt] = ask("published", "--rebuild", clone, "-o", tmp_path / "table.json", "--json").json["rounds"]
    assert rebuilt["left_out"] == {"acme/results/box/BERT": LABEL}


def test_pack_keeps_the_new_records(tmp_path):
    log = own_log(metric="top-1", opt_base_learning_rate=0.1)
    log.add("checkpoint_saved", 10, pause_seconds=0.5, write_seconds=2)
    whole = read_log(write_logs(tmp_path, log) / "result_0.txt")
    keys = {"scoring", "opt_base_learning_rate", "checkpoint_saved"}
    assert RecordFilter().log(whole).among(keys) == whole.among(keys)
