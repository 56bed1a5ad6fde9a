"""Read Llama checkpoints in Hugging Face's or NeMo's format, and write them in Hugging Face's."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.benchmarks.llm.model import Llama, LlamaShape, RopeScaling
from mlperf_train.benchmarks.llm.nemo import nemo_folder, read_nemo
from mlperf_train.benchmarks.llm.slices import model_slices
from mlperf_train.errors import InputError, note
from mlperf_train.ops.kernels import Kernels
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.find import find_checkpoint
from mlperf_train.weights.hub import cached_weights
from mlperf_train.weights.model_config import SIZE_KEYS, positive_fields, positive_number, read_config, require
from mlperf_train.weights.save import write_tensors
from mlperf_train.weights.slices import whole_shapes

_SUPPORTED: dict[str, list[Any]] = {
    "model_type": ["llama"],
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "attention_dropout": [0],
    "is_causal": [True],
    "tie_word_embeddings": [True, False],
}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BODY = ("embed_tokens.", "layers.", "norm.")  # A LlamaModel saves them without a prefix.
_HEAD_KEYS = {"kv_heads": "num_key_value_heads", "head_size": "head_dim"}
_SCALING_KEYS = {
    "factor": "factor",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}
_FILE_BYTES = 4 << 30


def find_llama(model: str, advice: str, vocabulary: int | None = None) -> tuple[Checkpoint, LlamaShape]:
    """With `vocabulary`, the model keeps only that many rows of the embedding and the head."""
    if model and (folder := nemo_folder(Path(model))):
        checkpoint, path, config = read_nemo(folder)
    else:
        checkpoint = (not Path(model).exists() and cached_weights(model)) or find_checkpoint(model, advice)
        config = read_config(path := checkpoint.folder / "config.json")
    shape = _shape(path, config)
    checkpoint.rename(lambda name: f"model.{name}" if name.startswith(_BODY) else name)
    if shape.tied_head and not checkpoint.tie(_EMBEDDING, _HEAD):
        note(f"{checkpoint.location} has an {_HEAD} of its own, which is used in spite of tie_word_embeddings")
        shape = replace(shape, tied_head=False)
    if not shape.tied_head and _EMBEDDING in checkpoint.shapes and _HEAD not in checkpoint.shapes:
        raise InputError(f"{checkpoint.location} has no tensor {_HEAD}, but tie_word_embeddings is not set")
    with torch.device("meta"):
        shapes = whole_shapes(model_slices(Llama(shape, Kernels(), recompute=False), has_fused_qkv(checkpoint)))
        wanted = {name: torch.empty(size) for name, size in shapes.items()}
    checkpoint.check(wanted, unused=lambda name: name.endswith("rotary_emb.inv_freq"))
    return checkpoint, replace(shape, vocabulary=min(shape.vocabulary, vocabulary or shape.vocabulary))


def model_folder(model: str, advice: str) -> Path:
    """Return the folder that has MODEL's tokenizer, if it has one. A model of the Hub is downloaded with it."""
    return (model and nemo_folder(Path(model))) or find_checkpoint(model, advice).folder


def has_fused_qkv(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and any("qkv_proj" in name for name in checkpoint.shapes)


def save_llama(tensors: Iterable[tuple[str, Tensor]], shape: LlamaShape, folder: Path) -> None:
    """Write files of about 4 GB, so that the host never holds the whole model."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        write_tensors(folder / f"model-{len(files):05}.safetensors", held)
        files.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if sum(other.nbytes for other in held.values()) >= _FILE_BYTES:
            flush()
        held[name] = tensor.to("cpu", copy=True).contiguous()
    flush()
    places = {name: f"model-{index:05}.safetensors" for index, names in enumerate(files) for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    (folder / "config.json").write_text(json.dumps(_config(shape), indent=2) + "\n")


def _config(shape: LlamaShape) -> dict[str, Any]:
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": shape.tied_head}
    config |= {key: getattr(shape, name) for name, key in (SIZE_KEYS | _HEAD_KEYS).items()}
    config |= {"rope_theta": shape.rope_theta, "rms_norm_eps": shape.norm_epsilon}
    if scaling := shape.rope_scaling:
        factors = {key: getattr(scaling, name) for name, key in _SCALING_KEYS.items()}
        config["rope_scaling"] = {"rope_type": "llama3"} | factors
        config["max_position_embeddings"] = int(scaling.original_length * scaling.factor)
    return config


def _shape(path: Path, config: dict[str, Any]) -> LlamaShape:
    require(path, config, _SUPPORTED)
    sizes = positive_fields(path, config, SIZE_KEYS)
    implied = {"num_key_value_heads": sizes["heads"], "head_dim": sizes["hidden"] // sizes["heads"]}
    sizes |= positive_fields(path, implied | config, _HEAD_KEYS)
    if sizes["heads"] % sizes["kv_heads"]:
        raise InputError(f"{path}: num_attention_heads is not a multiple of num_key_value_heads")
    if sizes["head_size"] % 2:
        raise InputError(f"{path}: head_dim is odd")
    theta, scaling = _read_rope(path, config)
    epsilon, tied = positive_number(path, config, "rms_norm_eps", 1e-6), bool(config.get("tie_word_embeddings"))
    return LlamaShape(**sizes, rope_theta=theta, norm_epsilon=epsilon, tied_head=tied, rope_scaling=scaling)


def _read_rope(path: Path, config: dict[str, Any]) -> tuple[float, RopeScaling | None]:
    """A config may state these values in several places. They have the same precedence as in transformers."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    flat = isinstance(stated, dict) and not any(isinstance(value, dict) for value in stated.values())
    kind = stated.get("rope_type", stated.get("type", "default")) if flat else None
    if kind not in ("default", "llama3"):
        raise InputError(f"{path} asks for a RoPE scaling other than Llama 3.1's, which is not supported")
    rope = config | {key: value for key, value in stated.items() if value is not None}
    require(path, rope, {"partial_rotary_factor": [1]})
    theta = float(positive_number(path, rope, "rope_theta", 10000))
    if kind == "default":
        return theta, None
    length = _SCALING_KEYS["original_length"]
    rope[length] = config.get(length, rope.get(length, config.get("max_position_embeddings")))
    scaling = RopeScaling(**{name: positive_number(path, rope, key) for name, key in _SCALING_KEYS.items()})
    if scaling.high_frequency_factor < scaling.low_frequency_factor:
        raise InputError(f"{path}: high_freq_factor is below low_freq_factor")
    return theta, scaling
