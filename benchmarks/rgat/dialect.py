"""Read NVIDIA's configs for DGL."""

import re

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation

_MEMORIES = {"cuda": "device", "cpu": "host"}


def _fan_out(config: Translation) -> None:
    """DGL lists the hop that is farthest from the seeds first."""
    if text := config.get("FAN_OUT"):
        config.derive("NEIGHBOURS", ",".join(reversed(re.split("[, ]+", text))), "FAN_OUT")


def _features(config: Translation) -> None:
    if place := config.get("WG_SHARDING_LOCATION").lower():
        if place not in _MEMORIES:
            raise InputError(f"{config.shown('WG_SHARDING_LOCATION')} must be cuda or cpu")
        config.derive("FEATURE_MEMORY", _MEMORIES[place], "WG_SHARDING_LOCATION")
    if config.get("FP8_EMBEDDING"):
        config.derive("FEATURE_DTYPE", "fp8" if config.is_on("FP8_EMBEDDING") else "fp16", "FP8_EMBEDDING")


DIALECT = Dialect(
    spellings={
        "EPOCHS": "NUMEPOCHS",
        "BATCH_SIZE": "BATCHSIZE",
        "VALIDATION_BATCH_SIZE": "VAL_MBS",
        "LEARNING_RATE": "LR",
        "VALIDATION_BATCHSIZE": "VAL_MBS",
        "HIDDEN_DIM": "HIDDEN_SIZE",
    },
    reads=("FAN_OUT", "WG_SHARDING_LOCATION", "FP8_EMBEDDING"),
    rules=(_fan_out, _features),
    signs=("FAN_OUT", "WG_SHARDING_LOCATION"),
    kernel_switches=(
        r"WG_SHARDING_(PARTITION|TYPE)|WG_GATHER_SM|(SAMPLING|GRAPH)_DEVICE|GRAPH_SHARDING_PARTITION|DIST_ADAM|AMP",
        r"NUM_SAMPLING_THREADS|(TRAIN|EVAL)_OVERLAP|HIGH_PRIORITY_EMBED_STREAM|USE_CONCAT_EMBEDDING|PAD_NODE_COUNT_TO",
        r"WARMUP_MODEL|USE_CUDA_GRAPH|CUDA_GRAPH_(ESTIMATION_BATCHES|PADDING_SIGMA)",
    ),
)
