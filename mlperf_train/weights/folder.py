"""Select the weight files in a folder. The files that transformers would load take precedence over all others."""

import re
from pathlib import Path

from mlperf_train.data.listing import visible
from mlperf_train.errors import InputError
from mlperf_train.weights.checkpoint import Checkpoint, SafetensorsFile, TorchFile, WeightFile, read_json
from mlperf_train.weights.tf_bundle import TensorFlowFile

ADAPTER_CONFIG = "adapter_config.json"

_READERS: dict[str, type[WeightFile]] = {
    ".safetensors": SafetensorsFile,
    ".pt": TorchFile,
    ".index": TensorFlowFile,
    ".bin": TorchFile,
}
_INDEX = ".index.json"
_STANDARD_NAMES = ["model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}"]
# Trainer, Accelerate, DeepSpeed and peft save these files next to a model.
_NOT_WEIGHTS = re.compile(r"optimizer|scheduler|scaler|sampler|rng_state|training_args|adapter_model|.*optim_states")
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d)")


def in_file(path: Path) -> Checkpoint:
    return Checkpoint(path, [_open(part) for part in parts_of(path)])


def in_folder(folder: Path, advice: str) -> Checkpoint:
    if checkpoint := standard_checkpoint(folder):
        return checkpoint
    if paths := _other_weights(folder):
        return Checkpoint(folder, [_open(path) for path in paths])
    inner = [path.name for path in visible(folder) if any((path / name).exists() for name in _STANDARD_NAMES)]
    if inner:
        raise InputError(f"{folder} holds no weights itself: set MODEL to one of its folders {', '.join(inner)}")
    raise InputError(f"{folder} holds no weights ({', '.join(_READERS)}). {advice}")


def standard_checkpoint(folder: Path) -> Checkpoint | None:
    """Return the checkpoint that `from_pretrained(folder)` would load, if there is one."""
    entry = next(filter(Path.is_file, (folder / name for name in standard_names(folder))), None)
    refuse_adapter(folder, entry)
    return Checkpoint(folder, in_file(entry).files, standard=True) if entry else None


def standard_names(folder: Path) -> list[str]:
    """Return the file names that transformers looks for, in its order."""
    path = folder / "config.json"
    named = read_json(path).get("transformers_weights") if path.exists() else None
    return _STANDARD_NAMES if named is None else [str(named)]


def refuse_adapter(folder: Path, base: Path | None = None) -> None:
    """Reject a folder with an adapter. It is ambiguous: transformers applies it only if peft is installed."""
    if (path := folder / ADAPTER_CONFIG).is_file():
        named = base or read_json(path).get("base_model_name_or_path") or "the base model"
        raise InputError(
            f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}). To start from the adapted model, merge it with peft's "
            f"merge_and_unload() and save it to a new folder. To start without the adapter, set MODEL to {named}"
        )


def parts_of(path: Path) -> list[Path]:
    """Return the shards that an index file lists, or else the file itself."""
    if not path.name.endswith(_INDEX):
        return [path]
    places = read_json(path).get("weight_map")
    if not places or not isinstance(places, dict):
        raise InputError(f"{path} has no weight_map")
    return [path.parent / name for name in sorted(set(map(str, places.values())))]


def _other_weights(folder: Path) -> list[Path]:
    """Return the files of a single checkpoint with a non-standard name. It may be present in several formats."""
    if (names := standard_names(folder)) != _STANDARD_NAMES:
        raise InputError(f"{folder / 'config.json'} names {names[0]} as its transformers_weights, which is missing")
    paths = [path for path in visible(folder) if path.suffix.lower() in _READERS and not path.is_dir()]
    paths = [path for path in paths if not _NOT_WEIGHTS.match(path.name)]
    distinct = list({_SHARD_NUMBER.sub("", path.stem): path.name for path in paths}.values())
    if len(distinct) > 1:
        raise InputError(f"{folder} holds both {distinct[0]} and {distinct[1]}: set MODEL to the one to use")
    by_format = ([path for path in paths if path.suffix.lower() == suffix] for suffix in _READERS)
    return next(filter(None, by_format), [])


def _open(path: Path) -> WeightFile:
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path} is not a checkpoint: expected a name that ends in {', '.join([*_READERS, _INDEX])}")
    return _READERS[path.suffix.lower()](path)
