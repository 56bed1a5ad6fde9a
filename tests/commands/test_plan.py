"""`mlperf-train plan`, run as on a login node: without devices, data or weights."""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from mlperf_train.cli import main
from mlperf_train.commands.plan import rule_of_thumb
from mlperf_train.commands.plan.devices import Device, published_rate
from mlperf_train.config.load import shipped_configs
from tests.support.helpers import COMMAND, flags

LORA_ON_ONE = {"DGXNGPU": 1, "MINIBS": 8, "RECOMPUTE": 1}
LLAMA_405B = {"MODEL_SIZE": "405b", "DGXNNODES": 128, "DGXNGPU": 4, "TP": 4, "PP": 8, "CP": 2, "MINIBS": 144}


@dataclass
class Answer:
    status: int
    fields: dict

    def __getitem__(self, name):
        return self.fields[name]

    def said(self, severity, rule):
        found = (f for f in self["findings"] if (f["severity"], f["rule"]) == (severity, rule))
        return "\n".join(finding["message"] for finding in found)


@pytest.fixture
def plan(capsys):
    def run(name, settings=None, *arguments):
        capsys.readouterr()
        status = main(["plan", name, *flags(settings or {}), *map(str, arguments), "--json"])
        return Answer(status, json.loads(capsys.readouterr().out))

    return run


@pytest.mark.parametrize(
    ("name", "published"),
    [("bert/GB200x64", 0.052), ("llama_lora/GB200x72", 0.198), ("llama31/GB200x72_8b", 0.172)],
)
def test_the_step_time_is_near_that_of_mlperf_entries_that_it_was_not_fitted_to(plan, name, published):
    answer = plan(name)
    assert answer["step_seconds"] == pytest.approx(published, rel=0.25)
    assert sum(answer["step_parts_seconds"].values()) == pytest.approx(answer["step_seconds"], rel=0.02)


def test_the_limits_and_device_hours_include_the_work_after_run_stop(plan):
    """NVIDIA's 8 H100 train 137 samples/s each. They run all 10,000 steps, and take 20 minutes for each checkpoint."""
    answer = plan("stable_diffusion/DGXH100", {}, "--throughput", 137)
    assert answer["minutes"] == pytest.approx(26, rel=0.02) and not answer.said("error", "time")
    assert "WALLTIME_RUNANDTIME=210 is less" in plan("stable_diffusion/DGXH100", {}, "--throughput", 50).said(
        "error", "time"
    )
    assert answer["device_hours"] == pytest.approx((39 + 4 * 20) / 60 * 8 * 10, rel=0.1)
    scaled = plan("stable_diffusion/DGXH100", {}, "--nodes", 1)
    limit = next(int(line.partition("=")[2]) for line in scaled["setup"] if "export WALLTIME_RUNANDTIME" in line)
    assert limit > 1.5 * (39 + 5 * 20)


def test_without_an_entry_of_its_size_the_time_follows_the_layout(plan):
    inside, across = (plan("llama31/DGXH100_8b", {"DGXNNODES": 2, "CP": cp, "MINIBS": cp}) for cp in (1, 16))
    assert inside["global_batch_size"] == across["global_batch_size"] and across["minutes"] > 1.2 * inside["minutes"]
    assert inside["minutes"] == pytest.approx(
        inside["samples_to_converge"] / 16 * inside["step_seconds"] / 60, rel=0.01
    )


@pytest.mark.parametrize(
    ("benchmark", "devices", "size", "rate"),
    [("retinanet", 64, 64, 294), ("retinanet", 128, 64, 294), ("rgat", 64, 16, 31_090), ("dlrm_dcnv2", 16, 16, 1.61e6)],
)
def test_an_entry_far_slower_than_one_on_no_more_devices_is_not_quoted(benchmark, devices, size, rate):
    """In v5.1, RetinaNet's only entry on 64 B200 has 70 images/s each. DLRM gains nothing from a second node."""
    found = published_rate(benchmark, Device("B200", 179), devices)
    assert (found.devices, found.per_device) == (size, pytest.approx(rate, rel=0.01))


@pytest.mark.parametrize(
    ("name", "settings", "published"),
    [
        ("retinanet/DGXH100", {"DGXNNODES": 8, "BATCHSIZE": 4}, 208.6),
        ("stable_diffusion/GB200x72", {"DGXNNODES": 128, "BATCHSIZE": 3}, 110.2),
    ],
)
def test_a_rate_carried_to_a_smaller_batch_is_near_that_of_the_entry_there(
    plan, monkeypatch, name, settings, published
):
    """Only the entries on eight GPUs are left to `plan`. Their own rates are 1.4 and 2.6 times too high."""
    monkeypatch.setattr(rule_of_thumb, "published_rate", lambda name, device, _: published_rate(name, device, 8))
    assert plan(name, settings)["samples_per_second_per_device"] == pytest.approx(published, rel=0.2)


def test_dlrm_is_promised_no_gain_from_devices_that_cannot_share_its_busiest_table(plan):
    """NVIDIA divides that table by rows, and reaches 94 million samples/s on 64 GB200."""
    half, whole = (plan("dlrm/GB200x72", {"DGXNNODES": nodes, "BATCHSIZE": 13_824 // nodes}) for nodes in (9, 18))
    assert whole["minutes"] == pytest.approx(half["minutes"], rel=0.05)
    assert 72 * whole["samples_per_second_per_device"] < 94e6 / 2


def test_a_sound_job_gets_its_batch_layout_and_time(plan):
    answer = plan(
        "llama_lora", {"DGXSYSTEM": "DGXH100", "DGXNGPU": 8, "TP": 4, "MINIBS": 4, "RECOMPUTE": 1, "NEXP": 10}
    )
    assert (answer.status, answer["global_batch_size"], answer["world_size"], answer["fits"]) == (0, 8, 8, True)
    assert [answer["layout"][axis] for axis in ("dp", "tp", "pp", "cp")] == [2, 4, 1, 1]
    assert (answer["benchmark"], answer["division"], answer["samples_to_converge"]) == (
        "llama2_70b_lora",
        "closed",
        3179,
    )
    assert answer["minutes"] == pytest.approx(3179 / (8 * 0.269) / 60, rel=0.01)  # NVIDIA's own count of samples/s.
    assert answer["device_hours"] == pytest.approx(answer["minutes"] / 60 * 8 * 10, abs=0.02)
    assert all(word in answer["methods"]["samples_per_second_per_device"] for word in ("MLPerf v", "8 x H100"))


def test_70b_on_one_96_gb_device_is_refused_with_numbers_and_a_layout_that_fits(plan):
    settings = LORA_ON_ONE | {"DGXSYSTEM": "Gaudi2"}
    answer = plan("llama_lora", settings)
    assert (answer.status, answer["fits"]) == (1, False)
    assert answer["memory_parts_gib"]["weights"] == pytest.approx(68.98e9 * 2 / 2**30, abs=0.3)
    assert all(number in answer.said("error", "memory") for number in (f"{answer['memory_gib']:.1f} GiB", "has 96"))
    assert answer["suggestion"]["SHARDING"] == "zero3"
    mended = plan("llama_lora", settings | answer["suggestion"])
    assert (mended.status, mended["fits"], mended["global_batch_size"]) == (0, True, 8)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("resnet", {"DGXNGPU": 1, "BATCHSIZE": 3200}),
        ("bert", {"DGXNGPU": 1, "BATCHSIZE": 448}),
        ("llama_lora", {"DGXNGPU": 8}),
        ("llama31", {"DGXNGPU": 8}),
        ("llama31", LLAMA_405B | {"TP": 1, "MINIBS": 36}),
    ],
)
def test_the_suggestion_fits_and_keeps_the_global_batch(plan, name, settings):
    answer = plan(name, settings, "--accelerator", "H100")
    assert (answer.status, answer["fits"]) == (1, False)
    mended = plan(name, settings | answer["suggestion"], "--accelerator", "H100")
    assert (mended.status, mended["fits"], mended["global_batch_size"]) == (0, True, answer["global_batch_size"])
    assert mended["world_size"] == answer["world_size"]


def test_memory_agrees_with_the_peak_measured_on_an_h100(plan):
    assert plan("resnet", {"BATCHSIZE": 400})["memory_gib"] == pytest.approx(16.2, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "bytes_each"),
    [
        ({}, 1),
        ({"FP8_RECIPE": "delayed", "RECOMPUTE": 1}, 1),
        ({"FP8_RECIPE": "mxfp8", "RECOMPUTE": 1}, 2 + 2 / 32),
        ({"FP4": 1, "RECOMPUTE": 1}, 1 + 2 / 16),
        ({"FP8": 0, "RECOMPUTE": 1}, 2),
        ({"DGXNGPU": 2, "SHARDING": "fsdp"}, 2 / 2),
    ],
)
def test_70b_fits_one_b200_and_its_base_is_counted_as_it_is_stored(plan, settings, bytes_each):
    answer = plan("llama_lora/B200x1", settings)
    assert (answer.status, answer["fits"]) == (0, True)
    assert answer["memory_parts_gib"]["weights"] == pytest.approx(68.45e9 * bytes_each / 2**30 + 1, abs=0.5)


def test_a_suggestion_keeps_the_graphs_if_its_layout_can_have_them(plan):
    settings = {"DGXSYSTEM": "H100", "DGXNGPU": 8, "CUDA_GRAPHS": 1}
    suggestion = plan("llama_lora", settings)["suggestion"]
    assert "CUDA_GRAPHS" not in suggestion and plan("llama_lora", settings | suggestion).status == 0


@pytest.mark.parametrize(
    ("settings", "arguments", "device"),
    [
        ({"DGXSYSTEM": "GB200x72"}, [], {"name": "GB200", "memory_gib": 185}),
        ({"DGXSYSTEM": "DGXB200_1x8"}, [], {"name": "B200", "memory_gib": 179.1}),
        ({"DEVICE": "hpu"}, [], {"name": "Gaudi2", "memory_gib": 96}),
        ({"DGXSYSTEM": "DGXH100", "DEVICE": "cpu"}, [], None),
        ({"DGXSYSTEM": "DGXH100"}, ["--accelerator", "h200"], {"name": "H200", "memory_gib": 141}),
        ({"DGXSYSTEM": "A100"}, ["--memory", 40], {"name": "A100", "memory_gib": 40}),
        ({}, ["--accelerator", "L40S", "--memory", 44], {"name": "L40S", "memory_gib": 44}),
        ({}, [], None),
    ],
)
def test_the_target_device(plan, settings, arguments, device):
    answer = plan("resnet", settings, *arguments)
    assert answer["device"] == device
    assert (answer["fits"] is None) == (device is None)


@pytest.mark.parametrize(
    ("name", "settings", "rule", "words"),
    [
        ("llama_lora", {"DGXNGPU": 8, "TP": 3}, "layout", "does not divide the 8 device"),
        ("llama_lora", {"DGXNGPU": 16, "TP": 16, "MINIBS": 8}, "layout", "8 key-value heads"),
        ("llama31", LLAMA_405B | {"INTERLEAVED_PIPELINE": 8, "MINIBS": 145}, "layout", "multiple of PP=8"),
        ("llama31", {"WARMUP_STEPS": 20, "OPT_LR_DECAY_STEPS": 10}, "settings", "WARMUP_STEPS=20"),
        ("resnet", {"FP8": 1}, "unavailable", "FP8=1"),
        ("bert", {"DGXSYSTEM": "DGXA100", "FP8": 1}, "unavailable", "has 8.0"),
        ("llama31/DGXH100_8b", {"FP4": 1}, "unavailable", "FP4=1 needs compute capability 10.0"),
        ("llama31/mini", {"DEVICE": "cpu", "FP4": 1}, "unavailable", "needs Transformer Engine"),
        ("llama_lora/B200x1", {"FP8_PROVIDER": "te", "CUDA_GRAPHS": 1}, "unavailable", "does not combine"),
        ("llama_lora/Gaudi2x8", {"FP8_ACT": 1}, "unavailable", "not available on Gaudi"),
        (
            "llama31/mini",
            {"FP8": 1, "FFN_SIZE": 48, "TP": 2, "DGXNGPU": 2},
            "shape",
            "multiples of 16, and here it is 24",
        ),
        ("llama31/mini", {"FP8": 1, "SEQ_LENGTH": 72}, "shape", "a row's length"),
        ("llama31/mini", {"FP4": 1}, "shape", "multiples of 128"),
        ("llama31/mini", {"FP8": 1, "FP8_HEAD": 1, "VOCAB_SIZE": 260}, "shape", "FP8_HEAD=1 needs the vocabulary"),
        ("llama31/mini", {"FP8": 1, "FP8_ATTENTION": 1}, "shape", "heads of size 16, 32"),
        ("llama31/DGXH100_8b", {"FP8_ATTENTION": 1, "NUM_HEADS": 64, "CUDA_GRAPHS": 0}, "shape", "size 128 on this"),
        ("llama31/mini", {"DEVICE": "cpu", "FP8": 1, "FP8_ATTENTION": 1}, "unavailable", "FP8_ATTENTION=1 needs"),
        ("llama_lora/Gaudi2x8", {"FP8": 1, "FP8_HEAD": 1}, "unavailable", "FP8_HEAD=1 is not available on Gaudi"),
        ("llama_lora/Gaudi2x8", {"FP8": 1, "FP8_ATTENTION": 1}, "unavailable", "FP8_ATTENTION=1 is not available"),
        ("llama31/mini", {"CP": 8, "DGXNGPU": 8, "TP_COMM_OVERLAP": 1}, "shape", "TP_COMM_OVERLAP=1"),
        ("bert", {"DGXNGPU": 8, "MAX_STEPS": 3000}, "schedule", "2,414,421"),
    ],
)
def test_a_mistake_is_an_error(plan, name, settings, rule, words):
    answer = plan(name, settings)
    assert answer.status == 1 and words in answer.said("error", rule), answer["findings"]


def test_a_run_that_switches_to_fp8_must_fit_in_both_precisions(plan):
    def weights(**settings):
        common = {"CUDA_GRAPHS": 0, "FP8_RECIPE": "mxfp8"}
        return plan("llama_lora/GB200x8", common | settings)["memory_parts_gib"]["weights"]

    assert weights(FP4=1, FP4_STEPS=349) == weights(FP4=0) > 1.5 * weights(FP4=1, FP4_STEPS="")


@pytest.mark.parametrize(
    ("name", "settings", "rule", "words"),
    [
        ("resnet", {"DGXNGPU": 8, "WD": 0.00007}, "closed-division", "WD=7e-05"),
        ("llama31", LLAMA_405B | {"LR": 0.001}, "closed-division", "LR"),
        ("llama_lora", {"DGXNGPU": 8, "MINIBS": 32}, "convergence", "the largest is 128"),
        ("llama_lora", {"DGXNGPU": 8, "LORA_DROPOUT": 0}, "tier", "LORA_DROPOUT"),
        ("resnet", {"DATADIR": "/no/such/folder"}, "data", "/no/such/folder"),
    ],
)
def test_a_choice_with_a_price_is_a_warning(plan, name, settings, rule, words):
    answer = plan(name, settings)
    assert answer.status == 0 and words in answer.said("warning", rule), answer["findings"]


def test_mlcommons_rule_files_judge_the_keys_that_the_run_would_log(plan, monkeypatch):
    from mlperf_train.benchmarks.resnet.benchmark import BENCHMARK

    monkeypatch.setattr(BENCHMARK, "closed_division_breaches", lambda _: [])  # The run would then be logged as closed.
    answer = plan("resnet", {"DGXNGPU": 8, "WD": 0.00007, "MOM": 0.8})
    complaints = answer.said("error", "closed-division").splitlines()
    assert answer.status == 1 and len(complaints) == 2
    assert "lars_opt_weight_decay" in complaints[0] and "lars_opt_momentum" in complaints[1]


def test_samples_to_converge_are_interpolated_and_a_stated_throughput_wins(plan):
    answer = plan("llama31", {"DGXNGPU": 8, "MINIBS": 3, "DGXSYSTEM": "GB300"}, "--throughput", 2)
    assert answer["samples_to_converge"] == pytest.approx((161_109 + 178_859) / 2, abs=1)
    assert answer["minutes"] == pytest.approx(answer["samples_to_converge"] / 16 / 60, abs=0.01)


def test_weights_and_rows_on_this_machine_replace_the_official_ones(plan, tiny):
    answer = plan("llama_lora", tiny["llama_lora"], "--memory", 1)
    assert (answer.status, answer["benchmark"], answer["fits"]) == (0, "llama_lora_custom", True)


def test_a_folder_without_weights_is_an_error(plan, tmp_path):
    answer = plan("llama_lora", {"MODEL": tmp_path})
    assert answer.status == 1 and "holds no weights" in answer.said("error", "weights")


def test_a_model_of_unknown_size_is_not_refused(plan):
    answer = plan("llama_lora", LORA_ON_ONE | {"MODEL": "someone/small-llama"}, "--accelerator", "H100")
    assert answer.status == 0 and answer.said("warning", "memory") and answer.said("warning", "weights")


def test_names_without_effect_are_findings(plan, tmp_path):
    (tmp_path / "config.sh").write_text("export COLOUR=8\n")
    assert "COLOUR" in plan("resnet", {}, "--config", tmp_path / "config.sh").said("warning", "config")


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_is_sound(plan, name):
    answer = plan(name)
    errors = [finding["message"] for finding in answer["findings"] if finding["severity"] == "error"]
    assert errors == []
    assert answer["benchmark"].endswith("_mini") if name.endswith("/mini") else answer["fits"]
    assert {finding["rule"] for finding in answer["findings"]} <= {"data", "weights", "memory", "submitter"}


def test_time_limits_are_held_against_the_estimate(plan, tmp_path):
    file = tmp_path / "my config.sh"
    file.write_text("export DGXSYSTEM=H100 DGXNGPU=8 NEXP=5 WALLTIME_RUNANDTIME=20 WALLTIME=130\n")
    answer = plan("resnet", {}, "--config", file)
    assert answer.status == 0 and "-t 130 " in answer["sbatch"] and not answer.said("warning", "time")
    slow = plan("resnet", {}, "--config", file, "--throughput", 1000)
    assert slow.status == 1 and "WALLTIME_RUNANDTIME=20" in slow.said("error", "time")
    more = plan("resnet", {"NEXP": 8}, "--config", file)
    assert "-t 205 " in more["sbatch"]
    assert more["setup"] == [f"source '{file}'", "export NEXP=8 BENCHMARK=resnet DGXNNODES=1"]


@pytest.mark.parametrize("arguments", [["--set", "LR=fast"], ["--accelerator", "abacus"]])
def test_unreadable_input_is_one_message(arguments, capsys):
    assert main(["plan", "resnet", *arguments]) == 2
    out, err = capsys.readouterr()
    assert not out and len(err.splitlines()) == 1


def test_the_text_labels_its_estimates_and_ends_in_the_sbatch_line(capsys):
    assert main(["plan", "bert/DGXH100", "--set", "DGXNNODES=2"]) == 0
    out = capsys.readouterr().out
    assert out.count("estimate:") == 5
    sbatch, _, nodes, _, minutes, script = shlex.split(out.splitlines()[-1])
    assert (sbatch, nodes) == ("sbatch", "2") and int(minutes) > 0 and Path(script).is_file()


@pytest.mark.slow
def test_it_reads_the_environment_and_writes_nothing(tmp_path):
    places = dict.fromkeys(("HOME", "HF_HOME", "MLPERF_TRAIN_CACHE", "LOGDIR"), str(tmp_path / "new"))
    exported = {"MINI": "1", "MODEL": "HuggingFaceTB/SmolLM2-135M", "DGXNNODES": "2", "DGXNGPU": "2", "MINIBS": "3"}
    environment = os.environ | places | exported
    done = subprocess.run(
        [*COMMAND, "plan", "llama_lora", "--json"], env=environment, cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0 and json.loads(done.stdout)["global_batch_size"] == 12, done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("settings", "words"), [({"TP": 2}, "TP x PP x CP = 2"), ({"FP8": 1}, "FP8=1")])
def test_run_refuses_before_it_starts_ranks(train, monkeypatch, settings, words):
    monkeypatch.setattr("mlperf_train.commands.launch.launch", lambda *_: pytest.fail("ranks were started"))
    train("resnet" if "FP8" in settings else "llama_lora", settings | {"DGXNGPU": 3}).assert_refused(words)
