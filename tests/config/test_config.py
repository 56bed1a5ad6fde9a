"""From config files, the environment and `--set` to settings."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mlperf_train.config.load import load_config, shipped_configs
from mlperf_train.errors import InputError
from mlperf_train.mllog.reader import read_log
from tests.support.helpers import ROOT, settings_of

COMMON = "export LR=0.5\nexport MAX_STEPS=10\n"
CONFIG = """#!/bin/bash
source "$(dirname "${BASH_SOURCE[0]}")/config_common.sh"
echo "a banner"
declare -x DGXNGPU="4"  # a comment
export MAX_STEPS=$((MAX_STEPS * DGXNGPU))
export DGXSYSTEM=$(basename "${BASH_SOURCE[0]}" .sh)
export DEVICE=CPU CLEAR_CACHES=True \\
    DATADIR="/data/my set"
BATCHSIZE=12
"""


def load(folder, text, family="bert", assignments=(), encode=str.encode):
    (folder / "config_common.sh").write_bytes(encode(COMMON))
    (folder / "config_x.sh").write_bytes(encode(text))
    return load_config(family, folder / "config_x.sh", assignments)


def test_a_config_is_read_as_bash_reads_it(tmp_path):
    (folder := tmp_path / "my $configs").mkdir()
    config = load(folder, CONFIG)
    found = config.settings
    assert (found.lr, found.max_steps, found.batchsize, found.dgxsystem) == (0.5, 40, 12, "config_x")
    assert (found.device, found.clear_caches, found.datadir) == ("cpu", True, Path("/data/my set"))
    assert config.notes == []


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: f"Settings for our cluster\n\n{text}\n# café\n".encode("latin-1"),
    ],
)
def test_files_as_people_save_them(tmp_path, encode):
    assert load(tmp_path, CONFIG, encode=encode).settings == load(tmp_path, CONFIG).settings


@pytest.mark.parametrize(
    "line",
    [
        "LR = 3",
        "export LR = 3",
        "export LR= 3",
        "LR= 3",
        "LR: 3",
        'export LR="3',
        "source missing.sh",
        "exit 0",
        "if true; then",
        "\0",
    ],
)
def test_a_line_that_would_lose_a_setting_is_refused(tmp_path, line):
    with pytest.raises(InputError, match=r"config_x\.sh"):
        load(tmp_path, f"export MAX_STEPS=5\n{line}\n")


def test_a_system_whose_name_comes_out_empty_is_no_fault(tmp_path):
    found = load(tmp_path, "export DGXSYSTEM=$(basename ${BASH_SOURCE[1]}) DGXNSOCKET=2 LR=0.5").settings
    assert (found.dgxsystem, found.device, found.lr) == ("unknown", "cuda", 0.5)


def test_a_missing_common_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"missing\.sh: No such file or directory$"):
        load(tmp_path, "source missing.sh")


def test_an_empty_file_is_not_taken_for_the_defaults(tmp_path):
    with pytest.raises(InputError, match="is empty"):
        load(tmp_path, "")


def test_set_wins_over_the_file_and_the_file_over_the_environment(tmp_path, monkeypatch):
    for name, value in {"LR": "9", "MAX_STEPS": "9", "SEED": "9"}.items():
        monkeypatch.setenv(name, value)
    config = load(tmp_path, COMMON, assignments=["MAX_STEPS=2", "MAX_STEPS=3"])
    assert (config.settings.lr, config.settings.max_steps, config.settings.seed) == (0.5, 3, 9)
    assert config.notes == [
        "from the environment: SEED=9",
        "config_x.sh overrides the exported LR; --set wins over the file",
    ]
    assert load_config("bert").settings.lr == 9


def test_names_without_effect_are_listed(tmp_path):
    [note] = load(tmp_path, "export WALLTIME=5 CONT=image COLOUR=red LOG_DIR=here NCCL_DEBUG=WARN").notes
    assert ": COLOUR, LOG_DIR." in note and "Did you mean LOGDIR?" in note


@pytest.mark.parametrize(
    "line",
    [
        "set -eux",
        "set -av; PS4='LR = '; set -x",
        "echo 'loading modules' >&2",
        "exec >/dev/null 2>&1",
        "trap 'echo done' EXIT; IFS=,; PATH=/usr/bin:/bin",
        "cd /; shopt -s nullglob",
        "module load cuda/12.8",
    ],
)
def test_what_else_a_file_does_to_its_shell_changes_no_value(tmp_path, line):
    assert load(tmp_path, CONFIG.replace("echo", f"{line}\necho")).settings == load(tmp_path, CONFIG).settings


def test_a_librarys_variables_reach_the_run(tiny, train, tmp_path, monkeypatch, on_marker):
    (file := tmp_path / "config.sh").write_text("export NCCL_DEBUG=WARN NCCL_MIN_CTAS=32; unset UCX_TLS")
    monkeypatch.setenv("UCX_TLS", "tcp")
    seen = {}
    on_marker("run_start", lambda: seen.update(os.environ))
    result = train("bert", tiny["bert"], "--config", file)
    assert (seen["NCCL_DEBUG"], seen["NCCL_MIN_CTAS"], "UCX_TLS" in seen) == ("WARN", "32", False)
    assert "export NCCL_MIN_CTAS=32\n" in (result.logdir / "config_0.sh").read_text()


@pytest.mark.parametrize(
    ("name", "assignment", "words"),
    [
        ("resnet/mini", "NUMEPOCH=3", "Did you mean NUMEPOCHS"),
        ("resnet/mini", "lr=3", "Did you mean LR"),
        ("resnet/mini", "LR", "NAME=VALUE"),
        ("resnet/mimi", "LR=1", "Did you mean resnet/mini"),
        ("resnet/mini", "LR=0,5", "LR=0,5 must be a number"),
        ("resnet/mini", "LR=nan", "LR=nan must be a number"),
        ("resnet/mini", "BATCHSIZE=1.5", "whole number"),
        ("resnet/mini", "GRADIENT_STEPS=5", "BATCHSIZE=64 is not a multiple of GRADIENT_STEPS=5"),
        ("resnet/mini", "GRADIENT_STEPS=64", "batch norm"),
        ("resnet/mini", "WARMUP_EPOCHS=99", "NUMEPOCHS"),
        ("resnet/mini", "TARGET=90", "TARGET=90 cannot be reached"),
        ("resnet/mini", "OPTIMIZER=sgd", "lars"),
        ("bert/mini", "NEXP=0", "NEXP=0 must be at least 1"),
        ("bert/mini", "SEED=-1", "SEED"),
        ("bert/mini", "DEVICE=tpu", "auto, cpu, cuda, hpu"),
        ("bert/mini", "TP=2", "TP=2 is not available for bert"),
        ("resnet/mini", "SHARDING=zero3", "SHARDING=zero3 is not available for resnet"),
        ("llama_lora/DGXH100", "SHARDING=zero3", "does not combine with TP=4"),
        ("llama_lora/mini", "SHARD_SIZE=2", "needs SHARDING=fsdp"),
        ("llama31/mini", "TENSOR_PARALLEL=2", "Did you mean TENSOR_PARALLEL_SIZE"),
        ("llama_lora/mini", "MBS=2", "MINIBS=1 is not a multiple of MBS=2"),
    ],
)
def test_an_impossible_setting_is_named(name, assignment, words):
    with pytest.raises(InputError, match=words):
        load_config(name, None, [assignment])


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_resolve_and_users_text_stays_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert load_config(name).notes == []
    settings = settings_of(
        name, {"DATADIR": "a b/$(touch made) 'c' BASH_SOURCE", "MLPERF_SUBMITTER": "`touch made`\nA&B"}
    )
    assert load(tmp_path, settings.as_shell(), settings.family).settings == settings
    assert not (tmp_path / "made").exists()


def exports_after(*names):
    script = 'set -eu; for file; do source "$file"; done; env -0'
    command = ["bash", "-c", script, "bash", *(shipped_configs()[name] for name in names)]
    return dict(entry.split("=", 1) for entry in subprocess.check_output(command, text=True).strip("\0").split("\0"))


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_leaves_nothing_behind(name):
    """The narrowest config follows, so whatever the first one sets would show."""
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
    command = ["bash", "-ec", script, "bash", shipped_configs()[first], shipped_configs()["llama_lora/GB200x72"]]
    kept, dropped = (subprocess.check_output([*command, step], text=True) for step in (f"export {name}={value}", ":"))
    assert kept.strip() == value != dropped.strip()


GPU_CONFIGS = [name for name in shipped_configs() if "mini" not in name and "Gaudi" not in name]


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_a_gpu_config_is_the_tuned_one(name):
    config = load_config(name)
    settings, family = config.settings, config.settings.family
    wanted = {
        "resnet": {"cuda_graphs": True},
        "bert": {"cuda_graphs": True, "fp8": True, "packed_rows": True, "nccl_graph_register": "0"},
        "llama_lora": {"fp8": True, "fp8_act": True, "torch_nccl_high_priority": "1", "nccl_min_ctas": "32"},
        "llama31": {"fp8": True, "recompute": False, "nccl_graph_register": "0"},
    }.get(family, {}) | {"device": "cuda"}
    if "405b" in name:
        wanted["pytorch_cuda_alloc_conf"] = "expandable_segments:True"
    assert {key: getattr(settings, key) for key in wanted} == wanted
    assert config.exports.items() >= {(key, text) for key, text in settings.library_variables().items() if text}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["run", "bench"])
def test_a_gpu_config_takes_the_cpu_only_when_told_to(tiny, train, command):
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


@pytest.mark.parametrize("path", sorted(ROOT.glob("logs/examples/*/config_0.sh")), ids=lambda path: path.parent.name)
def test_stored_resolved_configs_still_open_whole(path):
    config = load_config(path.parent.name.removesuffix("_mini"), path)
    assert config.notes == [] and config.settings.seed == read_log(path.with_name("result_0.txt")).value("seed")
    stored = {line for line in path.read_text().splitlines() if line.startswith("export ") and "BENCHMARK=" not in line}
    assert stored <= set(config.settings.as_shell().splitlines())


def test_a_config_of_another_benchmark_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK", "resnet")
    with pytest.raises(InputError, match="config of resnet, not of bert"):
        load(tmp_path, "export BENCHMARK=resnet")
    with pytest.raises(InputError, match="config is of resnet, not of bert"):
        load_config("bert")
    assert load(tmp_path, "export LR=3").settings.lr == 3


def test_a_copy_of_a_shipped_config_works_anywhere(tmp_path):
    (tmp_path / "mine.sh").write_text(shipped_configs()["resnet/mini"].read_text())
    assert load_config("resnet", tmp_path / "mine.sh").settings == load_config("resnet/mini").settings


def test_a_copy_forgets_the_config_before_it(tmp_path):
    (tmp_path / "mine.sh").write_text(shipped_configs()["llama_lora/B200x1"].read_text())
    script = 'source "$1"; source "$2"; echo "${CP-unset}"'
    command = ["bash", "-c", script, "-", shipped_configs()["llama_lora/GB200x72"], tmp_path / "mine.sh"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "unset\n"
