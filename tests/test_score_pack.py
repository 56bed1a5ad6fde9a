"""`mlperf-score pack`, against MLCommons' package checker."""

import gzip
import json
import shutil

import pytest
from helpers import ROOT, package_checker, settings_of
from made_logs import B200, paced_log, write_paced, write_set

from mlperf_train.config import load_config
from mlperf_train.outputs import claim_run_files
from mlperf_train.rules.systems import REQUIRED_FIELDS
from mlperf_train.score import read_log
from mlperf_train.score.pack.redaction import redacted

SET = "results/box/llama2_70b_lora"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    """Official runs, with the records and the configs that a real run on this machine leaves."""
    monkeypatch.setenv("HF_TOKEN", "hf_very_secret")
    real, folder = train("llama31", tiny["llama31"]).log(), tmp_path / "runs"
    folder.mkdir()
    for index in range(10):
        files = claim_run_files(folder, settings_of("llama_lora/DGXB200", {"SEED": index, "DATADIR": "/my 'data'"}))
        recorded = {key: real.value(key) for key in ("host", "devices", "software")}
        files.log.write_text(paced_log(4, index, 3456, ruleset="5.1.0", **recorded).text())
    return folder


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
    assert "cooling" in to_fill and set(to_fill) == {name for name, value in system.items() if not value} - {
        "hw_notes",
        "sw_notes",
    }
    assert "NO ERRORS" in package_checker(tmp_path / "acme", "5.1.0")

    (own := tmp_path / "my rack.json").write_text(
        '\ufeff{"cooling": "water", "submitter": "Acme Inc", "number_of_nodes": 1}'
    )
    assert "cooling" not in ask("pack", ours, "-o", tmp_path / "again", "--system", own).out
    again = json.loads((tmp_path / "again/systems/my_rack.json").read_text())
    assert again == system | {"cooling": "water", "submitter": "Acme Inc"}


def test_configs_repeat_their_runs_and_no_secret_is_packed(ask, ours, tmp_path):
    with (ours / "config_3.sh").open("a") as file:
        file.write("export WANDB_API_KEY=very_secret\n# very_secret\n")
    with (ours / "result_3.txt").open("a") as file:
        file.write("+ HF_TOKEN=hf_very_secret python train.py\n{'AWS_SECRET_ACCESS_KEY': 'very_secret'}\n")
        file.write("https_proxy=http://me:very_secret@proxy.example:80 TOKENIZER=llama2_fast\n")
    answer = ask("pack", ours, "-o", tmp_path / "acme")
    assert "result_3.txt shows 3 password(s) or token(s)" in answer.out
    assert not any(b"very_secret" in content for content in contents(tmp_path / "acme").values())
    assert "TOKENIZER=llama2_fast" in (tmp_path / "acme" / SET / "result_3.txt").read_text()
    for name in ("config_3.sh", "config_4.sh"):
        copy, original = (
            load_config("llama_lora", folder / name).settings for folder in (tmp_path / "acme" / SET, ours)
        )
        assert copy == original


RANDOM = "a1B2c3D4e5F6g7H8i9J0kLmNoPqRsTuVwX"


@pytest.mark.parametrize(
    "line",
    [
        *("TOKEN={}", "NGC_KEY={}", "SMTP_PASS={}", "SLURM_JWT={}", "HF_TOKEN: {}", "DB_PASSWORD='my {} phrase'"),
        *("hf_token={}", "--token {}", "--api-key {}", "--password {}", "Namespace(hub_token='{}')", "secret: {}"),
        *("Authorization: Bearer {}", "https://ghp_{}@example.org", "login hf_{}", "nvapi-{}", "APIKEY={}"),
    ],
)
def test_secrets_are_removed_and_records_stay_json(line):
    line = line.format(RANDOM)
    assert RANDOM.encode() not in redacted(line.encode())[0] and redacted(line.encode())[1] == 1
    clean = json.loads(redacted(json.dumps({"value": [line, json.dumps({"HF_TOKEN": RANDOM})]}).encode())[0])
    assert RANDOM not in clean["value"][0] and json.loads(clean["value"][1]) == {"HF_TOKEN": "REMOVED"}


def test_what_only_sounds_secret_stays():
    line = b"PAD_TOKEN=<|endoftext|> NUM_TOKEN=4096000 label_key: output_text password=None"
    line += b' {"key": "seed"} forward_pass=fast'
    assert redacted(line) == (line, 0)


def test_runs_of_two_systems_are_not_pooled(ask, tmp_path):
    first = write_paced(tmp_path / "a", 4)
    second = write_paced(tmp_path / "b", 5, system=B200 | {"accelerator_model_name": "GB200"})
    answer = ask("pack", first, second, "--system", tmp_path / "a/systems/box.json", "-o", tmp_path / "acme")
    answer.assert_refused(1, "(B200)", "(GB200)", "different systems")


def test_runs_with_other_hyperparameters_are_named(ask, tmp_path):
    runs = write_set(tmp_path / "runs", change=lambda log: log.set("opt_base_learning_rate", 8e-4))
    assert "differ in opt_base_learning_rate" in ask("pack", runs, "-o", tmp_path / "acme").out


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


@pytest.mark.parametrize("name", ["resnet_mini", "bridgetower_mini"])
def test_mini_runs_are_refused(ask, tmp_path, name):
    ask("pack", ROOT / "logs/examples" / name, "-o", tmp_path / "acme").assert_refused(1, "mini tier")


def test_nothing_is_overwritten_or_left_half(ask, tmp_path, monkeypatch):
    runs, out = write_set(tmp_path / "runs"), tmp_path / "acme"
    out.mkdir()
    inode = out.stat().st_ino
    ask("pack", runs / "result_0.txt", "-o", out).assert_refused(1, "needs 10 runs")
    assert ask("pack", runs, "-o", out).status == 0
    assert out.stat().st_ino == inode and sorted(path.name for path in out.iterdir()) == ["results", "systems"]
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
