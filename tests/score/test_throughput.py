"""Scores of a benchmark without a target, from synthetic logs with known times."""

import csv
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlperf_train.score.cli import main
from mlperf_train.score.formats import FORMATS
from tests.support.made_logs import JSON_VALUES

BATCH, DEVICES = 384, 8


def records(step_ms=500, name="bridgetower", block_ends=(3, 25, 50), start=1_700_000_000_000):
    """The first three steps and each evaluation take a minute, and 250 ms of logging come before a later block."""
    values = {"cache_clear": True, "init_start": None, "submission_benchmark": name, "submission_division": "open"}
    values |= {"seed": 42, "planned_steps": block_ends[-1], "global_batch_size": BATCH, "devices": {"count": DEVICES}}
    values |= {"train_samples": 9600, "eval_samples": 531, "data_loader": {"workers": 2, "decoder": "host"}}
    found, now, step = [], start, 0

    def add(key, value=None, **metadata):
        found.append({"key": key, "time_ms": now, "value": value, "metadata": metadata})

    for key, value in (values | {"init_stop": None, "run_start": None}).items():
        add(key, value)
    for end in block_ends:
        now += 250 * (step > 3)
        add("block_start", samples_count=step * BATCH)
        took = (end - step) * step_ms if step else 60_000
        now += took
        add("tracked_stats", {"throughput": (end - step) * BATCH / took * 1000})
        step = end
        add("block_stop", samples_count=step * BATCH)
        if end > 3 or end == block_ends[-1]:
            add("eval_start", samples_count=step * BATCH)
            now += 60_000
            add("eval_accuracy", end / 100, samples_count=step * BATCH)
            add("eval_stop", samples_count=step * BATCH)
    add("run_stop", status="success", samples_count=step * BATCH)
    return found


def write(folder, *runs):
    for index, found in enumerate(runs):
        (folder / f"result_{index}.txt").write_text("".join(f":::MLLOG {json.dumps(record)}\n" for record in found))
    return folder


def last(found, key):
    return next(record for record in reversed(found) if record["key"] == key)


def rate(step_ms):
    return (50 * BATCH - 3 * BATCH) / (47 * step_ms + 250) * 1000


def test_one_run_scores_without_its_first_steps_and_evaluations(tmp_path, score):
    found = records()
    last(found, "tracked_stats")["value"]["throughput"] = 10**6  # The score ignores self-reported throughput.
    status, [result] = score("check", "--strict", write(tmp_path, found))
    assert (status, result["findings"], result["mlperf_benchmark"], result["ruleset"]) == (0, [], False, None)
    for scored in (result, result["runs"][0]):
        figures = [scored[name] for name in ("samples_per_second", "samples_per_second_per_device", "quality")]
        assert figures == pytest.approx([rate(500), rate(500) / DEVICES, 0.5])


def test_a_set_is_the_mean_of_its_good_runs(tmp_path, score):
    aborted = records(100)[:-8]
    aborted.append({**aborted[-1], "key": "run_stop", "metadata": {"status": "aborted", "reason": "SIGTERM"}})
    status, [result] = score("check", write(tmp_path, records(400), aborted, records(600)))
    assert (status, [run["counted"] for run in result["runs"]]) == (0, [True, False, True])
    assert result["samples_per_second"] == pytest.approx((rate(400) + rate(600)) / 2)
    assert [(each["rule"], each["effect"]) for each in result["findings"]] == [("not-converged", "the run is left out")]


def test_runs_with_different_loaders_are_not_averaged(tmp_path, score):
    last(other := records(400), "data_loader")["value"]["decoder"] = "device"
    status, [result] = score(write(tmp_path, records(), other))
    assert (status, result["samples_per_second"], result["findings"][0]["rule"]) == (1, None, "mixed-runs")
    assert [run["samples_per_second"] for run in result["runs"]] == pytest.approx([rate(500), rate(400)])


@pytest.mark.parametrize("steps", [1, 3])
def test_a_run_of_three_steps_or_fewer_says_why_it_has_no_figure(tmp_path, score, steps):
    status, [result] = score(write(tmp_path, records(block_ends=[steps])))
    [run] = result["runs"]
    assert (status, run["compliant"], run["samples_per_second"], run["quality"]) == (1, True, None, steps / 100)
    assert f"the run has {steps} step(s), and its first 3 are not counted" in result["findings"][0]["message"]


@pytest.mark.parametrize("name", ["bridgetower", "bridgetower_mini", "bridgetower_custom"])
@pytest.mark.parametrize("form", sorted(FORMATS.keys() - {"json", "csv"}))
def test_every_format_has_the_figures_and_the_label(tmp_path, capsys, form, name):
    assert main([str(write(tmp_path, records(400, name), records(600, name))), "--format", form]) == 0
    out = capsys.readouterr().out
    for total in (rate(400), rate(600), (rate(400) + rate(600)) / 2):
        assert f"{total:.1f} samples/s, {total / DEVICES:.1f} per device, retrieval accuracy 0.5000" in out
    assert "not an MLPerf benchmark" in out and "time to train" not in out and "scaling factor" not in out


def test_csv_has_them_too_and_torch_is_not_needed(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from mlperf_train.score.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, write(tmp_path, records()), "--format", "csv"]
    [row] = csv.DictReader(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines())
    assert (float(row["samples_per_second"]), row["mlperf_benchmark"]) == (pytest.approx(rate(500)), "false")
    assert row["run_figures"].startswith(f"result_0.txt: {rate(500):.1f} samples/s")


def shift(found, key, milliseconds):
    last(found, key)["time_ms"] += milliseconds


def freeze(found):
    for record in found[:-1]:
        record["time_ms"] = found[0]["time_ms"]


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda found: last(found, "block_stop")["metadata"].update(samples_count=500 * BATCH), "throughput"),
        (lambda found: last(found, "block_start")["metadata"].update(samples_count=0), "throughput"),
        (lambda found: last(found, "block_stop")["metadata"].clear(), "throughput"),
        (lambda found: last(found, "planned_steps").update(value=125), "throughput"),
        (lambda found: last(found, "global_batch_size").update(value=5 * BATCH), "throughput"),
        (lambda found: shift(found, "block_stop", -5000), "throughput"),
        (lambda found: shift(found, "block_start", -5000), "clock-order"),
        (lambda found: shift(found, "eval_start", -5000), "clock-order"),
        (lambda found: found.remove(last(found, "eval_stop")), "clock-order"),
        (lambda found: found.append(last(found, "block_start")), "clock-order"),
        (freeze, "clock-order"),
        (lambda found: last(found, "eval_accuracy").update(value=1.5), "bad-quality"),
        (lambda found: last(found, "devices").update(value={"count": 0}), "bad-value"),
        (lambda found: last(found, "seed").update(key="quality_target"), "bad-value"),
        (lambda found: found.remove(last(found, "planned_steps")), "missing-key"),
        (lambda found: found.__setitem__(slice(None), records(block_ends=(25, 50))), "missing-key"),
    ],
)
def test_an_impossible_log_fails(tmp_path, score, change, rule):
    change(found := records())
    status, [result] = score("check", "--strict", write(tmp_path, found))
    assert status == 1 and rule in {each["rule"] for each in result["findings"] if each["severity"] == "error"}


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(records()) - 1), st.sampled_from(["time_ms", "value", "metadata", "count"]), JSON_VALUES)
def test_no_value_in_a_record_raises(tmp_path_factory, index, part, value):
    found = records()
    found[index] |= (
        {"metadata": found[index]["metadata"] | {"samples_count": value}} if part == "count" else {part: value}
    )
    (folder := tmp_path_factory.getbasetemp() / "odd throughput").mkdir(exist_ok=True)
    assert main(["check", "--strict", str(write(folder, found))]) in (0, 1)
