"""MLPERF_RULESET. tests/benchmarks/test_official_format.py gives the log of each round to MLCommons' checker."""

import json

import pytest
from mlperf_logging.benchmark_meta import get_allowed_benchmarks
from mlperf_logging.rcp_checker.rcp_checker import RCP_Checker

from mlperf_train.benchmarks.llama31.schedule import schedule_of
from mlperf_train.cli import main
from mlperf_train.rules.facts import FACTS, facts_of
from mlperf_train.rules.rounds import chosen_round, rounds_for
from tests.support.helpers import flags, settings_of


@pytest.fixture
def plan(capsys):
    def run(name, **settings):
        main(["plan", name, *flags(settings), "--json"])
        answer = json.loads(capsys.readouterr().out)
        return answer, {each["rule"]: each["message"] for each in answer["findings"]}

    return run


@pytest.mark.parametrize("text", ["5.1", "v5.1", "5.1.0", "V5.1.0"])
def test_the_usual_spellings(text):
    assert chosen_round(FACTS["llama31"], text) == "5.1.0"


@pytest.mark.parametrize("name", ["resnet", "bert", "llama2_70b_lora", "llama31_8b", "llama31_405b"])
def test_the_default_is_one_of_the_choices(name):
    assert chosen_round(facts_of(name), "") in rounds_for(facts_of(name))


@pytest.mark.parametrize(
    ("family", "text", "words"),
    [
        ("bert", "5.1", "a round without bert. Choose from 4.0.0, 4.1.0, 5.0.0"),
        ("llama31", "v5.0", "a round without llama31_8b"),
        ("resnet", "2.1", "older rules"),
        ("llama_lora", "latest", "not a round"),
        ("bridgetower", "5.0", "not an MLPerf benchmark"),
    ],
)
def test_an_impossible_round_is_refused_before_the_clock(train, family, text, words):
    train(f"{family}/mini", {"MLPERF_RULESET": text}).assert_refused(f"MLPERF_RULESET={text}", words)


def test_the_round_is_judged_for_the_models_size(train):
    train("llama31/GB200x512_405b", {"MLPERF_RULESET": "6.1"}).assert_refused("without llama31_405b")


def test_every_benchmark_of_round_5_0_can_be_logged_for_it():
    names = ["bert", "dlrm_dcnv2", "llama2_70b_lora", "llama31_405b", "retinanet", "rgat", "stable_diffusion"]
    assert sorted(get_allowed_benchmarks("training", "5.0.0")) == names
    assert {chosen_round(facts_of(name), "5.0") for name in names} == {"5.0.0"}


@pytest.mark.parametrize(("version", "first", "sixth"), [("5.0", 46_592, 279_552), ("5.1", 282_240, 376_320)])
def test_405b_evaluates_on_the_cadence_of_its_round(version, first, sixth):
    """NVIDIA's v5.0 entry on 512 GB200 has this batch, and converges at its sixth evaluation."""
    schedule = schedule_of(settings_of("llama31/GB200x512_405b", {"MLPERF_RULESET": version}), 896)
    assert [896 * (schedule.first_evaluation + later * schedule.interval) for later in (0, 5)] == [first, sixth]


@pytest.mark.parametrize("version", ["5.1.0", "6.1.0"])
def test_plan_expects_the_convergence_of_the_chosen_round(plan, version):
    answer, findings = plan("llama31/DGXB200_8b", MLPERF_RULESET=version, MINIBS=4)
    theirs = RCP_Checker("training", version, "llama31_8b", False)
    theirs.compute_rcp_stats()
    [point] = (each for each in theirs.pruned_rcp_data.values() if each["BS"] == 32)
    assert answer["samples_to_converge"] == round(point["RCP Mean"]) and "closed-division" not in findings
    assert version in answer["methods"]["samples_to_converge"]


def test_plan_warns_of_open_runs_that_the_rounds_checker_would_reject(plan):
    """The open division's rule file for this model wants a loss below 1."""
    assert "5.1.0 gives" in plan("llama31/DGXB200_8b", MIN_LR=0, MLPERF_RULESET="5.1")[1]["open-division"]
    answer, findings = plan("resnet/DGXH100", MOM=0.8)
    assert answer["division"] == "open" and "open-division" not in findings
