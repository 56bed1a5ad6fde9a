"""Runs that differ in model, data, hyperparameters, target, precision or system are never averaged."""

import json
import re
import shutil

import pytest

from mlperf_train.mllog.reader import read_log
from mlperf_train.score.sets import score_so_far
from mlperf_train.score.text import as_text
from tests.support.helpers import ROOT
from tests.support.made_logs import SCORE, TIMES, findings, lora_log, write_paced, write_set, write_submission

EXAMPLES = ROOT / "logs/examples"
B200 = {"name": "NVIDIA B200", "count": 8, "memory_gib": 178}
HOST = {"nodes": 1, "processor": "Xeon", "memory_gib": 2015, "operating_system": "Ubuntu, kernel 6.8.0-1"}


def with_one_other(folder, key, usual, other):
    return write_set(folder, change=lambda log: log.set(key, other), changed=(4,), **{key: usual})


@pytest.mark.parametrize(
    ("key", "usual", "other"),
    [
        ("opt_base_learning_rate", 4e-4, 5e-4),
        ("opt_learning_rate_training_steps", 10**7, 10**7 + 1),
        ("lora_dropout", 0.1, 0),
        ("gradient_accumulation_steps", 1, 2),
        ("moe_aux_loss_coeff", 0.01, 0.02),
        ("num_recycling_iters", 3, 1),
        ("train_samples", 3901, 1000),
        ("dataset", "govreport", "c4"),
        ("num_layers", 80, 40),
        ("tensor_parallelism", 1, 4),
        ("lowest_numerical_precision_in_linear", "fp8", "bfloat16"),
        ("submission_platform", "1xDGXH100", "1xDGXB200"),
        ("submission_platform", "1xSUBMISSION_PLATFORM_PLACEHOLDER", "2xSUBMISSION_PLATFORM_PLACEHOLDER"),
        ("devices", B200, B200 | {"name": "NVIDIA H100"}),
        ("devices", B200, B200 | {"memory_gib": 80}),
        ("host", HOST, HOST | {"nodes": 2}),
        ("starting_weights", "1e10000000000000", "2e10000000000000"),
    ],
)
def test_runs_that_differ_have_no_score(tmp_path, score, key, usual, other):
    status, [result] = score(with_one_other(tmp_path, key, usual, other))
    [finding] = findings(result, "mixed-runs")
    assert (status, result["minutes"], result["estimate_minutes"], result["samples_per_second"]) == (1, *[None] * 3)
    assert key in finding["message"] and finding["file"].endswith("result_4.txt")


@pytest.mark.parametrize(
    ("key", "usual", "other"),
    [
        ("opt_base_learning_rate", 4e-4, 0.00039999998989515007),
        ("lora_dropout", 0.1, "0.1"),
        ("submission_org", "acme", "SUBMISSION_ORG_PLACEHOLDER"),
        ("submission_platform", "2xDGXH100", "2xSUBMISSION_PLATFORM_PLACEHOLDER"),
        ("hostname", "node1", "node2"),
        ("dataset_path", "/scratch/1", "/scratch/2"),
        ("host", HOST, HOST | {"memory_gib": 2012, "operating_system": "Ubuntu, kernel 6.8.0-2"}),
        ("devices", B200, B200 | {"memory_gib": 179}),
    ],
)
def test_incidental_differences_keep_the_score(tmp_path, score, key, usual, other):
    status, [result] = score(with_one_other(tmp_path, key, usual, other))
    assert (status, result["minutes"], result["findings"]) == (0, SCORE, [])


@pytest.mark.parametrize(("later", "minutes", "severity"), [(0, SCORE, "warning"), (1, None, "error")])
def test_a_published_mixture_keeps_its_score(tmp_path, score, later, minutes, severity):
    """The start times add up to those of v5.1/University-of-Florida/results/hpg.dgxb200x8.n8/rgat."""
    for index, taken in enumerate(TIMES):
        date = 1_759_800_000_000 + (29_473_655 + later) * (index == 9)
        log = lora_log(taken, index, date=date, opt_base_learning_rate=4e-4 if index < 7 else 5e-4)
        (tmp_path / f"result_{index}.txt").write_text(log.text())
    _, [result] = score(tmp_path, "--ruleset", "5.0")
    assert result["minutes_unscaled"] == minutes
    assert [finding["severity"] for finding in findings(result, "mixed-runs")] == [severity]


@pytest.mark.parametrize(
    ("unverified", "listing", "minutes"), [("names", "names", SCORE), ("other names", "names", None)]
)
def test_verified_data_is_compared_with_unverified(tmp_path, score, unverified, listing, minutes):
    def fingerprint(log):
        verified = log.find("seed")["value"] > 100
        log.add("data_fingerprint", "content" if verified else unverified, verified=verified, listing=listing)

    assert score(write_set(tmp_path, change=fingerprint, changed=range(10)))[1][0]["minutes"] == minutes


@pytest.mark.parametrize(
    ("name", "setting", "valid"),
    [
        ("llama31", "HIDDEN_SIZE=128", False),
        ("resnet", "FLIP=1", False),
        ("bert", "MODEL=/private/bert", False),
        ("bridgetower", "DROPOUT=0.3", False),
        ("llama31", "DATADIR=/a/copy", True),
        ("bert", "CLEAR_CACHES=1", True),
    ],
)
def test_logs_without_settings_are_compared_by_their_configs(tmp_path, score, name, setting, valid):
    config = shutil.copytree(EXAMPLES / f"{name}_mini", tmp_path / "runs") / "config_1.sh"
    config.write_text(re.sub(f"export {setting.split('=')[0]}=.*", f"export {setting}", config.read_text()))
    _, [result] = score(config.parent)
    assert result["valid"] is valid and "private" not in json.dumps(result)


def test_no_command_averages_runs_that_differ(ask, tmp_path):
    good = write_paced(tmp_path / "good", 4)
    for name, options in (("known", {}), ("unknown", {"submission_benchmark": "my_net"})):
        mixed = write_paced(tmp_path / name, 4, runs=3, **options)
        shutil.copy(write_paced(tmp_path / f"{name}2", 8, lora_alpha=64, **options) / "result_5.txt", mixed)
        ask("compare", mixed, mixed).assert_refused(1, "no score and no estimate")
        assert "differ in lora_alpha" in ask("accept", mixed, "--baseline", good).out
    mixed = with_one_other(tmp_path / "runs", "opt_base_learning_rate", 4e-4, 8e-4)
    ask("pack", mixed, "-o", tmp_path / "acme").assert_refused(1, "differ in opt_base_learning_rate")


def test_a_baseline_is_of_one_kind_and_of_the_same_model(ask, tmp_path):
    def verdict(**options):
        own = write_paced(tmp_path / "own" / str(len(list(tmp_path.glob("own/*")))), 4, runs=1, **options)
        return ask("accept", own, "--baseline", tmp_path / "baseline", "--json").json["sets"][0]

    write_paced(tmp_path / "baseline/a", 4, runs=1, model={"layers": 80})
    write_paced(tmp_path / "baseline/b", 8, runs=1, model={"layers": 80}, batch=16)
    write_paced(tmp_path / "baseline/c", 80, runs=1, model={"layers": 4})
    assert verdict(model={"layers": 80})["ratio"] == 1
    assert "differ in global_batch_size; name one" in verdict(model={"layers": 80}, batch=32)["reason"]
    assert "another model: it differs in model.layers" in verdict(model={"layers": 40})["reason"]


def test_our_logs_state_what_tells_runs_apart(tiny, train, score, tmp_path):
    from safetensors.torch import load_file, save_file

    def run(name, seed, **changes):
        log = train("llama_lora", tiny["llama_lora"] | {"SEED": seed, "MAX_STEPS": 1} | changes).log()
        return shutil.copy(log.path, tmp_path / f"{name}.txt")  # The resolved config is left behind.

    def mixture(*logs):
        return " ".join(finding["message"] for finding in findings(score(*logs)[1][0], "mixed-runs"))

    first, moved = run("first", 1), shutil.copytree(tiny["llama_lora"]["MODEL"], tmp_path / "model")
    assert mixture(first, run("like", 2, MODEL=moved, WARMUP_TRAIN_STEPS=1)) == ""
    file = max(moved.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    next(iter(tensors.values())).view(-1)[-1] += 1
    save_file(tensors, file)
    other = run("other", 3, MODEL=moved, LORA_DROPOUT=0.25, OVERWRITTEN_NUM_LAYERS=1)
    assert all(name in mixture(first, other) for name in ("starting_weights", "LORA_DROPOUT", "model.layers"))
    assert read_log(other).value("settings")["LORA_DROPOUT"] == 0.25 and str(tmp_path) not in other.read_text()


def test_too_few_runs_are_a_note_after_training_and_an_error_of_the_scorer(score):
    text = as_text(score_so_far(log := EXAMPLES / "bert_mini/result_0.txt"))
    assert "  note: a score needs 3 runs, and there is 1\n  no score yet; estimate: " in text and "error" not in text
    status, [result] = score(log)
    assert (status, findings(result, "run-count")[0]["severity"]) == (1, "error")


@pytest.mark.parametrize(
    ("records", "options", "passed"),
    [
        (1, {}, False),
        (3, {}, False),
        (4, {}, True),
        (2, {"host": {"nodes": 2}}, True),
        (1, {"software": {"mlperf_train": "0.1.0"}}, True),
        (2, {"software": {"mlperf_train": "0.1.0"}}, False),
    ],
)
def test_strict_requires_a_cache_clear_for_each_node(tmp_path, score, records, options, passed):
    def clear(log):
        for node in range(1, records):
            log.add("cache_clear", True, node=node)

    write_submission(tmp_path, {"number_of_nodes": "4"}, change=clear, changed=range(10), **options)
    _, [result] = score("check", "--strict", tmp_path)
    assert (result["passed"], result["minutes"], score("check", tmp_path)[0]) == (passed, SCORE, 0)
    assert len(findings(result, "cache-clear")) == (0 if passed else 10)
