"""From the setting MODEL, a path or a hub name, to a checkpoint."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from mlperf_train.data.listing import visible
from mlperf_train.errors import InputError, first_line
from mlperf_train.weights.checkpoint import Checkpoint, SafetensorsFile, TorchFile, WeightFile, read_json
from mlperf_train.weights.tf_bundle import TensorFlowFile

_READERS: dict[str, type[WeightFile]] = {
    ".safetensors": SafetensorsFile,
    ".pt": TorchFile,
    ".index": TensorFlowFile,
    ".bin": TorchFile,
}
_SHARD_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json"]
_HUB_FILES = ["config.json", "model*.safetensors", _SHARD_INDEXES[0], "preprocessor_config.json", "merges.txt"]
_OLDER_HUB_WEIGHTS = ["pytorch_model*.bin", _SHARD_INDEXES[1]]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_checkpoint(model: str, advice: str) -> Checkpoint:
    """`advice` says where the official weights come from."""
    if not model:
        raise InputError(f"MODEL is not set. {advice}")
    path = Path(model)
    if (index := Path(f"{model}.index")).is_file():  # TensorFlow names a checkpoint by its files' common prefix.
        path = index
    if path.is_file():
        return Checkpoint(path, [_open(path)])
    if path.is_dir():
        return _in_folder(path, advice)
    if not _HUB_NAME.fullmatch(model):
        raise InputError(f"MODEL={model} does not exist. {advice}")
    return _from_hub(model, advice)


def _open(path: Path) -> WeightFile:
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path} is not a checkpoint: expected a name that ends in {', '.join(_READERS)}")
    return _READERS[path.suffix.lower()](path)


def _in_folder(folder: Path, advice: str) -> Checkpoint:
    for index in (folder / name for name in _SHARD_INDEXES):
        if index.is_file():
            places = read_json(index).get("weight_map")
            if not isinstance(places, dict):
                raise InputError(f"{index} has no weight_map")
            return Checkpoint(folder, [_open(folder / name) for name in sorted(set(map(str, places.values())))])
    for suffix in _READERS:
        paths = [path for path in visible(folder) if path.suffix.lower() == suffix]
        if len(paths) > 1 and not all("-of-" in path.name for path in paths):
            raise InputError(f"{folder} holds both {paths[0].name} and {paths[1].name}: set MODEL to the one to use")
        if paths:
            return Checkpoint(folder, [_open(path) for path in paths])
    raise InputError(f"{folder} holds no weights ({', '.join(_READERS)}). {advice}")


def _from_hub(name: str, advice: str) -> Checkpoint:
    """A whole copy in the hub's cache is used without asking the network."""
    try:
        return _hub_folder(name, advice, local_files_only=True)
    except (OSError, ValueError, InputError):
        pass
    try:
        return _hub_folder(name, advice, local_files_only=False)
    except InputError:
        raise
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it is built on.
        refusal = (error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None) or error
        status = getattr(getattr(refusal, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(refusal, ValueError):
            message = f"MODEL={name} is not a path, and the Hugging Face Hub does not have it or refuses it"
            raise InputError(f"{message} ({first_line(refusal)}). {advice}") from error
        cause = first_line(refusal)
        raise InputError(f"cannot reach the Hugging Face Hub to download MODEL={name} ({cause})") from error


def _hub_folder(name: str, advice: str, local_files_only: bool) -> Checkpoint:
    folder = Path(snapshot_download(name, allow_patterns=_HUB_FILES + _VOCABULARIES, local_files_only=local_files_only))
    read_json(folder / "config.json")
    if not local_files_only and not any(folder.glob("model*.safetensors")):
        snapshot_download(name, allow_patterns=_OLDER_HUB_WEIGHTS)
    if local_files_only and not any((folder / file).exists() for file in _VOCABULARIES):
        raise FileNotFoundError  # Another program fetched only the weights.
    return _in_folder(folder, advice)
