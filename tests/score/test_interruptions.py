"""Runs that were killed and resumed. Without the time lost, their figures are those of the unbroken run."""

import random

import pytest

from mlperf_train.score import check
from mlperf_train.score import score as score_sets
from mlperf_train.score.formats import FORMATS
from tests.support.helpers import ROOT
from tests.support.made_logs import MadeLog, findings, paced_log, write_paced
from tests.support.own_logs import MINUTE, interrupted, own_log, own_set, read_made, write_logs

FIGURES = ("init_minutes", "training_minutes", "evaluation_minutes", "samples_to_converge", "samples_per_second")
FIGURES += ("samples_per_second_per_device", "quality")


def killed_once(whole, **options):
    """Save after the first evaluation, and die after the second."""
    return interrupted(whole, (whole.line("eval_stop"), whole.line("eval_stop", 1)), **options)[0]


@pytest.mark.parametrize("name", ["own", "llama31_mini", "bridgetower_mini"])
def test_kills_anywhere_change_only_the_wall_time(tmp_path, name):
    whole = own_log() if name == "own" else read_made(ROOT / "logs/examples" / name / "result_0.txt")
    [expected] = check(write_logs(tmp_path, whole), strict=True)[0].runs
    places = [at for at, record in enumerate(whole, 1) if record["key"] in ("run_start", "block_stop", "eval_stop")]
    chance = random.Random(0)
    for _ in range(25):
        saves = sorted(chance.choices(places[:-1], k=chance.randint(1, 3)))
        kills = [(saved, chance.randrange(saved, whole.line("run_stop"))) for saved in saves]
        log, lost = interrupted(whole, *kills, cause=chance.choice([None, "signal", "error"]))
        [run] = check(write_logs(tmp_path, log), strict=True)[0].runs
        assert (run.status, len(run.interruptions), run.lost_minutes) == ("success", len(kills), pytest.approx(lost))
        assert run.minutes == pytest.approx(expected.minutes + lost)
        assert [getattr(run, each) for each in FIGURES] == pytest.approx([getattr(expected, each) for each in FIGURES])
        [finding] = (each for each in run.findings if (each.rule, each.severity) != ("cache-clear", "warning"))
        assert (finding.rule, finding.severity) == ("interrupted", "warning")
        assert f"with {run.lost_minutes:.3f} min lost" in finding.message
        assert (f"interrupted {len(kills)} times" in finding.message) == (len(kills) > 1)


def test_a_checkpoint_inside_a_block_and_another_number_of_devices(tmp_path):
    whole = own_log(qualities=[0.95], minutes=10, runs=1)
    whole.insert(2, whole[0] | {"key": "devices", "value": {"count": 2}})
    middle = {"time_ms": whole[0]["time_ms"] + 5 * MINUTE, "metadata": {"samples_count": 320}}
    at = whole.line("block_start")
    whole[at:at] = [whole[0] | middle | {"key": key} for key in ("checkpoint_saved", "block_start")]
    log, _ = interrupted(whole, (at + 1, at + 1))
    log.set("devices", {"count": 6}, 1)
    [run] = check(write_logs(tmp_path, log))[0].runs
    assert (run.compliant, run.minutes, run.training_minutes, run.lost_minutes) == (True, 15, 9, 5)
    assert run.samples_per_second_per_device == pytest.approx(640 / 540 / 4)


def test_the_set_has_its_wall_time_and_every_output_says_so(tmp_path, ask, score):
    folder = write_logs(tmp_path / "a", own_log(0), killed_once(own_log(1), cause="signal"), own_log(2, minutes=4))
    status, [result] = score("check", folder)
    assert (status, result["minutes"], result["lost_minutes"], result["interrupted_runs"]) == (0, 9, 6, 1)
    [each] = result["runs"][1]["interruptions"]
    assert (each["step"], each["cause"], each["lost_minutes"], result["lost_share"]) == (10, "signal", 6, 6 / 9)
    assert all("1 of 3 runs interrupted" in write(check(folder), False) for write in FORMATS.values())
    ask("report", folder, "-o", tmp_path / "page.html")
    for text in (ask(folder).out, (tmp_path / "page.html").read_text()):
        assert "interrupted once, 6.000 of 9.000 min wall time lost (66.7%)" in text

    found = ask("compare", folder, own_set(tmp_path / "b", (1, 1, 1)), "--json").json
    ratios = [found[name] for name in ("speedup", "throughput_ratio", "convergence_ratio", "interruption_ratio")]
    assert ratios == pytest.approx([3, 1, 1, 3]) and "A has 1 interrupted run(s)" in found["warnings"][1]


def test_only_the_later_evaluation_counts(tmp_path, score):
    log = killed_once(own_log(runs=1))
    log.set("eval_accuracy", 0.99, 1)
    log.set("eval_accuracy", 0.85, -1)
    assert findings(score(write_logs(tmp_path, log))[1][0], "target", "error")
    assert [score_sets(tmp_path, target=target)[0].minutes for target in (0.5, 0.7, 0.9)] == [1, 8, None]


def test_launches_that_die_early_and_a_torn_record_are_no_faults(tmp_path):
    whole = own_log(runs=1)
    log, header = killed_once(whole), whole[: whole.line("init_stop")]
    at = log.line("cache_clear", 1) - 1
    failed = whole.find("run_stop") | {"metadata": {"status": "aborted", "cause": "error"}}
    text = MadeLog(log[:at]).text() + ':::MLLOG {"time_' + MadeLog([*header[:3], *header, failed, *log[at:]]).text()
    (tmp_path / "result_0.txt").write_text(text)
    [result] = check(tmp_path)
    assert (result.passed, result.minutes, [each.rule for each in result.findings]) == (True, 9, ["interrupted"])
    [run] = check(write_logs(tmp_path, MadeLog([*log[:at], *header])))[0].runs
    assert run.status == "unfinished" and "appended-runs" not in {each.rule for each in run.findings}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda log: log.set("quality_target", 0.1, 1), "quality_target"),
        (lambda log: log.set("lr", 2, 1), "its lr"),
        (lambda log: log.find("run_stop")["metadata"].update(cause="diverged"), "had ended"),
        (lambda log: log.find("run_resume")["metadata"].update(checkpoint_ms="noon"), "no number"),
        (lambda log: log.find("run_resume")["metadata"].update(checkpoint_ms=2**60), "later than"),
        (lambda log: log.drop("run_resume"), "no run_resume"),
    ],
)
def test_an_improper_resumption_does_not_count(tmp_path, score, change, words):
    change(log := killed_once(own_log(runs=1, lr=1), cause="signal"))
    status, [result] = score(write_logs(tmp_path, log))
    assert status == 1 and words in findings(result, "interrupted", "error")[0]["message"]


def without_second_header(log):
    del log[log.line("cache_clear", 1) - 1 : log.line("run_resume")]


def as_if_it_began_at_the_checkpoint(log):
    log.find("run_resume")["key"] = "run_start"
    del log[: log.line("cache_clear", 1) - 1]


@pytest.mark.parametrize(
    "edit",
    [lambda log: None, lambda log: log.drop("run_resume"), without_second_header, as_if_it_began_at_the_checkpoint],
)
def test_it_is_never_an_official_result(tmp_path, ask, score, edit):
    folder, whole = write_paced(tmp_path / "acme", 5), paced_log(5)
    whole.insert(2, whole[0] | {"key": "scoring", "value": {"metric": "loss", "higher_is_better": False}})
    whole.insert(-1, whole[-1] | {"key": "checkpoint_saved", "value": 1})
    whole.find("block_start")["metadata"]["samples_count"] = 0
    assert score("check", write_logs(folder, whole))[0] == 0

    edit(log := killed_once(whole))
    status, [result] = score("check", write_logs(folder, log))
    assert (status, result["minutes"], result["estimate_minutes"]) == (1, None, None)
    assert [each["rule"] for each in result["findings"]] == ["interrupted"]
    ask("pack", folder, "-o", tmp_path / "tree").assert_refused(1, "result_0.txt was interrupted")
    alone = folder / "result_0.txt"
    assert "NOT JUDGED" in ask("accept", alone).out
    ask("compare", alone, folder).assert_refused(1, "no score")
