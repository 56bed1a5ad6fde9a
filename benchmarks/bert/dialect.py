"""Read NVIDIA's BERT configs."""

import math
import re

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation, derive_warmup_steps

_HYPERPARAMETERS = r"learning_rate|batch_size|max_steps|warmup_(steps?|prop)|lamb_beta|weight_decay|max_seq|target|seed"


def _packing(config: Translation) -> None:
    """Convert a packed BATCHSIZE from rows to samples. The flags win, as NVIDIA's trainer ignores PACKING_FACTOR."""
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


def _extra_params(config: Translation) -> None:
    flags = re.findall(r"--[\w-]+", config.get("EXTRA_PARAMS"))
    if "--use_transformer_engine2" in flags and config.may_derive("FP8", "EXTRA_PARAMS"):
        config.texts["FP8"] = "1"
        config.notes.append("--use_transformer_engine2 in EXTRA_PARAMS means FP8=1")
    # NVIDIA's trainer takes the last of two equal flags, so there a flag in EXTRA_PARAMS overrides the variable.
    if hyperparameters := [flag for flag in flags if re.search(_HYPERPARAMETERS, flag)]:
        raise InputError(
            f"{hyperparameters[0]} in EXTRA_PARAMS would change the training: take it out, and export the setting"
        )
    supported = "--packed_samples", "--average_packing_rate", "--use_transformer_engine2"
    if others := [flag for flag in flags if flag not in supported]:
        config.notes.append(f"not available, and left out: the flags in EXTRA_PARAMS: {', '.join(others)}")


def _schedule(config: Translation) -> None:
    for name in ("WARMUP_STEPS", "START_WARMUP_STEP"):  # NVIDIA's trainer reads these as floats.
        config.texts[name] = re.sub(r"\.0*$", "", config.get(name))
    derive_warmup_steps(config, "WARMUP_PROPORTION", math.floor)
    if (first := config.get("EVAL_ITER_START_SAMPLES")) not in ("", config.get("EVAL_ITER_SAMPLES")):
        config.notes.append(f"EVAL_ITER_START_SAMPLES={first} is not available: evaluation starts after one interval")
    if config.get("PHASE") == "1":
        raise InputError("PHASE=1 is not available: the benchmark is phase 2")


DIALECT = Dialect(
    spellings={"TARGET_MLM_ACCURACY": "TARGET"},
    reads=("PACKING_FACTOR", "EXTRA_PARAMS", "WARMUP_PROPORTION", "EVAL_ITER_START_SAMPLES", "PHASE"),
    rules=(_packing, _extra_params, _schedule),
    signs=("OPT_LAMB_BETA_1", "EVAL_ITER_SAMPLES", "MAX_SAMPLES_TERMINATION"),
)
