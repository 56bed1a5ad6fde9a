"""Read NVIDIA's LoRA configs, and the options of MLCommons' reference written in upper case."""

import math
import re

from mlperf_train.benchmarks.llm.dialect import LAYOUT_SPELLINGS, SEQUENCE_PARALLEL_NAMES, nvidia_layout
from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation, derive_warmup_steps

_BY_THE_RULES = "the rules fix it"


def _warmup(config: Translation) -> None:
    derive_warmup_steps(config, "WARMUP_RATIO", math.ceil)
    if config.qualifier("WARMUP", of="WARMUP_TRAIN_STEPS") and config.is_turned_off("WARMUP"):
        config.texts["WARMUP_TRAIN_STEPS"] = "0"  # WARMUP switches the untimed steps, not the learning rate's warm-up.


def _base_model(config: Translation) -> None:
    if config.is_turned_off("LOAD_CKPT"):
        raise InputError(f"{config.shown('LOAD_CKPT')} is not available: the base always comes from MODEL. Unset it.")


def _fp8_activations(config: Translation) -> None:
    """FP8_ACTIVATION is not a plain spelling, because some of NVIDIA's configs also set FP8_ACT, which then wins."""
    if config.get("FP8_ACTIVATION") and config.may_derive("FP8_ACT", "FP8_ACTIVATION"):
        config.texts["FP8_ACT"] = config.get("FP8_ACTIVATION")
        config.respelled["FP8_ACT"] = "FP8_ACTIVATION"


def _healing(config: Translation) -> None:
    """HEALING_ITER is the first step in FP8, counted from 1. NVIDIA's trainer never switches for a value below 2."""
    first = config.qualifier("HEALING_ITER", of="FP4")
    switches = config.is_on("FP4") and re.fullmatch("[0-9]{1,9}", first) and int(first) > 1
    if switches and config.may_derive("FP4_STEPS", "HEALING_ITER"):
        config.derive("FP4_STEPS", str(int(first) - 1), "HEALING_ITER")


DIALECT = Dialect(
    spellings=LAYOUT_SPELLINGS | {"TENSOR_PARALLEL_SIZE": "TP", "TARGET_EVAL_LOSS": "TARGET"},
    reads=(*SEQUENCE_PARALLEL_NAMES, "WARMUP", "WARMUP_RATIO", "LOAD_CKPT", "FP8_ACTIVATION"),
    fixed={
        "MAX_SEQLEN MAX_SEQ_LEN": ("8192", "the data gives the length of a row"),
        "LORA_R LORA_RANK": ("16", _BY_THE_RULES),
        "LORA_ALPHA": ("32", _BY_THE_RULES),
        "WD WEIGHT_DECAY": ("0.0001", _BY_THE_RULES),
        "MAX_GRAD_NORM": ("0.3", _BY_THE_RULES),
        "LR_SCHEDULER_TYPE": ("cosine", _BY_THE_RULES),
        "LORA_TARGET_MODULES": ("qkv_proj,o_proj", _BY_THE_RULES),
    },
    rules=(nvidia_layout, _warmup, _base_model, _fp8_activations, _healing),
    signs=("MBS", "TP", "SKIP_EVALS"),
    kernel_switches=("LORA_A2A", r"NEMO_LORA_\w+"),
    hyperparameter_words=("LORA",),
)
