"""Configs that use NVIDIA's names. The tests build them from the published values."""

import pytest

from mlperf_train.benchmarks.llama31.schedule import closed_division_breaches, schedule_of
from mlperf_train.config.load import load_config
from mlperf_train.errors import InputError
from mlperf_train.parallel.layout import Layout
from tests.support.helpers import batch_and_layout

PACKED = "DGXNGPU=8 BATCHSIZE=48 PACKING_FACTOR=2 EXTRA_PARAMS='--pad_fmha --packed_samples' "
LONG = "TENSOR_MODEL_PARALLEL={} PIPELINE_MODEL_PARALLEL={} CONTEXT_PARALLEL={} MICRO_BATCH_SIZE={} "
LARGE = "MODEL_SIZE=405b INTERLEAVED_PIPELINE=8 MAX_STEPS=500 MIN_LR=8e-7 OPT_LR_DECAY_STEPS=1200000 "
PUBLISHED = [
    (
        "resnet",
        "DGXNGPU=8 BATCHSIZE=400 LR=11.0 WARMUP_EPOCHS=2 NUMEPOCHS=37 WD=5.0e-05 EVAL_OFFSET=2 EVAL_PERIOD=4",
        (3200, Layout(dp=8)),
        {"lr": 11, "wd": 5e-5, "numepochs": 37},
    ),
    (
        "bert",
        PACKED + "LR=0.00096 MAX_STEPS=3680 OPT_LAMB_BETA_1=0.60466 OPT_LAMB_BETA_2=0.85437 WARMUP_PROPORTION=0.0",
        (768, Layout(dp=8)),
        {"lr": 0.00096, "max_steps": 3680, "warmup_steps": 0, "opt_lamb_beta_2": 0.85437},
    ),
    (
        "llama_lora",
        "DGXNGPU=8 MINIBS=4 TP=4 PP=1 CP=1 SP=1 FP8=True LR=0.0005 MAX_STEPS=896 WARMUP=True",
        (8, Layout(dp=2, tp=4)),
        {"lr": 0.0005, "max_steps": 896, "warmup_steps": 0, "fp8": True},
    ),
    ("llama_lora", "DGXNGPU=8 MINIBS=1 FP8_ACT=1 LR=0.00055 MAX_STEPS=800", (8, Layout(dp=8)), {"lr": 0.00055}),
    (
        "llama_lora",
        "DGXNNODES=2 DGXNGPU=4 MINIBS=2 CP=2 SP=0 FP4=True FP8=False LR=0.0006 MAX_STEPS=700",
        (8, Layout(dp=4, cp=2)),
        {"max_steps": 700, "fp4": True, "fp8": False},
    ),
    (
        "llama31",
        LONG.format(1, 1, 1, 2) + "DGXNNODES=2 DGXNGPU=4 MINIBS=2 MODEL_SIZE=8b INTERLEAVED_PIPELINE=null "
        "LR=0.0004 WARMUP_STEPS=16 VAL_CHECK_INTERVAL=768 OPT_LR_DECAY_STEPS=1200000 TARGET_LOG_PPL=3.4",
        (16, Layout(dp=8)),
        {"mbs": 2, "warmup_steps": 16, "val_check_interval": 768, "target": 3.4},
    ),
    (
        "llama31",  # This one leaves DGXNGPU to run.sub.
        LONG.format(8, 8, 2, 1) + LARGE + "DGXSYSTEM=DGXH100_64x8x288xtp8pp8cp2 DGXNNODES=64 MINIBS=288",
        (1152, Layout(dp=4, tp=8, pp=8, cp=2, chunks=8)),
        {"mbs": 1, "max_steps": 500},
    ),
    (
        "llama31",
        LONG.format(4, 8, 2, 1) + LARGE + "DGXNNODES=128 DGXNGPU=4 MINIBS=144 TP_PP_DP_MAPPING=True "
        "USE_DIST_OPTIMIZER=True",
        (1152, Layout(dp=8, tp=4, pp=8, cp=2, chunks=8, dp_last=True, sharding="fsdp", shard_size=16)),
        {"model_size": "405b"},
    ),
]


@pytest.mark.parametrize(("family", "text", "expected", "values"), PUBLISHED)
def test_published_configs_keep_their_batch_layout_and_schedule(load, family, text, expected, values):
    settings = load(family, text).settings
    assert batch_and_layout(settings) == expected
    assert {name: getattr(settings, name) for name in values} == values


@pytest.mark.parametrize(("family", "text"), [case[:2] for case in PUBLISHED])
def test_a_resolved_config_is_not_translated_again(export, tmp_path, family, text):
    export(text)
    settings = load_config(family).settings
    (tmp_path / "config_0.sh").write_text(settings.as_shell())
    assert load_config(family, tmp_path / "config_0.sh").settings == settings


def test_405b_scales_its_horizon_with_the_batch(load):
    settings = load("llama31", LONG.format(4, 8, 2, 1) + LARGE).settings
    assert schedule_of(settings, 1280).horizon == 1_080_000
    assert closed_division_breaches(settings, 1280) == []


def test_405b_with_an_interval_skips_nothing_in_nvidias_spelling(from_file):
    text = LARGE + "VAL_CHECK_INTERVAL=10 "
    assert schedule_of(from_file("llama31", text + "TENSOR_MODEL_PARALLEL=1").settings, 1152).first_evaluation == 10
    assert schedule_of(from_file("llama31", text + "TP=1").settings, 1152).first_evaluation == 150


@pytest.mark.parametrize("family", ["llama_lora", "llama31"])
def test_either_llama_takes_either_spelling(load, family):
    settings = load(
        family, "TP=2 PIPELINE_MODEL_PARALLEL=4 CONTEXT_PARALLEL=8 CP=8 MINIBS=6 MICRO_BATCH_SIZE=3"
    ).settings
    assert (settings.tp, settings.pp, settings.cp, settings.mbs) == (2, 4, 8, 3)


@pytest.mark.parametrize(("low", "high"), [("TP", "TENSOR_MODEL_PARALLEL"), ("TENSOR_MODEL_PARALLEL", "TP")])
def test_precedence_holds_across_spellings(export, from_file, low, high):
    export(f"{low}=2 {high}=4")
    assert from_file("llama31", f"{high}=4").settings.tp == 4
    assert from_file("llama31", f"{low}=2").settings.tp == 2
    assert from_file("llama31", f"{low}=2", f"{high}=8").settings.tp == 8
    assert load_config("llama31", None, [f"{high}="]).settings.tp == 1


def test_unsupported_options_get_a_note(load):
    asked = "FP8_DPA=1 FP8_AMAX_HISTORY=4 HEALING_PRECISION=FP8_DS MCORE_CUDA_GRAPH=1 MC_TP_OVERLAP_AG=True SP=0"
    asked += " SLOW_DATADIR=/far"
    supported = "TP_COMM_OVERLAP=True FP4_RECIPE=nvfp4 FP8_HYBRID=True FP8_ACTIVATION=True LAYER_CUDA_GRAPH=0"
    supported += " HEALING_ITER=350"
    notes = load("llama_lora", f"{asked} {supported} TP=2 FP4=True FP8_PARAM_GATHER=False").notes
    reported = " ".join(note for note in notes if "not available" in note)
    assert [word for word in asked.split() if word.partition("=")[0] not in reported] == []
    assert [word for word in [*supported.split(), "FP8_PARAM_GATHER"] if word.partition("=")[0] in reported] == []
    assert "no effect" not in " ".join(notes)


@pytest.mark.parametrize(
    ("text", "assignments", "steps"),
    [
        ("FP4=True HEALING_ITER=350", [], 349),
        ("FP4=True HEALING_ITER=350", ["FP4_STEPS=100"], 100),
        ("FP4=True HEALING_ITER=350", ["FP4_STEPS="], None),
        ("FP4=True HEALING_ITER=0", [], None),
        ("FP4=True HEALING_ITER=late", [], None),
        ("FP8=True HEALING_ITER=350", [], None),
    ],
)
def test_healing_iter_is_the_first_step_in_fp8(load, text, assignments, steps):
    assert load("llama_lora", text, *assignments).settings.fp4_steps == steps


def test_a_leftover_healing_iter_does_not_change_a_file(export, from_file):
    export("HEALING_ITER=350")
    assert from_file("llama_lora", "FP4=1").settings.fp4_steps is None


def test_fp8_dpa_points_to_our_setting_and_needs_no_library(from_file):
    config = from_file("llama_lora", "FP8=True FP8_DPA=1 NVTE_FP8_DPA_BWD=1")
    assert not config.settings.fp8_attention and "FP8_ATTENTION=1" in " ".join(config.notes)
    assert from_file("llama_lora", "FP8=True FP8_DPA=1 NVTE_FP8_DPA_BWD=1", "FP8_ATTENTION=1").notes == []


def test_set_turns_off_an_unsupported_option(from_file):
    off = ["FP8_DPA=0", "MCORE_CUDA_GRAPH=0", "SEQ_PARALLEL=1"]
    assert from_file("llama_lora", "FP8_DPA=True MCORE_CUDA_GRAPH=1 TP=2 SP=0", *off).notes == []


def test_berts_flags_become_settings_or_get_a_note(load):
    text = "BATCHSIZE=8 EXTRA_PARAMS='--use_cuda_graph --use_transformer_engine2 --pad_fmha' EVAL_ITER_START_SAMPLES=5"
    config, off = load("bert", text), load("bert", text, "FP8=0").settings
    assert config.settings.fp8 and not off.fp8
    assert all(word in " ".join(config.notes) for word in ("--use_cuda_graph, --pad_fmha", "EVAL_ITER_START_SAMPLES=5"))


@pytest.mark.parametrize(
    ("family", "text", "name", "value"),
    [
        ("bert", "BATCHSIZE=8 PACKING_FACTOR=2", "batchsize", 16),
        ("bert", "BATCHSIZE=8 PACKING_FACTOR=1 EXTRA_PARAMS=--packed_samples", "batchsize", 16),
        ("bert", "BATCHSIZE=8 PACKING_FACTOR=2 EXTRA_PARAMS=--unpad", "batchsize", 8),
        ("bert", "BATCHSIZE=8 EXTRA_PARAMS='--packed_samples --average_packing_rate=3'", "batchsize", 24),
        ("bert", "MAX_STEPS=105 WARMUP_PROPORTION=0.1 WARMUP_STEPS=0.0", "warmup_steps", 10),
        ("bert", "MAX_STEPS=105 WARMUP_PROPORTION=0.1 WARMUP_STEPS=7", "warmup_steps", 7),
        ("bert", "TARGET_MLM_ACCURACY=0.7", "target", 0.7),
        ("llama_lora", "MAX_STEPS=105 WARMUP_RATIO=0.1", "warmup_steps", 11),
        ("llama_lora", "WARMUP=False WARMUP_TRAIN_STEPS=5", "warmup_train_steps", 0),
        ("llama31", "USE_DIST_OPTIMIZER=True SHARDING=zero1", "sharding", "zero1"),
        ("llama31", "FP8=True FP8_RECIPE=tensorwise", "fp8_recipe", "current"),
        ("llama31", "FP8=False FP8_RECIPE=blockwise", "fp8_recipe", "auto"),
        ("llama_lora", "FP8_ACTIVATION=True", "fp8_act", True),
        ("llama_lora", "FP8_ACTIVATION=True FP8_ACT=1", "fp8_act", True),
        ("llama_lora", "FP8_ACTIVATION=True FP8_ACT=0", "fp8_act", False),
        ("llama_lora", "MCORE_CUDA_GRAPH=1", "cuda_graphs", False),
        ("llama31", "SEED_BASE=7", "seed", 7),
        ("llama31", "SEED_BASE=7 SEED=9", "seed", 9),
    ],
)
def test_derived_values(load, family, text, name, value):
    assert getattr(load(family, text).settings, name) == value


def test_set_counts_rows_in_a_packed_config(load):
    assert load("bert", PACKED, "BATCHSIZE=10").settings.batchsize == 20


@pytest.mark.parametrize(
    ("family", "text", "words"),
    [
        ("llama31", "TP=2 TENSOR_MODEL_PARALLEL=4", "TP=2 and TENSOR_MODEL_PARALLEL=4 are one setting"),
        ("llama31", "CONTEXT_PARALLEL=two", "whole number .*CP is CONTEXT_PARALLEL"),
        ("bert", "BATCHSIZE=8 PACKING_FACTOR=1.5", "PACKING_FACTOR=1.5"),
        ("bert", "BATCHSIZE=x PACKING_FACTOR=2", "BATCHSIZE=x must be a whole number"),
        ("bert", "PACKING_FACTOR=2", "set BATCHSIZE"),
        ("bert", "MAX_STEPS=9 WARMUP_PROPORTION=nan", "WARMUP_PROPORTION=nan"),
        ("llama_lora", "WARMUP_RATIO=0.1", "fraction of MAX_STEPS"),
    ],
)
def test_an_error_shows_the_name_that_the_user_wrote(load, family, text, words):
    with pytest.raises(InputError, match=words):
        load(family, text)


def test_an_error_mentions_only_the_spellings_of_its_own_settings(from_file):
    with pytest.raises(InputError, match=r"^VAL_MBS=0 must be at least 1$"):
        from_file("llama31", "MICRO_BATCH_SIZE=1 VAL_MBS=0")


def test_a_common_file_can_name_the_config_that_sourced_it(tmp_path):
    (tmp_path / "common.sh").write_text('export DGXSYSTEM=$(basename "${BASH_SOURCE[1]}" .sh)\n')
    (tmp_path / "rack.sh").write_text('source "$(dirname "${BASH_SOURCE[0]}")/common.sh"\n')
    assert load_config("llama_lora", tmp_path / "rack.sh").settings.dgxsystem == "rack"
