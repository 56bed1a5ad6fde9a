"""Resolve the MODEL setting, a path or a Hugging Face Hub name, to a checkpoint."""

import re
from pathlib import Path

from mlperf_train.errors import InputError
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.folder import in_file, in_folder
from mlperf_train.weights.hub import from_hub

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_checkpoint(model: str, advice: str) -> Checkpoint:
    """`advice` is added to error messages, and says where to get the official weights."""
    if not model:
        raise InputError(f"MODEL is not set. {advice}")
    if Path(model).is_dir():
        return in_folder(Path(model), advice)
    for path in (Path(f"{model}.index"), Path(model)):  # TensorFlow names a checkpoint by its files' common prefix.
        if path.is_file():
            return in_file(path)
    if not _HUB_NAME.fullmatch(model):
        raise InputError(f"MODEL={model} does not exist. {advice}")
    return from_hub(model, advice)
