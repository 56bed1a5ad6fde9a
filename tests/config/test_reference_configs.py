"""Configs that use the names of MLCommons' reference or of Intel. The tests build them from the published values."""

import os
import subprocess

import pytest

from mlperf_train.commands.plan.submission import Submission
from mlperf_train.config.load import load_config
from mlperf_train.errors import InputError
from mlperf_train.parallel.layout import Layout
from tests.support.helpers import batch_and_layout

SMALL = "SIZE=8b GBS=32 MBS=2 NNODES=1 GPUS_PER_NODE=8 MAX_LR=5e-4 WARMUP_STEPS=128 EVAL_EVERY=12288 START_EVAL_AT=0 "
LARGE = "SIZE=405b GBS=1152 MBS=1 NNODES=72 GPUS_PER_NODE=8 "
INTELS = (
    "NUM_WORKERS_PER_HLS=8 NUM_WORKERS=16 BATCH_SIZE=256 BASE_LEARNING_RATE=9 WEIGHT_DECAY=0.00005 LR_MOMENTUM=0.9 "
    "WARMUP_EPOCHS=3 TRAIN_EPOCHS=35 LARS_DECAY_EPOCHS=36 EVAL_OFFSET_EPOCHS=3 EPOCHS_BETWEEN_EVALS=4"
)


def test_the_small_model_keeps_its_batch_learning_rate_and_evaluation_interval(load):
    settings = load("llama31", SMALL + "SEEDS='7 8 9' NEXP=3 PREPROCESSED_PATH=/c4").settings
    assert batch_and_layout(settings) == (32, Layout(dp=8, sharding="fsdp", shard_size=8))
    assert (settings.model_size, settings.lr, settings.mbs, settings.warmup_steps) == ("8b", 5e-4, 2, 128)
    assert (settings.val_check_interval, settings.skip_evals, settings.seed) == (384, 0, 7)
    assert (settings.device, str(settings.datadir)) == ("cuda", "/c4")


def test_the_large_model_gets_the_layout_that_the_reference_hard_codes(load):
    settings = load("llama31", LARGE + "USE_CKPT=1 FROM_HF=1 MODEL_CKPT=/weights").settings
    batch, layout = batch_and_layout(settings)
    assert (settings.model_size, settings.model, batch) == ("405b", "/weights", 1152)
    assert (layout.dp, layout.tp, layout.pp, layout.cp, layout.chunks) == (2, 8, 9, 4, 7)


def test_the_global_batch_stays_when_the_devices_change(load):
    assert batch_and_layout(load("llama31", SMALL, "DGXNNODES=2").settings)[0] == 32
    assert batch_and_layout(load("llama31", SMALL, "MINIBS=2").settings)[0] == 16


def test_intels_resnet_config_keeps_its_batch_and_schedule(from_file):
    settings = from_file("resnet", INTELS).settings
    assert (batch_and_layout(settings)[0], settings.device, settings.num_workers) == (4096, "hpu", None)
    assert (settings.lr, settings.numepochs, settings.eval_offset, settings.eval_period) == (9, 36, 2, 4)


@pytest.mark.parametrize(
    ("family", "text", "words"),
    [
        ("llama31", "SIZE=8b GBS=20 NNODES=1 GPUS_PER_NODE=8", "GBS=20 is not a multiple of the 8"),
        ("llama31", SMALL + "MINIBS=2", "MINIBS=2 and GBS=32 are one setting"),
        ("llama31", SMALL + "SEEDS='1 5' NEXP=2", "consecutive seeds"),
        ("llama31", LARGE + "USE_CKPT=1 FROM_HF=0 MODEL_CKPT=/weights", "never resumes"),
        ("llama31", SMALL + "START_STEPS=100", "START_STEPS=100 is not available"),
        ("llama31", "MODEL_SIZE=8b LOAD_CHECKPOINT=/nemo", "set MODEL"),
        ("llama_lora", "LORA_R=8", "LORA_R=8 is not available"),
        ("llama_lora", "LOAD_CKPT=False", "LOAD_CKPT=False is not available"),
        ("llama_lora", "USE_SYNTHETIC_DATA=1", "real data"),
        ("resnet", "BN_GROUP=4", "BN_GROUP=4 is not available"),
        ("bert", "EXTRA_PARAMS=--learning_rate=1", "--learning_rate in EXTRA_PARAMS"),
        ("bert", "MAX_STEP=3", "Did you mean MAX_STEPS"),
        ("bert", "GRADIENT_ACCUMULATION_STEPS=4", "Did you mean GRADIENT_STEPS"),
        ("resnet", "EPOCHS=3", "Did you mean NUMEPOCHS"),
    ],
)
def test_a_name_that_would_change_the_training_is_never_ignored(load, family, text, words):
    with pytest.raises(InputError, match=words):
        load(family, text)


@pytest.mark.parametrize("text", ["lr=1", "ADAM_BETA2=0.9", "OPTIM=sgd", "LORA_R=8", "data_dir=/mine"])
def test_a_file_is_checked_for_more_names_than_the_environment(from_file, text):
    with pytest.raises(InputError, match=f"{text.partition('=')[0]} is not a setting of bert"):
        from_file("bert", text)


def test_other_programs_variables_do_no_harm(export):
    export("SIZE=large NNODES=4 GPUS_PER_NODE=8 COMPILER=gcc DATA_DIR=/other WANDB_MODE=offline MODE=fast")
    assert load_config("resnet/mini").settings.dgxnnodes == load_config("resnet").settings.dgxnnodes == 1


def test_a_clusters_own_counts_do_not_stop_a_job(export):
    export("DGXNNODES=2 DGXNGPU=4 NUM_NODES=16 NUM_GPUS=8 NPROC_PER_NODE=1 NUM_THREADS=4 ACCUMULO_VERSION=2.1")
    config = load_config("llama31")
    assert (config.settings.dgxnnodes, config.settings.dgxngpu) == (2, 4)
    assert [note.split()[2] for note in config.notes] == ["NPROC_PER_NODE=1", "NUM_GPUS=8", "NUM_NODES=16"]


@pytest.mark.parametrize("text", ["NUM_GPUS=8", "DGXNGPU=4 DGXNGPUS=8"])
def test_a_count_that_was_meant_for_us_is_rejected(load, text):
    with pytest.raises(InputError, match="Did you mean DGXNGPU"):
        load("bert", text)


def test_a_global_batch_that_the_file_overrides_is_reported_as_overridden(export):
    export("GLOBAL_BATCH_SIZE=512")
    config = load_config("resnet/mini")
    assert config.settings.batchsize == 64 and "GLOBAL_BATCH_SIZE" in config.superseded
    assert config.notes == ["config_mini.sh overrides the exported GLOBAL_BATCH_SIZE; --set wins over the file"]


@pytest.mark.parametrize(
    ("system", "device"),
    [("DGXH100_1x8x4xtp4", "cuda"), ("XE9680xH200", "cuda"), ("HLS-Gaudi2", "hpu"), ("laptop", "auto")],
)
def test_the_system_name_selects_the_device(load, system, device):
    assert load("llama_lora", f"DGXSYSTEM={system}").settings.device == device
    assert load("llama_lora", f"DGXSYSTEM={system}", "DEVICE=cpu").settings.device == "cpu"


@pytest.mark.parametrize(
    ("family", "text", "assignments"),
    [
        ("llama31", f"export {SMALL}", []),
        ("llama31", f"export {SMALL}", ["MINIBS=2", "DGXNNODES=2", "LR=0.001"]),
        ("llama31", "export TP=2 DGXNGPU=4", ["TENSOR_MODEL_PARALLEL=4", "GPUS_PER_NODE=8"]),
        ("bert", "half=4; LR=0.5; BATCHSIZE=$((2 * half)); export MAX_STEPS=$BATCHSIZE", []),
        ("resnet", INTELS, []),
    ],
)
def test_the_lines_that_plan_prints_give_a_job_the_planned_settings(tmp_path, monkeypatch, family, text, assignments):
    (file := tmp_path / "config.sh").write_text(text)
    planned = load_config(family, file, assignments)
    script = "; ".join([*Submission(planned, file, assignments).setup(), "env -0"])
    listing = subprocess.check_output(["bash", "-ec", script], text=True)
    monkeypatch.setattr(os, "environ", dict(entry.split("=", 1) for entry in listing.strip("\0").split("\0")))
    assert load_config(family).settings == planned.settings
    assert int(os.environ["DGXNNODES"]) == planned.settings.dgxnnodes
    assert int(os.environ["DGXNGPU"]) == planned.settings.dgxngpu
