"""Config files, the environment and `--set` become typed settings."""

import os
from pathlib import Path

import pytest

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
def test_line_endings_and_encodings_change_no_value(tmp_path, encode):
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
def test_a_line_that_would_lose_a_setting_is_rejected(tmp_path, line):
    with pytest.raises(InputError, match=r"config_x\.sh"):
        load(tmp_path, f"export MAX_STEPS=5\n{line}\n")


def test_a_computed_system_name_may_be_empty(tmp_path):
    found = load(tmp_path, "export DGXSYSTEM=$(basename ${BASH_SOURCE[1]}) DGXNSOCKET=2 LR=0.5").settings
    assert (found.dgxsystem, found.device, found.lr) == ("unknown", "cuda", 0.5)


def test_a_missing_common_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"missing\.sh: No such file or directory$"):
        load(tmp_path, "source missing.sh")


def test_an_empty_file_is_an_error(tmp_path):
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
def test_shell_options_traps_and_output_change_no_value(tmp_path, line):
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


@pytest.mark.parametrize("path", sorted(ROOT.glob("logs/examples/*/config_0.sh")), ids=lambda path: path.parent.name)
def test_stored_resolved_configs_load_without_losing_a_setting(path):
    config = load_config(path.parent.name.removesuffix("_mini"), path)
    assert config.notes == [] and config.settings.seed == read_log(path.with_name("result_0.txt")).value("seed")
    stored = {line for line in path.read_text().splitlines() if line.startswith("export ") and "BENCHMARK=" not in line}
    assert stored <= set(config.settings.as_shell().splitlines())


def test_a_config_of_another_benchmark_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK", "resnet")
    with pytest.raises(InputError, match="config of resnet, not of bert"):
        load(tmp_path, "export BENCHMARK=resnet")
    with pytest.raises(InputError, match="config is of resnet, not of bert"):
        load_config("bert")
    assert load(tmp_path, "export LR=3").settings.lr == 3
