"""Llama checkpoints in Hugging Face form."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mlperf_train.errors import InputError
from mlperf_train.kernels import Kernels
from mlperf_train.mllog.records import is_number
from mlperf_train.models.llama import Llama, LlamaShape, RopeScaling
from mlperf_train.weights.checkpoint import SIZE_KEYS, Checkpoint, positive_fields, read_json
from mlperf_train.weights.find import find_checkpoint
from mlperf_train.weights.llama_windows import place, whole_shapes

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
    checkpoint = find_checkpoint(model, advice)
    shape = _read_shape(checkpoint.folder / "config.json")
    with torch.device("meta"):
        shapes = whole_shapes(place(Llama(shape, Kernels(), recompute=False), has_fused_qkv(checkpoint)))
        wanted = {name: torch.empty(size) for name, size in shapes.items()}
    copies = ("rotary_emb.inv_freq", "lm_head.weight") if shape.tied_head else ("rotary_emb.inv_freq",)
    checkpoint.check(wanted, unused=lambda name: name.endswith(copies))
    return checkpoint, replace(shape, vocabulary=min(shape.vocabulary, vocabulary or shape.vocabulary))


def has_fused_qkv(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and any("qkv_proj" in name for name in checkpoint.shapes)


def save_llama(tensors: Iterable[tuple[str, Tensor]], shape: LlamaShape, folder: Path) -> None:
    """In files of about 4 GB, so that the host never holds the whole model."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    held: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(held, folder / f"model-{len(files):05}.safetensors", metadata={"format": "pt"})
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
        config["rope_scaling"] = {"rope_type": "llama3"} | {
            key: getattr(scaling, name) for name, key in _SCALING_KEYS.items()
        }
        config["max_position_embeddings"] = int(scaling.original_length * scaling.factor)
    return config


def _read_shape(path: Path) -> LlamaShape:
    config = {key: value for key, value in read_json(path).items() if value is not None}
    for key, supported in (("model_type", "llama"), ("hidden_act", "silu")):
        if config.get(key, supported) != supported:
            raise InputError(f"{path} has {key} {config[key]!r}, and only {supported!r} is supported")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if kind not in ("default", "llama3"):
        raise InputError(f"{path} asks for a RoPE scaling other than Llama 3.1's, which is not supported")
    sizes = positive_fields(path, config, SIZE_KEYS)
    implied = {"num_key_value_heads": sizes["heads"], "head_dim": sizes["hidden"] // sizes["heads"]}
    sizes |= positive_fields(path, implied | config, _HEAD_KEYS)
    numbers = {"rope_theta": rope.get("rope_theta", config.get("rope_theta", 10000))}
    numbers |= {"rms_norm_eps": config.get("rms_norm_eps", 1e-6)}
    numbers |= {key: rope.get(key) for key in _SCALING_KEYS.values() if kind == "llama3"}
    if wrong := [key for key, value in numbers.items() if not (is_number(value) and value > 0)]:
        raise InputError(f"{path} needs {' and '.join(wrong)} as numbers above 0")
    return LlamaShape(
        **sizes,
        rope_theta=float(numbers["rope_theta"]),
        norm_epsilon=numbers["rms_norm_eps"],
        tied_head=bool(config.get("tie_word_embeddings")),
        rope_scaling=RopeScaling(**{name: numbers[key] for name, key in _SCALING_KEYS.items()})
        if kind == "llama3"
        else None,
    )
