"""`mlperf-train plan --nodes` and `--write`."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from mlperf_train.cli import main
from mlperf_train.commands.plan.devices import target_device
from mlperf_train.commands.plan.scaling import scaled_config
from mlperf_train.config.load import load_config, shipped_configs
from mlperf_train.rules.recipes import carried_over, reference_recipes
from mlperf_train.rules.rulesets import Ruleset
from tests.commands.test_plan import plan  # noqa: F401

# ruff: noqa: F811
OFFICIAL = [name for name in shipped_configs() if "mini" not in name and "bridgetower" not in name]


def case(name, *rest):
    return pytest.param(name, *rest, marks=[pytest.mark.slow] * ("bert" in name or "405b" in name))


def choose(name, nodes=None):
    config = load_config(name)
    return scaled_config(config, nodes or config.settings.dgxnnodes, target_device(config.settings, None, None))


@pytest.mark.parametrize("name", [*map(case, OFFICIAL)])
def test_at_a_shipped_size_the_choice_is_no_slower_than_the_shipped_config(plan, name):
    choice, shipped = choose(name), plan(name)
    if shipped["step_seconds"]:
        minutes = shipped["samples_to_converge"] / shipped["global_batch_size"] * shipped["step_seconds"] / 60
        assert choice.minutes <= 1.02 * minutes  # `plan` rounds, and counts 126 layers as even over 8 stages.
    else:
        assert (
            load_config(name, None, [f"{n}={v}" for n, v in choice.changes.items()]).settings
            == load_config(name).settings
        )


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        case(name, nodes)
        for name, counts in {
            "llama31/DGXH100_8b": (3, 33),
            "llama31/GB200x512_8b": (1,),
            "llama31/GB200x512_405b": (144,),
            "llama_lora/DGXH100": (9,),
            "llama_lora/GB200x8": (33,),
            "llama_lora/Gaudi2x8": (3, 33),
            "dlrm/DGXH100": (5,),
            "bert/DGXH100": (9,),
            "rgat/DGXH100": (9,),
            "bert/Gaudi2x8": (33,),
            "resnet/DGXH100": (33,),
            "resnet/Gaudi2x8": (3,),
            "resnet/H100x1": (3,),
        }.items()
        for nodes in counts
    ],
)
def test_a_written_config_is_closed_and_covered_and_is_what_was_planned(plan, tmp_path, name, nodes):
    file, family = tmp_path / "new folder" / "config.sh", name.partition("/")[0]
    chosen = plan(name, {}, "--nodes", nodes, "--write", file)
    again = plan(family, {}, "--config", file)
    assert (chosen.status, again.status, again["division"], again["fits"]) == (0, 0, "closed", True)
    assert again["world_size"] == nodes * load_config(name).settings.dgxngpu and again["samples_to_converge"]
    assert {finding["rule"] for finding in again["findings"]} <= {"data", "weights", "submitter", "config"}
    assert "no effect" not in again.said("warning", "config")
    assert (again["layout"], again["minutes"], again["sbatch"]) == (
        chosen["layout"],
        chosen["minutes"],
        chosen["sbatch"],
    )
    assert chosen["setup"] == [f"source '{file}'"]  # The file exports all that run.sub needs.
    changes = [f"{name}={text}" for name, text in chosen["scaled"]["changes"].items()]
    assert load_config(family, file).settings == load_config(name, None, changes).settings


@pytest.mark.parametrize("writes", [True, False])
def test_the_printed_lines_give_a_job_the_choice_even_after_another_config(plan, tmp_path, monkeypatch, writes):
    answer = plan("llama31/DGXH100_8b", {}, "--nodes", 32, *["--write", tmp_path / "c.sh"] * writes)
    script = "\n".join([f"source {shipped_configs()['llama31/GB200x512_405b']}", *answer["setup"], "env -0"])
    listing = subprocess.check_output(["bash", "-c", script], env={"PATH": os.environ["PATH"]}, text=True)
    for name, _, text in (entry.partition("=") for entry in listing.strip("\0").split("\0")):
        monkeypatch.setenv(name, text)
    job = plan("llama31")
    assert (job["layout"], job["minutes"], job["runs"]) == (answer["layout"], answer["minutes"], 10)
    assert int(os.environ["WALLTIME_RUNANDTIME"]) > 3 * job["minutes"] and "SEGMENT" not in os.environ


def test_a_batch_that_no_point_covers_leads_to_a_choice_that_beats_one_made_by_hand(plan):
    name = "llama31/DGXH100_8b"
    assert "--nodes 32" in plan(name, {"DGXNNODES": 32}).said("warning", "convergence")
    by_hand = plan(name, {"DGXNNODES": 32, "MINIBS": 1, "CP": 2})
    assert plan(name, {"DGXNNODES": 32}, "--nodes", 32)["minutes"] < by_hand["minutes"]


def test_a_small_config_scaled_to_a_rack_becomes_nvidias_entry():
    choice = choose("llama31/DGXB200_8b", 9)
    wanted = {"CP": "2", "MINIBS": "1", "LR": "0.0008", "WARMUP_STEPS": "96", "CUDA_GRAPHS": "1"}
    assert choice.changes.items() >= wanted.items() and choice.hyperparameters == "llama31/GB200x72_8b at batch 36"


@pytest.mark.slow
def test_a_batch_in_another_trainers_unit_is_converted_once(plan, tmp_path):
    (own := tmp_path / "own.sh").write_text("export DGXNGPU=8 DGXSYSTEM=DGXH100 BATCHSIZE=48 PACKING_FACTOR=2\n")
    answer = plan("bert", {}, "--config", own, "--nodes", 8, "--write", tmp_path / "new.sh")
    assert answer["global_batch_size"] == plan("bert", {}, "--config", tmp_path / "new.sh")["global_batch_size"] == 4608


def test_given_settings_stay(plan):
    answer = plan("llama31/DGXH100_8b", {"TP": 4, "CUDA_GRAPHS": 0, "LR": 0.0007}, "--nodes", 32)
    assert answer["layout"]["tp"] == 4 and not {"CUDA_GRAPHS", "LR"} & answer["scaled"]["changes"].keys()
    assert "except the given LR" in answer["scaled"]["hyperparameters"]


def test_without_convergence_points_each_device_keeps_its_batch(plan):
    answer = plan("bridgetower/Gaudi2x8", {}, "--nodes", 3)
    assert (answer.status, answer["global_batch_size"], answer["scaled"]["changes"]) == (0, 24 * 48, {"DGXNNODES": "3"})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["llama31/DGXH100_8b", "--nodes", "131"], "which is 16 to 128. There is one for --nodes 130"),
        (["llama31/GB200x512_405b", "--nodes", "1"], "GiB on a device"),
        (["llama31/DGXH100_8b", "--nodes", "999999"], "100,000 devices"),
        (["resnet/DGXH100", "--nodes", "2", "--set", "LARSETA=0.1"], "LARSETA"),
        (["llama31", "--nodes", "2"], "--accelerator"),
    ],
)
def test_without_a_choice_nothing_is_written(capsys, tmp_path, arguments, words):
    assert main(["plan", *arguments, "--write", str(tmp_path / "c.sh")]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "c.sh").exists()


def test_a_users_file_is_never_replaced_and_its_secrets_are_not_copied(capsys, tmp_path, monkeypatch):
    own, new = tmp_path / "own.sh", tmp_path / "new.sh"
    text = "export DGXSYSTEM=lab_H100 DGXNGPU=8 DATADIR='/a $(b)' HF_TOKEN=hunter2 NCCL_IB_HCA=mlx5 CONT=image.sqsh\n"
    own.write_text(text)
    monkeypatch.setenv("SEED", "7")
    command = ["plan", "resnet", "--config", str(own), "--nodes", "2", "--json", "--write"]
    assert main([*command, str(own)]) == 2 and own.read_text() == text and "exists" in capsys.readouterr().err
    assert main([*command, str(new)]) == 0 and json.loads(capsys.readouterr().out)["scaled"]["file"] == str(new)
    assert main([*command, str(new)]) == 0
    written = new.read_text()
    assert "hunter2" not in written and "SEED" not in written
    assert all(word in written for word in ("HF_TOKEN", "NCCL_IB_HCA=mlx5", "CONT=image.sqsh", "DGXSYSTEM=lab_H100"))
    assert str(load_config("resnet", new).settings.datadir) == "/a $(b)"


def test_the_reference_point_of_resnet_gives_the_schedule_of_nvidias_entry():
    ruleset = Ruleset("training", "4.0.0")
    recipe = next(each for each in reference_recipes(ruleset, "resnet") if each.batch == 3264)
    settings = load_config("resnet/DGXH100").settings
    assert replace(settings, **carried_over(recipe, ruleset, "resnet", 3200).values) == replace(settings, lr=10.5)
