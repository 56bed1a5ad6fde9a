"""Read NVIDIA's configs for HugeCTR."""

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation

_SIGNS = ("BATCHSIZE_EVAL", "SHARDING_PLAN")


def _global_batches(config: Translation) -> None:
    """NVIDIA's BATCHSIZE and BATCHSIZE_EVAL count the samples of all devices."""
    if config.get("BATCHSIZE_EVAL") and config.may_derive("VAL_MBS", "BATCHSIZE_EVAL"):
        config.derive("VAL_MBS", str(-(-config.count("BATCHSIZE_EVAL") // config.devices())), "BATCHSIZE_EVAL")
    is_theirs = any(config.get(sign) and config.source(sign) == config.source("BATCHSIZE") for sign in _SIGNS)
    if is_theirs and config.get("BATCHSIZE"):
        own, rest = divmod(config.count("BATCHSIZE"), devices := config.devices())
        if rest:
            raise InputError(f"{config.shown('BATCHSIZE')} is NVIDIA's global batch, and not a multiple of {devices}")
        config.notes.append(f"{config.shown('BATCHSIZE')} is NVIDIA's global batch, so each device takes {own}")
        config.texts["BATCHSIZE"] = str(own)


DIALECT = Dialect(
    spellings={"DATADIR_VAL": "EVALDIR"},
    reads=_SIGNS,
    fixed={
        "DECAY_START DECAY_STEPS": ("0", "the rules fix a constant learning rate"),
        "MAX_ITER EVAL_INTERVAL": ("null", "NUMEPOCHS and EVALS_PER_EPOCH set the schedule"),
        "WARMUP_STEPS": ("0", "the rules allow no warm-up of the learning rate"),
    },
    rules=(_global_batches,),
    signs=_SIGNS,
    kernel_switches=(
        r"USE_MIXED_PRECISION|SCALER|MEM_COMM_(BW|WORK)_RATIO|DP_SHARDING_THRESHOLD|GEN_LOSS_SUMMARY|HCTR_\w+",
        r"USE_ALGORITHM_SEARCH|MINIMUM_TRAINING_TIME",
    ),
)
