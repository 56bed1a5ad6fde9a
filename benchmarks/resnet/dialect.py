"""Read NVIDIA's ResNet configs, and batch_256.cfg from Intel's Gaudi submissions."""

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation


def _intel_epochs(config: Translation) -> None:
    if not config.get("LARS_DECAY_EPOCHS"):
        config.respell("TRAIN_EPOCHS", "NUMEPOCHS")
    elif config.get("TRAIN_EPOCHS") not in ("", config.get("NUMEPOCHS")):
        if config.count("TRAIN_EPOCHS") != config.count("LARS_DECAY_EPOCHS") - 1:
            raise InputError(f"{config.shown('TRAIN_EPOCHS')} is not available: LARS_DECAY_EPOCHS sets the length")
        config.notes.append(f"a run that misses its target trains on past {config.shown('TRAIN_EPOCHS')}")
    if config.get("EVAL_OFFSET_EPOCHS"):  # Intel counts epochs from 1.
        config.derive("EVAL_OFFSET", str(config.count("EVAL_OFFSET_EPOCHS") - 1), "EVAL_OFFSET_EPOCHS")


def _intel_devices(config: Translation) -> None:
    """In a config with NUM_WORKERS_PER_HLS, NUM_WORKERS counts all devices instead of loader processes."""
    if not config.qualifier("NUM_WORKERS_PER_HLS", of="DGXNGPU"):
        return
    config.texts["DEVICE"] = config.get("DEVICE") or "hpu"
    if config.get("NUM_WORKERS") and config.source("NUM_WORKERS") == config.source("NUM_WORKERS_PER_HLS"):
        devices, per_node = config.count("NUM_WORKERS"), config.count("NUM_WORKERS_PER_HLS")
        if devices % per_node:
            raise InputError(f"NUM_WORKERS={devices} is not a multiple of NUM_WORKERS_PER_HLS={per_node}")
        config.derive("DGXNNODES", str(devices // per_node), "NUM_WORKERS")
        config.texts["NUM_WORKERS"] = ""


DIALECT = Dialect(
    spellings={
        "NUM_WORKERS_PER_HLS": "DGXNGPU",
        "BATCH_SIZE": "BATCHSIZE",
        "BASE_LEARNING_RATE": "LR",
        "WEIGHT_DECAY": "WD",
        "LR_MOMENTUM": "MOM",
        "LABEL_SMOOTH": "LABELSMOOTHING",
        "LARS_DECAY_EPOCHS": "NUMEPOCHS",
        "EPOCHS_BETWEEN_EVALS": "EVAL_PERIOD",
        "STOP_THRESHOLD": "TARGET",
    },
    reads=("TRAIN_EPOCHS", "EVAL_OFFSET_EPOCHS"),
    fixed={"BN_GROUP": ("1", "batch norm stays on each device"), "END_LEARNING_RATE": ("0.0001", "the rules fix it")},
    rules=(_intel_epochs, _intel_devices),
    signs=("LARSETA", "LRSCHED", "EVAL_OFFSET", "EVAL_PERIOD", "LARS_DECAY_EPOCHS"),
)
