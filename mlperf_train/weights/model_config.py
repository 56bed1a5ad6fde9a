"""Read the fields of a model's config.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError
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
    """Read a config.json, omit its null fields, and reject a quantized model."""
    config = {key: value for key, value in read_json(path).items() if value is not None}
    if config.get("quantization_config"):
        raise InputError(f"{path} has a quantization_config; set MODEL to the model's unquantized weights")
    return config


def require(path: Path, config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """Reject unsupported values of fields that change the computation. A missing field counts as supported."""
    for key, values in supported.items():
        if key in config and config[key] not in values:
            wanted = " or ".join(map(repr, values))
            raise InputError(f"{path} has {key} = {config[key]!r}, and this model needs {wanted}")


def positive_fields(path: Path, config: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return a config's sizes, checked and under our names. `keys` maps our names to the config's."""
    for key in keys.values():
        if type(config.get(key)) is not int or not 0 < config[key] < 10**7:
            raise InputError(f"{path} needs {key} as a whole number above 0, and has {config.get(key)!r}")
    return {name: config[key] for name, key in keys.items()}


def positive_number(path: Path, config: Mapping[str, Any], key: str, default: float | None = None) -> Any:
    value: Any = config.get(key, default)
    if type(value) not in (int, float) or not 0 < value < 2**64:  # This also rejects booleans, NaN and infinity.
        raise InputError(f"{path} needs {key} as a number above 0, and has {value!r}")
    return value
