"""Read the fields of a model's config.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError
from mlperf_train.mllog.records import is_number
from mlperf_train.weights.checkpoint import read_json

# Our names for a transformer's sizes, and their keys in a Hugging Face config.
SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "vocabulary": "vocab_size",
}


def read_config(path: Path) -> dict[str, Any]:
    """Without the fields that are null."""
    config = {key: value for key, value in read_json(path).items() if value is not None}
    if config.get("quantization_config"):
        raise InputError(f"{path} has a quantization_config; set MODEL to the model's unquantized weights")
    return config


def require(path: Path, config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """For fields that change what the model computes. A field that is left out has a supported value."""
    for key, values in supported.items():
        if key in config and config[key] not in values:
            raise InputError(
                f"{path} has {key} = {config[key]!r}, and this model needs {' or '.join(map(repr, values))}"
            )


def refuse_faults(path: Path, faults: Mapping[str, Any]) -> None:
    """`faults` maps the description of each to whether it is present."""
    for fault, present in faults.items():
        if present:
            raise InputError(f"{path}: {fault}")


def positive_fields(path: Path, config: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """A model config's sizes under our names. `keys` maps each of our names to the config's."""
    for key in keys.values():
        if type(config.get(key)) is not int or not 0 < config[key] < 10**7:
            raise InputError(f"{path} needs {key} as a whole number above 0, and has {config.get(key)!r}")
    return {name: config[key] for name, key in keys.items()}


def positive_number(path: Path, config: Mapping[str, Any], key: str, default: float | None = None) -> Any:
    value: Any = config.get(key, default)
    if not (is_number(value) and value > 0):
        raise InputError(f"{path} needs {key} as a number above 0, and has {value!r}")
    return value
