"""The names in the ResNet config of Intel's Gaudi submissions, batch_256.cfg."""

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Translation

SPELLINGS = {
    "resnet": {
        "NUM_WORKERS_PER_HLS": "DGXNGPU",
        "BATCH_SIZE": "BATCHSIZE",
        "BASE_LEARNING_RATE": "LR",
        "WEIGHT_DECAY": "WD",
        "LR_MOMENTUM": "MOM",
        "LABEL_SMOOTH": "LABELSMOOTHING",
        "LARS_DECAY_EPOCHS": "NUMEPOCHS",
        "EPOCHS_BETWEEN_EVALS": "EVAL_PERIOD",
        "STOP_THRESHOLD": "TARGET",
    }
}
READ = {"resnet": ["TRAIN_EPOCHS", "EVAL_OFFSET_EPOCHS"]}


def translate(config: Translation) -> None:
    if config.family != "resnet":
        return
    if not config.get("LARS_DECAY_EPOCHS"):
        config.respell("TRAIN_EPOCHS", "NUMEPOCHS")
    elif config.get("TRAIN_EPOCHS") not in ("", config.get("NUMEPOCHS")):
        if config.count("TRAIN_EPOCHS") != config.count("LARS_DECAY_EPOCHS") - 1:
            raise InputError(f"{config.shown('TRAIN_EPOCHS')} is not available: a run ends with LARS_DECAY_EPOCHS")
        config.notes.append(f"a run that misses its target goes on past {config.shown('TRAIN_EPOCHS')}, for one epoch")
    if config.get("EVAL_OFFSET_EPOCHS"):  # Intel counts epochs from 1.
        config.derive("EVAL_OFFSET", str(config.count("EVAL_OFFSET_EPOCHS") - 1), "EVAL_OFFSET_EPOCHS")
    if config.qualifier("NUM_WORKERS_PER_HLS", of="DGXNGPU"):
        _cards(config)


def _cards(config: Translation) -> None:
    """Beside NUM_WORKERS_PER_HLS, NUM_WORKERS counts all cards, and not loader processes."""
    config.texts["DEVICE"] = config.get("DEVICE") or "hpu"
    if config.get("NUM_WORKERS") and config.source("NUM_WORKERS") == config.source("NUM_WORKERS_PER_HLS"):
        nodes, rest = divmod(config.count("NUM_WORKERS"), config.count("NUM_WORKERS_PER_HLS"))
        if rest:
            raise InputError(f"{config.shown('NUM_WORKERS')} is no multiple of {config.shown('NUM_WORKERS_PER_HLS')}")
        config.derive("DGXNNODES", str(nodes), "NUM_WORKERS")
        config.texts["NUM_WORKERS"] = ""
