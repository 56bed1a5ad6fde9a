"""Read the RetinaNet configs of NVIDIA and of MLCommons' reference."""

import re

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation

# The flags of their train.py that one of our settings stands for, and those that have only one value here.
_SETTINGS = {"lr": "LR", "epochs": "NUMEPOCHS", "batch-size": "BATCHSIZE", "eval-batch-size": "EVALBATCHSIZE"}
_SETTINGS |= {"warmup-epochs": "WARMUP_EPOCHS", "warmup-factor": "WARMUP_FACTOR", "target-map": "TARGET"}
_SETTINGS |= {"seed": "SEED", "trainable-backbone-layers": "TRAINABLE_BACKBONE_LAYERS"}
_FIXED = {"backbone": "resnext50_32x4d", "dataset": "openimages-mlperf", "data-augmentation": "hflip"}
_FIXED |= {"image-size": "800 800", "num-classes": "264", "start-epoch": "0"}
_UNAVAILABLE = ("sync-bn", "resume", "pretrained", "test-only")


def _extra_params(config: Translation) -> None:
    left_out = []
    for flag, text in re.findall(r"--([\w-]+)[= ]?((?:(?!\s*--).)*)", config.get("EXTRA_PARAMS")):
        value = " ".join(text.split())
        if flag in _SETTINGS:  # It follows the variables on their command line, and so wins over them.
            if not config.overrides(_SETTINGS[flag], "EXTRA_PARAMS"):
                config.texts[_SETTINGS[flag]], config.sources[_SETTINGS[flag]] = value, config.source("EXTRA_PARAMS")
        elif flag in _UNAVAILABLE or value != _FIXED.get(flag, value):
            raise InputError(f"--{flag} in EXTRA_PARAMS would change the training, and is not available")
        elif flag not in _FIXED:
            left_out.append(f"--{flag}")
    if left_out:
        config.notes.append(f"not available, and left out: these flags in EXTRA_PARAMS: {', '.join(left_out)}")


DIALECT = Dialect(
    spellings={"BACKBONE_DIR": "MODEL"},
    reads=("EXTRA_PARAMS",),
    rules=(_extra_params,),
    signs=("BACKBONE_DIR",),
)
