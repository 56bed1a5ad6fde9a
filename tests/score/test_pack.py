"""Check the output of `mlperf-score pack` with MLCommons' package checker."""

import gzip
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from msgspec.structs import astuple

from mlperf_train.commands.outputs import claim_run_files
from mlperf_train.config.load import load_config
from mlperf_train.rules.systems import REQUIRED_FIELDS
from mlperf_train.score import read_log
from tests.support.helpers import ROOT, package_checker, settings_of
from tests.support.made_logs import (
    B200,
    SCORE,
    SCORE_WITHOUT_THE_FASTEST,
    MadeLog,
    paced_log,
    write_paced,
    write_set,
    write_submission,
)
from tests.support.trees import SECRET, add_code, contents, fill_in, leaks

SET = "results/box/llama2_70b_lora"
OUR_KEYS = ("host", "devices", "software", "model", "starting_weights", "schedule", "settings", "data_fingerprint")
OUR_KEYS += ("source_digest",)


def test_the_rules_choose_the_runs_from_several_jobs(ask, score, tmp_path):
    whole = write_paced(tmp_path / "whole", 4, runs=13)
    for index, path in enumerate(sorted(whole.iterdir())):
        (job := tmp_path / f"jobs/{index % 3}").mkdir(parents=True, exist_ok=True)
        (job / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    before, out = contents(tmp_path / "jobs"), tmp_path / "new/acme"
    [packed] = ask(
        "pack", tmp_path / "jobs", "-o", out, "--system", tmp_path / "whole/systems/box.json", "--json"
    ).json["sets"]
    assert sorted(path.name for path in (out / SET).iterdir()) == [
        *(f"result_{i}.txt" for i in range(10)),
        "scaling.json",
    ]
    seeds = sorted(read_log(path).value("seed") for path in (out / SET).glob("result_*"))
    assert seeds == list(range(seeds[0], seeds[0] + 10)) and len(packed["left_out"]) == 3
    assert packed["minutes"] == score(whole)[1][0]["minutes"] == score("check", out)[1][0]["minutes"]
    assert contents(tmp_path / "jobs") == before and "NO ERRORS" in package_checker(out, "5.0.0")


def test_the_factor_that_we_file_is_the_one_that_the_checker_files(ask, tmp_path):
    assert ask("pack", write_set(tmp_path / "runs", samples=3072), "-o", tmp_path / "acme").status == 0
    path = tmp_path / "acme" / SET / "scaling.json"
    ours = json.loads(path.read_text())["scaling_factor"]
    path.unlink()
    assert "NO ERRORS" in package_checker(tmp_path / "acme", "5.0.0")
    assert ours > 1 and ours == pytest.approx(json.loads(path.read_text())["scaling_factor"])


@pytest.fixture
def ours(tiny, train, tmp_path, monkeypatch):
    """Return a folder of official runs, with the records and the configs that a real run writes."""
    monkeypatch.setenv("HF_TOKEN", SECRET)
    real, folder = train("llama31", tiny["llama31"]).log(), tmp_path / "runs"
    folder.mkdir()
    for index in range(10):
        places = {"DATADIR": f"/my '{SECRET}'", "MODEL": f"https://me:{SECRET}@example.invalid/llama"}
        places |= {"MLPERF_RULESET": "v5.1", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        files = claim_run_files(folder, settings_of("llama_lora/DGXB200", {"SEED": 100 + index, **places}))
        recorded = {key: real.value(key) for key in OUR_KEYS}
        recorded["settings"] = recorded["settings"] | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        recorded["verified_files"] = {"c4-train.en_6.bin": "md5: equal", "lists": "llama3-1-8b, c4", "count": 4}
        files.log.write_text(paced_log(4, index, 3456, ruleset="5.1.0", **recorded).text())
    return folder


@pytest.mark.slow
def test_the_system_file_is_filled_from_the_runs_and_the_rest_is_listed(ask, ours, tmp_path):
    import psutil
    import torch

    found = ask("pack", ours, "-o", tmp_path / "acme", "--json").json
    system = json.loads((tmp_path / "acme/systems/box.json").read_text())
    assert system.keys() == set(REQUIRED_FIELDS) and all(isinstance(value, str) for value in system.values())
    expected = {"submitter": "acme", "division": "closed", "status": "Available on-premise", "number_of_nodes": "1"}
    expected |= {"framework": f"PyTorch {torch.__version__}", "host_processor_vcpu_count": str(psutil.cpu_count())}
    assert expected.items() <= system.items() and "mlperf_train" in system["other_software_stack"]
    [to_fill] = found["to_fill"].values()
    assert "cooling" in to_fill and set(to_fill) == {name for name in to_fill if not system[name]}
    assert not {"hw_notes", "accelerator_frequency", "accelerator_interconnect", "framework"} & set(to_fill)
    assert "NO ERRORS" in package_checker(tmp_path / "acme", "5.1.0")

    (own := tmp_path / "my rack.json").write_text(
        '\ufeff{"cooling": "water", "submitter": "Acme Inc", "number_of_nodes": 1}'
    )
    assert "cooling" not in ask("pack", ours, "-o", tmp_path / "again", "--system", own).out
    again = json.loads((tmp_path / "again/systems/my_rack.json").read_text())
    assert again == system | {"cooling": "water", "submitter": "Acme Inc"}


@pytest.mark.slow
def test_check_fails_until_the_fields_are_typed_and_then_all_of_mlcommons_checkers_agree(ask, ours, tmp_path):
    tree = tmp_path / "acme"
    found = ask("pack", ours, "-o", tree, "--json").json
    failed = ask("check", tree)
    assert (
        failed.status == 1 and found["to_add"] == [] and ", ".join(found["to_fill"]["systems/box.json"]) in failed.out
    )
    assert "NO ERRORS" in package_checker(tree, "5.1.0") and ask(tree).status == 0  # Their checker takes empty fields.
    fill_in(tree, found)
    assert ask("check", "--strict", tree).status == 0 and "NO ERRORS" in package_checker(tree, "5.1.0")
    command = [sys.executable, "-m", "mlperf_logging.repo_checker", tree, "training", "5.1.0"]
    assert "ALL CHECKS PASSED" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr


def test_pack_warns_of_what_the_strict_check_will_find(ask, tmp_path):
    answer = ask("pack", write_set(tmp_path / "runs", cache_clear=False), "-o", tmp_path / "acme")
    assert answer.status == 0 and "cache_clear is false" in answer.out


def test_runs_that_log_for_different_rounds_need_a_choice(ask, tmp_path):
    runs = write_set(tmp_path / "runs", ruleset="5.0.0", change=lambda log: log.set("ruleset", "5.1.0"))
    ask("pack", runs, "-o", tmp_path / "acme").assert_refused(1, "5.0.0 and 5.1.0")
    commands = ask("pack", runs, "-o", tmp_path / "acme", "--ruleset", "5.0", "--json").json["commands"]
    assert [command.split()[-1] for command in commands] == ["5.0.0", "5.0.0"]


def test_packed_configs_keep_every_setting_except_paths(ask, ours, tmp_path):
    with (ours / "config_3.sh").open("a") as file:
        file.write(f"export WANDB_API_KEY={SECRET}\n# {SECRET}\nexport LR={SECRET}\n")
    assert ask("pack", ours, "-o", tmp_path / "acme").status == 0 and leaks(tmp_path / "acme") == []
    copy, original = (load_config("llama_lora", at / "config_4.sh").settings for at in (tmp_path / "acme" / SET, ours))
    assert copy == replace(original, datadir=None, model="")
    assert "export your own DATADIR, MODEL." in (tmp_path / "acme" / SET / "config_4.sh").read_text()
    copy, original = (read_log(at / "result_4.txt") for at in (tmp_path / "acme" / SET, ours))
    assert [astuple(record)[1:] for record in copy.records] == [astuple(record)[1:] for record in original.records]


def test_only_what_is_known_is_copied(ask, score, tmp_path):
    def leak(log):
        log.find("seed")["metadata"] |= {"file": f"/home/{SECRET}/train.py", "note": SECRET, SECRET: 1}
        log.find("run_stop")["metadata"] |= {"reason": SECRET, "cause": "error"}
        log.find("run_start").update(namespace=SECRET, value=SECRET, extra=SECRET)
        log.add("command_line", f"train --key {SECRET}")
        log.add(SECRET, 1)
        log.add("tracked_stats", {"throughput": 7.5, "url": SECRET, SECRET: 1, "loss": [SECRET]})
        log.add("software", {"torch": "2.9.0", "index": SECRET})
        log.add("submission_poc_email", SECRET)
        log.add("host", SECRET)
        log.add("verified_files", {f"/home/{SECRET}": 1, "from": f"https://{SECRET}.invalid"})

    system = {"hw_notes": "two racks", "bmc": SECRET, "sw_notes": {"token": SECRET}}
    runs = write_submission(tmp_path / "in", system, change=leak, changed=range(10))
    meter = MadeLog()
    meter.add("power_measurement_start", None, 0, bmc=SECRET)
    meter.add("power_reading", 500, 30 * 60_000)
    for index in range(10):
        (power := runs / f"power/result_{index}").mkdir(parents=True)
        (power / f"node_{SECRET}.txt").write_text(f"login {SECRET}\n{meter.text()}")
        log = runs / f"result_{index}.txt"
        log.write_text(log.read_text().replace(":::", f"{SECRET} :::").replace("\n", f" {SECRET}\n{SECRET}\n"))
    (runs / "scaling.json").write_text(json.dumps({"scaling_factor": 1, "by": SECRET}))
    (runs / "package_checker_params").write_text(f"rcp-bypass {SECRET}")
    for name in ("README.md", "config_0.sh", f"{SECRET}.json"):
        (runs / name).write_text(SECRET)

    found = ask("pack", tmp_path / "in", "-o", tmp_path / "acme", "--json").json
    assert leaks(tmp_path / "acme") == [] and {"command_line", "bmc of systems/box.json"} <= set(found["not_copied"])
    add_code(tmp_path / "acme")
    [result], log = score("check", tmp_path / "acme")[1], read_log(tmp_path / "acme" / SET / "result_0.txt")
    assert (result["passed"], result["minutes"], result["energy_joules"]) == (True, SCORE, 500 * 60 * SCORE)
    assert log.first("seed").metadata == {"file": "train.py", "lineno": 7}
    assert log.first("run_stop").metadata == {"file": "train.py", "lineno": 7, "status": "success"}
    assert log.value("tracked_stats")["throughput"] == 7.5
    assert json.loads((tmp_path / "acme/systems/box.json").read_text())["hw_notes"] == "two racks"


def test_a_damaged_log_stays_damaged(ask, tmp_path):
    runs = write_set(tmp_path / "runs", submission_division="open")
    with (runs / "result_0.txt").open("a") as file:
        file.write(f':::MLLOG {{"key": {SECRET}\n')
    [packed] = ask("pack", runs, "-o", tmp_path / "acme", "--json").json["sets"]
    assert packed["minutes"] == SCORE_WITHOUT_THE_FASTEST and leaks(tmp_path / "acme") == []


def test_runs_of_two_systems_are_not_pooled(ask, tmp_path):
    first = write_paced(tmp_path / "a", 4)
    second = write_paced(tmp_path / "b", 5, system=B200 | {"accelerator_model_name": "GB200"})
    answer = ask("pack", first, second, "--system", tmp_path / "a/systems/box.json", "-o", tmp_path / "acme")
    answer.assert_refused(1, "(B200)", "(GB200)", "different systems")


def test_jobs_with_other_settings_are_not_pooled(ask, ours, tmp_path):
    """Their logs have no record of the settings, so only the resolved configs tell."""
    (second := tmp_path / "second").mkdir()
    for log in ours.glob("result_*"):
        log.write_text(log.read_text().replace('"key": "settings"', '"key": "other"'))
    (ours / "result_9.txt").rename(second / "result_9.txt")
    (second / "config_9.sh").write_text((ours / "config_9.sh").read_text() + "export LORA_DROPOUT=0.5\n")
    ask("pack", ours, second, "-o", tmp_path / "acme").assert_refused(1, "differ in LORA_DROPOUT")


def test_the_system_file_is_checked(ask, tmp_path):
    runs, system = write_set(tmp_path / "runs", devices={"name": "NVIDIA B200", "count": 8}), tmp_path / "box.json"
    for field, value in (("division", "clsoed"), ("number_of_nodes", "one"), ("accelerators_per_node", 1.5)):
        system.write_text(json.dumps({field: value}))
        ask("pack", runs, "--system", system, "-o", tmp_path / "acme").assert_refused(2, field)
    system.write_text(json.dumps(B200 | {"division": " Closed", "number_of_nodes": 64}))
    assert "number as 512, and the logs as 8" in ask("pack", runs, "--system", system, "-o", tmp_path / "acme").out
    assert json.loads((tmp_path / "acme/systems/box.json").read_text())["division"] == "closed"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"times": [10] * 9}, "needs 10 runs"),
        ({"change": lambda log: log.abort(), "changed": (0, 1)}, "2 runs do not count"),
        ({"samples": 1920}, "converge too soon"),
        ({"change": lambda log: log.set("seed", 101)}, "seed 101"),
        ({"submission_benchmark": "llama_lora_custom"}, "custom tier"),
        (
            {"change": lambda log: log.add("devices", {"count": log.find("seed")["value"]}), "changed": (0, 1)},
            "devices",
        ),
    ],
)
def test_what_cannot_be_submitted_leaves_nothing(ask, tmp_path, options, words):
    ask("pack", write_set(tmp_path / "runs", **options), "-o", tmp_path / "deep/acme").assert_refused(1, words)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.parametrize(("name", "words"), [("resnet_mini", "--rehearsal"), ("bridgetower_mini", "not an MLPerf")])
def test_mini_runs_are_refused(ask, tmp_path, name, words):
    ask("pack", ROOT / "logs/examples" / name, "-o", tmp_path / "acme").assert_refused(1, words)


def test_nothing_is_overwritten_or_left_half_written(ask, tmp_path, monkeypatch):
    runs, out = write_set(tmp_path / "runs"), tmp_path / "acme"
    out.mkdir()
    inode = out.stat().st_ino
    ask("pack", runs / "result_0.txt", "-o", out).assert_refused(1, "needs 10 runs")
    assert ask("pack", runs, "-o", out).status == 0
    assert out.stat().st_ino == inode and {path.name for path in out.iterdir()} == {"PACKED.md", "results", "systems"}
    before = contents(tmp_path)
    ask("pack", runs, "-o", out).assert_refused(2, "overwritten")
    for paths in ([runs], runs.iterdir()):
        ask("pack", *paths, "-o", runs / "tree").assert_refused(2, "lies in")
    ask("pack", runs, "-o", out / "systems/box.json/tree").assert_refused(2, "cannot write")
    assert contents(tmp_path) == before
    shutil.rmtree(out)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("mlperf_train.score.pack.tree._file_factor", full_disk)
    ask("pack", runs, "-o", out).assert_refused(2, "No space left")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
