"""The shipped configs, users' copies of them, and sourcing one config after another."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mlperf_train.config.dialects.translate import translated_names
from mlperf_train.config.load import load_config, shipped_configs
from mlperf_train.config.registry import families, settings_class
from tests.support.helpers import ROOT

RESET = ROOT / "configs/mlperf_train_reset.sh"
# This is bert/mini as it was released, with three lines that reset the shell. Users keep copies of such configs.
RELEASED = Path(__file__).with_name("released_config.txt")


def exports_after(*configs, shell="bash"):
    """Source `configs`, which are shipped configs' names or paths, and return the exported variables."""
    script = 'set -eu; for file; do source "$file"; done; env -0'
    command = [*shell.split(), "-c", script, "bash", *(shipped_configs().get(each, each) for each in configs)]
    return dict(entry.split("=", 1) for entry in subprocess.check_output(command, text=True).strip("\0").split("\0"))


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_leaves_nothing_behind(name):
    """The second config sets few names, so any that the first one leaves behind would show."""
    last = "bert/H100x1" if name.startswith("resnet") else "resnet/H100x1"
    assert exports_after(name, last) == exports_after(last)


def test_the_users_exports_outlive_a_change_of_config(monkeypatch):
    for name, value in {"NEXP": "2", "MODEL": "mine", "DEVICE": "cpu", "RECOMPUTE": "1"}.items():
        monkeypatch.setenv(name, value)
    assert load_config("llama_lora/mini").settings.recompute
    found = exports_after("bert/mini", "llama_lora/mini")
    assert (found["NEXP"], found["MODEL"], found["DEVICE"]) == ("2", "mine", "cpu")
    assert int(found["WALLTIME"]) == 5 + 2 * (int(found["WALLTIME_RUNANDTIME"]) + 5)


@pytest.mark.parametrize(
    ("first", "name", "value"),
    [("resnet/mini", "NEXP", "3"), ("bert/DGXH100", "CUDA_GRAPHS", "1"), ("llama31/mini", "PRECISION", "fp32")],
)
def test_an_export_is_kept_although_the_last_config_had_that_value(first, name, value):
    script = f'source "$1"; [[ ${name} == {value} ]]; $3; source "$2"; echo "${{{name}-}}"'
    command = ["bash", "-ec", script, "bash", shipped_configs()[first], shipped_configs()["llama_lora/GB200x8"]]
    kept, dropped = (subprocess.check_output([*command, step], text=True) for step in (f"export {name}={value}", ":"))
    assert kept.strip() == value != dropped.strip()


GPU_CONFIGS = [name for name in shipped_configs() if "mini" not in name and "Gaudi" not in name]


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_a_gpu_config_is_the_tuned_one(name):
    config = load_config(name)
    settings, family = config.settings, config.settings.family
    wanted = {
        "resnet": {"cuda_graphs": True},
        "retinanet": {"cuda_graphs": True},
        "bert": {"cuda_graphs": True, "fp8": True, "packed_rows": True, "nccl_graph_register": "0"},
        "dlrm": {"cuda_graphs": True, "gradient_reduction": "bf16", "nccl_graph_register": "0"},
        "llama_lora": {"fp8": True, "fp8_act": True, "torch_nccl_high_priority": "1", "nccl_min_ctas": "32"},
        "llama31": {"fp8": True, "recompute": False, "nccl_graph_register": "0"},
    }.get(family, {}) | {"device": "cuda"}
    several = settings.dgxnnodes * settings.dgxngpu > 1
    wanted["tp_comm_overlap"] = settings.tp > 1
    if family == "bert" and several:
        wanted["gradient_reduction"] = "bf16"
    if family in ("bert", "llama31"):
        wanted["sharding"] = "optimizer"
    wanted["fp8_head"] = name.endswith("_8b")
    wanted["fp4"] = wanted["fp8_attention"] = "llama" in family and "GB200x8" in name
    if "llama" in family and settings.dgxnnodes > 2:
        wanted["cuda_graphs"] = settings.pp == 1
    if "405b" in name:
        wanted["pytorch_cuda_alloc_conf"] = "expandable_segments:True"
    assert {key: getattr(settings, key) for key in wanted} == wanted
    assert config.exports.items() >= {(key, text) for key, text in settings.library_variables().items() if text}


@pytest.mark.parametrize("asked", ["FP8=0", "FP8_PROVIDER=torch", "CUDA_GRAPHS=1", "DEVICE=cpu"])
def test_a_setting_that_excludes_fp4_turns_off_a_configs_fp4(asked):
    config = load_config("llama_lora/GB200x8", None, [asked])
    assert not config.settings.needs_transformer_engine()
    assert config.notes == [f"the config's FP4=1 is off, because of {asked}"]
    assert load_config("llama_lora/GB200x8", None, [asked, "FP4=1"]).settings.fp4


@pytest.mark.parametrize("name", ["llama_lora/GB200x8", "llama31/GB200x8_8b"])
def test_fp4_set_to_0_turns_off_the_attention_that_came_with_it(monkeypatch, name):
    assert not load_config(name, None, ["FP4=0"]).settings.needs_transformer_engine()
    assert load_config(name, None, ["FP4=0", "FP8_ATTENTION=1"]).settings.fp8_attention
    monkeypatch.setenv("FP4", "0")
    assert not load_config(name).settings.needs_transformer_engine()


@pytest.mark.parametrize("asked", ["PP=2", "SHARDING=zero3"])
def test_a_layout_that_a_graph_cannot_capture_turns_off_a_configs_graphs(asked):
    config = load_config("llama_lora/GB200x72", None, ["CP=1", asked])
    assert not config.settings.cuda_graphs and config.notes == [
        f"the config's CUDA_GRAPHS=1 is off, because of {asked}"
    ]
    insisting = load_config("llama_lora/GB200x72", None, ["CP=1", asked, "CUDA_GRAPHS=1"]).settings
    assert insisting.unavailable() == [f"CUDA_GRAPHS=1 does not combine with {asked}. Set CUDA_GRAPHS=0."]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_gpu_config_runs_on_the_cpu_only_on_request(tiny, train, command):
    settings = {name: value for name, value in tiny["resnet"].items() if name != "DEVICE"} | {"GRADIENT_STEPS": 1}
    train("resnet/H100x1", settings, command=command).assert_refused("GPU", "DEVICE=cpu")
    result = train("resnet/H100x1", settings | {"DEVICE": "cpu", "NEXP": 1}, command=command)
    assert result.status < 2 and "CUDA_GRAPHS=1 is off, because of DEVICE=cpu" in result.err


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_is_the_same_when_exported(monkeypatch, name):
    settings, exported = load_config(name).settings, exports_after(name)
    monkeypatch.setattr(os, "environ", exported)
    config = load_config(exported["BENCHMARK"])
    assert (config.settings, config.notes) == (settings, []) and int(exported["WALLTIME"]) > 0


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shipped_configs_pass_shellcheck():
    subprocess.run(["shellcheck", *(ROOT / "configs").rglob("*.sh")], check=True)


@pytest.mark.parametrize("folder", ["configs/bert", "my/folder"])
@pytest.mark.parametrize("original", [RELEASED, shipped_configs()["bert/mini"]], ids=["released", "current"])
def test_a_copy_works_anywhere_and_undoes_the_config_before_it(tmp_path, original, folder):
    (tmp_path / "configs").mkdir()
    (tmp_path / folder).mkdir(parents=True)
    shutil.copy(RESET, tmp_path / "configs")
    copy = Path(shutil.copy(original, tmp_path / folder / "mine.sh"))
    config = load_config("bert", copy)
    assert (config.settings, config.notes) == (load_config("bert/mini").settings, [])
    assert exports_after(copy)["NEXP"] == exports_after(copy, shell="bash --posix")["NEXP"] == "3"
    after_another = exports_after("llama_lora/GB200x72", copy)
    assert "CP" not in after_another and after_another["NEXP"] == "3"
    assert exports_after("bert/H100x1", copy, "resnet/H100x1") == exports_after("resnet/H100x1")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_copy_outside_the_tree_gives_the_same_settings(tmp_path, newline):
    (copy := tmp_path / "mine.sh").write_text(shipped_configs()["resnet/H100x1"].read_text(), newline=newline)
    for assignments in ([], ["DEVICE=cpu"]):
        config, shipped = load_config("resnet", copy, assignments), load_config("resnet/H100x1", None, assignments)
        assert (config.settings, config.notes) == (shipped.settings, shipped.notes)


def test_another_trainers_config_leaves_no_batch_or_layout_behind(tmp_path):
    (theirs := tmp_path / "theirs.sh").write_text(
        "export DGXSYSTEM=theirs DGXNNODES=2 TENSOR_MODEL_PARALLEL=4 GLOBAL_BATCH_SIZE=64 PACKING_FACTOR=2"
    )
    assert exports_after(theirs, "resnet/H100x1") == exports_after("resnet/H100x1")


# These are not part of a batch, layout, precision, schedule or shape, so they stay after another trainer's config.
KEPT = """
    BACKBONE_DIR
    DATADIR EVALDIR LOGDIR SAVE_DIR LOAD_CKPT IMAGE_COLUMN TEXT_COLUMN HELD_OUT MLPERF_SUBMITTER MLPERF_STATUS
    COMPILE NUM_WORKERS CLEAR_CACHES ENERGY DROPOUT LORA_DROPOUT OPTIMIZER LARSETA LABELSMOOTHING LABEL_SMOOTH
    TARGET_MLM_ACCURACY TARGET_EVAL_LOSS STOP_THRESHOLD CHECK_FAST_PATHS MLPERF_RULESET TOKENIZER_PATH
    DATADIR_VAL
    CHECKPOINT_DIR CHECKPOINT_EVERY TENSORBOARD
"""
# Users often export these themselves, so the reset decides about each one separately.
DECIDED_SEPARATELY = "SEED TARGET NEXP MODEL NUMEPOCHS DEVICE PRECISION"
# Configs export these, although they are neither settings nor translated.
NOT_SETTINGS = "DGXSOCKETCORES DGXNSOCKET DGXHT SEGMENT NPAR START_STEPS DEFAULT_CUDA_GRAPHS DEFAULT_FP4"


def test_the_reset_lists_the_names_of_every_benchmark():
    """Add a new setting or spelling to the list in mlperf_train_reset.sh, or else to KEPT."""
    script = 'source "$0"; echo "$_mlperf_train_names"'
    listed = subprocess.check_output(["bash", "-c", script, RESET], text=True).split()
    names = set(NOT_SETTINGS.split())
    for family in families():
        kind = settings_class(family)
        names |= {*kind.names(), *translated_names(family)} - kind().library_variables().keys()
    assert sorted(listed) == sorted(names - {*KEPT.split(), *DECIDED_SEPARATELY.split()})
