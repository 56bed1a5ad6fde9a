"""Any benchmark can run without a target, and is then scored by its throughput."""

import json
from dataclasses import replace

import pytest

from mlperf_train.rules import facts


@pytest.fixture
def untargeted(tiny, monkeypatch):
    """ResNet, with a row of facts that has no ruleset and no targets. An epoch has two steps."""
    row = replace(facts.FACTS["resnet"], ruleset=None, target=None, mini_target=None)
    monkeypatch.setattr(facts, "_ROWS", (row,))
    monkeypatch.setitem(facts.FACTS, "resnet", row)
    return tiny["resnet"] | {"TARGET": ""}


def test_a_run_goes_to_its_last_step_and_is_scored_from_the_fourth(untargeted, train, score):
    result = train("resnet", untargeted | {"NUMEPOCHS": 3})
    log = result.log()
    assert (result.status, log.records[-1].metadata["status"], log.first("quality_target")) == (0, "success", None)
    starts, stops, evaluations = (log.all(key) for key in ("block_start", "block_stop", "eval_accuracy"))
    assert [start.metadata["samples_count"] for start in starts] == [0, 32, 48, 64]
    assert [evaluation.metadata["samples_count"] for evaluation in evaluations] == [32, 64, 96]
    pause = log.all("eval_stop")[1].time_ms - log.all("eval_start")[1].time_ms
    status, [scored] = score("check", "--strict", result.logdir)
    assert (status, scored["quality"]) == (0, evaluations[-1].value)
    assert scored["samples_per_second"] == pytest.approx(48_000 / (stops[-1].time_ms - starts[2].time_ms - pause))
    assert "(not an MLPerf benchmark): train for 6 steps" in result.err and "target" not in result.err


def test_a_short_run_succeeds_and_says_why_it_has_no_throughput(untargeted, train):
    result = train("resnet", untargeted | {"NUMEPOCHS": 1})
    assert result.status == 0 and "the run has 3 step(s), and its first 3 are not counted" in result.out


def test_a_target_is_refused(untargeted, train):
    train("resnet", untargeted | {"TARGET": 0.5}).assert_refused("TARGET=0.5", "has no target")


def test_prepare_takes_any_number_of_samples_and_plan_times_the_whole_schedule(untargeted, train):
    assert train("resnet", untargeted, command="prepare").status == 0
    planned = train("resnet", {"NUMEPOCHS": 2, "BATCHSIZE": 1000}, "--throughput", 1000, "--json", command="plan")
    forecast = json.loads(planned.out)
    assert (planned.status, forecast["benchmark"], forecast["division"]) == (0, "resnet", None)
    assert (forecast["samples_to_converge"], forecast["minutes"]) == (None, round(2 * 1281 / 60, 2))
