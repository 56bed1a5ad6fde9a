"""The names in the configs of NVIDIA's submissions, and of those that build on them."""

import math
import re
from collections.abc import Callable

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Translation
from mlperf_train.settings import FP8_RECIPES

_LAYOUT_SPELLINGS = {
    "TENSOR_MODEL_PARALLEL": "TP",
    "PIPELINE_MODEL_PARALLEL": "PP",
    "CONTEXT_PARALLEL": "CP",
    "MICRO_BATCH_SIZE": "MBS",
}
SPELLINGS = {
    "bert": {"TARGET_MLM_ACCURACY": "TARGET"},
    "llama_lora": _LAYOUT_SPELLINGS,
    "llama31": _LAYOUT_SPELLINGS | {"TARGET_LOG_PPL": "TARGET"},
}
# The other names that the rules below read.
READ = {
    "bert": ["PACKING_FACTOR", "EXTRA_PARAMS", "WARMUP_PROPORTION", "EVAL_ITER_START_SAMPLES", "PHASE"],
    "llama_lora": ["SP", "SEQ_PARALLEL", "WARMUP", "WARMUP_RATIO", "LOAD_CKPT", "FP8_ACTIVATION"],
    "llama31": ["SP", "SEQ_PARALLEL", "USE_DIST_OPTIMIZER", "MAX_STEPS_FOR_LR_SCHED", "LOAD_CHECKPOINT"],
}
_HORIZON = 1_200_000
_HYPERPARAMETER_FLAGS = (
    r"learning_rate|batch_size|max_steps|warmup_(steps?|prop)|lamb_beta|weight_decay|max_seq|target|seed"
)


def translate(config: Translation) -> None:
    for rule in (_launch_defaults, *_RULES.get(config.family, ()), _recipe):
        rule(config)


def _launch_defaults(config: Translation) -> None:
    """NVIDIA's run.sub fills these in. Its configs for nodes of eight may leave DGXNGPU to it."""
    if not config.get("SEED"):
        config.texts["SEED"] = config.get("SEED_BASE")
    if not config.get("DGXNGPU") and re.search(r"_\d+x8x\d", config.get("DGXSYSTEM")):
        config.texts["DGXNGPU"] = "8"


def _recipe(config: Translation) -> None:
    if config.get("FP8_RECIPE").lower() == "tensorwise":
        config.texts["FP8_RECIPE"] = "current"
    if not config.is_on("FP8") and config.get("FP8_RECIPE").lower() not in FP8_RECIPES:
        config.texts["FP8_RECIPE"] = ""


def _lora_activations(config: Translation) -> None:
    """Some of NVIDIA's configs have both names."""
    if config.get("FP8_ACTIVATION") and config.is_open("FP8_ACT", to="FP8_ACTIVATION"):
        config.texts["FP8_ACT"] = config.get("FP8_ACTIVATION")
        config.respelled["FP8_ACT"] = "FP8_ACTIVATION"


def _llama_layout(config: Translation) -> None:
    if not config.is_on("INTERLEAVED_PIPELINE"):
        config.texts["INTERLEAVED_PIPELINE"] = ""
    switch = max("SP", "SEQ_PARALLEL", key=lambda name: (bool(config.get(name)), config.source(name)))
    if config.is_turned_off(switch) and config.get("TP") not in ("", "1"):
        config.notes.append(f"{switch}={config.get(switch)} is not available: with TP, sequence parallelism is on")


def _lora_start(config: Translation) -> None:
    _warmup_share(config, "WARMUP_RATIO", math.ceil)
    if config.qualifier("WARMUP", of="WARMUP_TRAIN_STEPS") and config.is_turned_off("WARMUP"):
        config.texts["WARMUP_TRAIN_STEPS"] = "0"  # WARMUP is about the untimed steps, not the learning rate.
    if config.is_turned_off("LOAD_CKPT"):
        raise InputError(f"{config.shown('LOAD_CKPT')} is not available: the base always comes from MODEL. Unset it.")


def _pretraining(config: Translation) -> None:
    if config.is_on("USE_DIST_OPTIMIZER") and config.is_open("SHARDING", to="USE_DIST_OPTIMIZER"):
        config.texts["SHARDING"] = "fsdp"
        config.notes.append("USE_DIST_OPTIMIZER becomes SHARDING=fsdp, which shards the weights as well")
    if config.get("MODEL_SIZE").lower() != "405b":
        return
    # NVIDIA states the horizon for a batch of 1152 and scales it, which is what our default does.
    if config.get("OPT_LR_DECAY_STEPS") == str(_HORIZON):
        config.texts["OPT_LR_DECAY_STEPS"] = ""
    # Given an interval, NVIDIA skips no evaluations.
    in_their_spelling = config.respelled.get("TP") == "TENSOR_MODEL_PARALLEL"
    if in_their_spelling and config.get("VAL_CHECK_INTERVAL") and not config.get("SKIP_EVALS"):
        config.texts["SKIP_EVALS"] = "0"


def _pretraining_start(config: Translation) -> None:
    if config.is_on("LOAD_CHECKPOINT") and not config.get("MODEL"):
        message = f"{config.shown('LOAD_CHECKPOINT')} names NeMo's weights: set MODEL to Hugging Face's form of them"
        if config.get("MODEL_SIZE").lower() != "405b":  # 405B asks for MODEL itself, and 8B would start from nothing.
            raise InputError(message)
        config.notes.append(message)
    # The entries that set it give the steps of the rules' horizon that remain after the warm-up.
    if config.qualifier("MAX_STEPS_FOR_LR_SCHED", of="OPT_LR_DECAY_STEPS"):
        horizon = config.count("OPT_LR_DECAY_STEPS", _HORIZON)
        if config.count("MAX_STEPS_FOR_LR_SCHED") not in (horizon, horizon - config.count("WARMUP_STEPS", 0, 0)):
            raise InputError(
                f"{config.shown('MAX_STEPS_FOR_LR_SCHED')} is not available: unset it, and set OPT_LR_DECAY_STEPS "
                "to the step at which the decay ends"
            )


def _bert_packing(config: Translation) -> None:
    """A packed BATCHSIZE counts rows. NVIDIA's trainer goes by its flags, and never reads PACKING_FACTOR."""
    flags, stated = (config.qualifier(name, of="BATCHSIZE") for name in ("EXTRA_PARAMS", "PACKING_FACTOR"))
    factor = stated or "1"
    if flags and config.source("EXTRA_PARAMS") >= config.source("PACKING_FACTOR"):
        rate = re.search(r"--average_packing_rate[= ]+(\S+)", flags)
        factor = "1" if "--packed_samples" not in flags else rate[1] if rate else "2"
        if stated not in ("", factor):
            config.notes.append(f"PACKING_FACTOR={stated} is ignored: by EXTRA_PARAMS, a row has {factor} sample(s)")
    if not re.fullmatch("[1-9]", factor):
        raise InputError(f"PACKING_FACTOR={factor} must be a whole number from 1 to 9")
    if factor != "1" and not config.get("BATCHSIZE"):
        raise InputError("a packed config must set BATCHSIZE, in rows")
    if factor != "1" and re.fullmatch("[0-9]{1,9}", rows := config.get("BATCHSIZE")):
        config.texts["BATCHSIZE"] = samples = str(int(rows) * int(factor))
        config.notes.append(f"BATCHSIZE={rows} packed rows become {samples}, since it counts samples here")
        config.texts["PACKED_ROWS"] = config.get("PACKED_ROWS") or "1"


def _bert_flags(config: Translation) -> None:
    flags = re.findall(r"--[\w-]+", config.get("EXTRA_PARAMS"))
    if "--use_transformer_engine2" in flags and config.is_open("FP8", to="EXTRA_PARAMS"):
        config.texts["FP8"] = "1"
        config.notes.append("--use_transformer_engine2 in EXTRA_PARAMS means FP8=1")
    # Its trainer takes the last of two flags, so one here would win over the config's own variable.
    if changing := [flag for flag in flags if re.search(_HYPERPARAMETER_FLAGS, flag)]:
        raise InputError(
            f"{changing[0]} in EXTRA_PARAMS would change the training: take it out, and export the setting"
        )
    read = "--packed_samples", "--average_packing_rate", "--use_transformer_engine2"
    if others := [flag for flag in flags if flag not in read]:
        config.notes.append(f"not available, and left out: the flags in EXTRA_PARAMS: {', '.join(others)}")


def _bert_schedule(config: Translation) -> None:
    for name in ("WARMUP_STEPS", "START_WARMUP_STEP"):  # NVIDIA's trainer reads them as floats.
        config.texts[name] = re.sub(r"\.0*$", "", config.get(name))
    _warmup_share(config, "WARMUP_PROPORTION", math.floor)
    if (first := config.get("EVAL_ITER_START_SAMPLES")) not in ("", config.get("EVAL_ITER_SAMPLES")):
        config.notes.append(f"EVAL_ITER_START_SAMPLES={first} is not available: evaluation starts after one interval")
    if config.get("PHASE") == "1":
        raise InputError("PHASE=1 is not available: the benchmark is phase 2")


def _warmup_share(config: Translation, name: str, rounded: Callable[[float], int]) -> None:
    """A share of MAX_STEPS, which counts where WARMUP_STEPS does not ask for a warm-up."""
    text = config.get(name)
    if not text or config.is_on("WARMUP_STEPS") or config.source(name) < config.source("WARMUP_STEPS"):
        return
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise InputError(f"{name}={text} must be a number from 0 to 1")
    if share:
        if not re.fullmatch("[0-9]{1,9}", config.get("MAX_STEPS")):
            raise InputError(f"{name}={text} is a share of MAX_STEPS, which must be set to a whole number")
        config.texts["WARMUP_STEPS"] = str(rounded(share * int(config.get("MAX_STEPS"))))


_RULES = {
    "bert": (_bert_packing, _bert_flags, _bert_schedule),
    "llama_lora": (_llama_layout, _lora_start, _lora_activations),
    "llama31": (_llama_layout, _pretraining, _pretraining_start),
}
