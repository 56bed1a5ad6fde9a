"""Times, samples and throughput from a log's markers."""

import json

import pytest

from mlperf_train.mllog.reader import parse_log
from mlperf_train.rules.rule_files import targets
from mlperf_train.rules.rulesets import Ruleset
from mlperf_train.rules.samples import Positions, positions_of
from mlperf_train.score.cli import main
from mlperf_train.score.inputs.hardware import accelerators_of
from mlperf_train.score.scoring.breakdown import break_down
from tests.support.made_logs import MAY_2025, MadeLog, paced_log, write_paced, write_set


def parsed(log):
    return parse_log("log", [log.text().encode()])


def timeline(**minutes):
    """Build a log from markers and their minutes. Append digits to a key to repeat it."""
    log = MadeLog()
    for key, minute in minutes.items():
        log.add(key.rstrip("0123456789"), None, MAY_2025 + minute * 60_000, samples_count=600)
    return parsed(log)


def test_a_set_and_each_of_its_runs(tmp_path, score):
    _, [found] = score(write_paced(tmp_path, rate=4))
    run = found["runs"][0]  # 3,072 samples, and five evaluations of 12 seconds.
    times = [run[f"{part}_minutes"] for part in ("init", "training", "evaluation")]
    assert times == pytest.approx([2, 12.8, 1]) and run["minutes"] == pytest.approx(13.8)
    assert (run["samples_to_converge"], run["unknown"]) == (3072, {})
    assert (found["accelerator"], found["accelerators"], found["global_batch_size"]) == ("B200", 8, 8)
    assert (found["samples_per_second"], found["samples_per_second_per_device"]) == pytest.approx((4, 0.5))
    seconds = found["samples_to_converge"] / found["samples_per_second"] + 60 * found["evaluation_minutes"]
    assert seconds / 60 == pytest.approx(found["minutes_unscaled"])


@pytest.mark.parametrize(
    ("markers", "paused"),
    [
        ({"eval_start": 4, "eval_stop": 5, "eval_start2": 8, "eval_stop2": 10}, 3),
        ({"eval_start": 4, "epoch_start": 4.5, "eval_stop": 7}, 0.5),  # It overlaps training.
        ({"eval_start": 20, "eval_stop": 50}, 0),  # Checkpoints are evaluated after run_stop.
        ({"eval_start": 4, "eval_start2": 4.5, "eval_stop": 5, "eval_stop2": 5.5}, 1),  # Two ranks log the markers.
        ({"eval_start": 9}, 1),
    ],
)
def test_only_a_pause_in_the_timed_region_is_evaluation_time(markers, paused):
    found = break_down(timeline(run_start=0, **markers, run_stop=10), Positions("samples_count"), 600, 2)
    assert (found.evaluation_minutes, found.training_minutes) == (paused, 10 - paused)
    assert found.samples_per_second_per_device == pytest.approx(600 / (10 - paused) / 60 / 2)


def test_a_run_that_was_cut_off_has_a_rate_so_far():
    log = timeline(run_start=0, eval_start=5, eval_accuracy=6, eval_stop=6, block_start=6)
    found = break_down(log, Positions("samples_count"), None, 1)
    assert found.samples_per_second == 2 and found.samples_to_converge is None and found.training_minutes is None


def test_what_a_log_cannot_give_is_null_with_a_reason(tmp_path, score, capsys):
    _, [found] = score(write_set(tmp_path))
    lacking = {"training_minutes", "evaluation_minutes", "samples_per_second_per_device"}
    for figures in (found, *found["runs"]):
        assert figures["unknown"].keys() == lacking and all(figures[name] is None for name in lacking)
    main([str(tmp_path), "--breakdown"])
    out = capsys.readouterr().out
    assert "not known (training, evaluation): the log does not mark" in out and "samples/s with evaluation" in out


def test_runs_of_different_batches_have_no_mean(tmp_path, score):
    _, [found] = score(write_set(tmp_path, change=lambda log: log.set("global_batch_size", 16)))
    assert found["samples_per_second"] is None and all(run["samples_per_second"] for run in found["runs"])


@pytest.mark.parametrize(
    ("benchmark", "version", "position", "samples"),
    [
        ("resnet", "4.0.0", 35, 35 * 1_281_167),
        ("gpt3", "4.0.0", 2048 * 600, 600),
        ("unet3d", "2.1.0", 2000, 336_000),
        ("unet3d", "4.0.0", 336_000, 336_000),
        ("dlrm", "2.1.0", 1.5, 4_195_197_692 / 2),
        ("ssd", "4.0.0", 4, 4 * 1_170_301),
        ("stable_diffusion", "3.1.0", 1000, 8000),
        ("minigo", "2.1.0", 40, None),
    ],
)
def test_positions_become_samples(benchmark, version, position, samples):
    assert positions_of(parsed(paced_log(1)), benchmark, Ruleset("training", version)).samples(position) == samples


def test_targets_are_read_from_the_rule_files():
    rules = Ruleset("training", "5.0.0")
    assert targets(rules, "llama2_70b_lora") == {"": 0.925} and targets(rules, "dlrm_dcnv2") == {"": 0.80275}
    assert targets(rules, "stable_diffusion") == {"FID": 90, "CLIP": 0.15}
    assert targets(Ruleset("training", "2.1.0"), "maskrcnn") == {"BBOX": 0.377, "SEGM": 0.339}


@pytest.mark.parametrize("nodes", ["many", "nan", "1e999", -1, [], None, "0"])
def test_an_invalid_node_count_gives_no_accelerator_count(nodes):
    assert accelerators_of(None, {"number_of_nodes": nodes, "accelerators_per_node": "8"}).number is None


def test_the_breakdown_agrees_with_the_throughput_that_a_run_logs(tiny, train):
    result = train("llama31", tiny["llama31"] | {"TARGET": 99}, "--json")
    [run], log = json.loads(result.out)["sets"][0]["runs"], result.log()
    assert run["samples_to_converge"] == 8 and run["unknown"] == {}
    assert run["samples_per_second"] == pytest.approx(log.value("tracked_stats")["throughput"], rel=0.5)
