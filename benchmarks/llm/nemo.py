"""Present a NeMo 2 folder, with `context/` and `weights/`, under transformers' tensor names and config keys."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from mlperf_train.benchmarks.llm.tokenizer import Tokenizer, tokenizer_in
from mlperf_train.errors import InputError, reading
from mlperf_train.weights.checkpoint import Checkpoint, Shapes, Sliceable, WeightFile, read_json
from mlperf_train.weights.distcp import METADATA, ChunkedTensor, ChunkReader, read_metadata
from mlperf_train.weights.model_config import positive_fields, positive_number, require

_OTHER_FORMS = (
    "Only NeMo 2's torch_dist form is read, which has weights/*.distcp. Export the model to Hugging Face's format "
    "with NeMo, or set MODEL to the Hugging Face model from which it was made."
)
_SUPPORTED: dict[str, list[Any]] = {
    "normalization": ["RMSNorm"],
    "activation_func": ["silu"],
    "gated_linear_unit": [True],
    "position_embedding_type": ["rope"],
    "rotary_percent": [1],
    "rotary_interleaved": [False],
    "layernorm_zero_centered_gamma": [False],
    "apply_residual_connection_post_layernorm": [False],
    "seq_len_interpolation_factor": [1],
    "window_size": [None],
    "softmax_scale": [None],
}
_SIZE_KEYS = {
    "num_hidden_layers": "num_layers",
    "hidden_size": "hidden_size",
    "intermediate_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
}
_SCALING = {
    "factor": ("scale_factor", 8),
    "low_freq_factor": ("low_freq_factor", 1),
    "high_freq_factor": ("high_freq_factor", 4),
    "original_max_position_embeddings": ("old_context_len", 8192),
}
_WIDTH_OF_405B = 16384

_MODEL_KEYS = ("module.", "embedding.", "decoder.", "output_layer.")  # The others hold an optimizer's state.
_LAYER_KEY = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.*)")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NAMES = {
    "embedding.word_embeddings.weight": _EMBEDDING,
    "output_layer.weight": _HEAD,
    "decoder.final_layernorm.weight": "model.norm.weight",
}
_LAYER_NAMES = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}


@dataclass(frozen=True)
class _Rows:
    """Some rows of a stored tensor: runs of `run` rows, which start at `first` and then every `stride` rows."""

    stored: ChunkedTensor
    layer: tuple[int, ...]  # The index on the first axis, if the tensor holds all layers.
    count: int
    first: int = 0
    run: int = 1 << 62
    stride: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *self.stored.shape[len(self.layer) + 1 :]

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    @cached_property
    def _reader(self) -> ChunkReader:
        return ChunkReader(self.stored)

    def __getitem__(self, where: tuple[slice, ...]) -> Tensor:
        whole = [slice(None)] * (len(self.shape) - len(where))
        rows, *others = (range(size)[part] for size, part in zip(self.shape, [*where, *whole], strict=True))
        values = np.empty([len(rows), *map(len, others)], self._reader.bits)
        for border in range(rows.start - rows.start % self.run, rows.stop, self.run):
            start, stop = max(border, rows.start), min(border + self.run, rows.stop)
            row = self.first + border // self.run * self.stride + start - border
            block = values[start - rows.start : stop - rows.start][(None,) * len(self.layer)]
            self._reader.copy([*self.layer, row, *(other.start for other in others)], block)
        return torch.from_numpy(values).view(self.dtype)


class _NemoWeights(WeightFile):
    def __init__(self, path: Path, rows: dict[str, _Rows]) -> None:
        self._rows = rows
        super().__init__(path)

    def _read_shapes(self) -> Shapes:
        return {name: rows.shape for name, rows in self._rows.items()}

    def tensors(self, names: Sequence[str]) -> Iterator[Tensor]:
        return (rows[()] for rows in self.sliceables(names))

    def sliceables(self, names: Sequence[str]) -> Iterator[Sliceable]:
        return (replace(self._rows[name]) for name in names)  # A copy takes its mapped chunks with it when it goes.


def nemo_folder(model: Path) -> Path | None:
    """Return the folder of the NeMo checkpoint that MODEL names, if it names one."""
    if model.suffix == ".nemo" and model.is_file():
        raise InputError(f"{model} is an archive of NeMo 1. {_OTHER_FORMS}")
    for weights in (model / "weights", model / "model_weights", model):
        if (weights / "metadata.json").is_file() and not (model / "config.json").exists():
            backend = read_json(weights / "metadata.json").get("sharded_backend")
            if backend not in (None, "torch_dist"):
                raise InputError(f"{model} is a NeMo checkpoint in {backend} form. {_OTHER_FORMS}")
    if model.name == "weights" and (model.parent / "context").is_dir():
        return model.parent
    is_nemo = (model / "context/model.yaml").exists() or (model / "weights" / METADATA).exists()
    return model if is_nemo and not (model / "config.json").exists() else None


def read_nemo(folder: Path) -> tuple[Checkpoint, Path, dict[str, Any]]:
    """Return the checkpoint, the path of its config, and that config under transformers' keys."""
    path = folder / "context/model.yaml"
    config = _read_config(path)
    stored = read_metadata(folder / "weights", _MODEL_KEYS)
    with reading(folder / "weights" / METADATA):
        rows = {name: each for key, tensor in stored.items() for name, each in _named(key, tensor, config, path)}
    if _EMBEDDING not in rows:
        raise InputError(f"{folder} has no tensor embedding.word_embeddings.weight, so it is not a whole model")
    # Megatron pads the vocabulary. NeMo takes its true size from the tokenizer, unless the config has it.
    tokenizer = tokenizer_in(folder)
    stated = config.get("vocab_size") or (tokenizer and Tokenizer(tokenizer).size)
    vocabulary = config["vocab_size"] = min(rows[_EMBEDDING].count, stated or rows[_EMBEDDING].count)
    for name in rows.keys() & {_EMBEDDING, _HEAD}:
        rows[name] = replace(rows[name], count=min(vocabulary, rows[name].count))
    return Checkpoint(folder, [_NemoWeights(folder / "weights" / METADATA, rows)]), path, config


def _named(key: str, tensor: ChunkedTensor, config: dict[str, Any], path: Path) -> Iterator[tuple[str, _Rows]]:
    """An unknown tensor keeps its name, and is then rejected as in any other checkpoint."""
    key = re.sub(r"^(module\.)+", "", key)
    if "_extra_state" in key:
        return
    if not (match := _LAYER_KEY.fullmatch(key)):
        yield _NAMES.get(key, key), _Rows(tensor, (), tensor.shape[0])
        return
    number, inner = match.groups()
    layers = {int(number): ()} if number else {layer: (layer,) for layer in range(tensor.shape[0])}
    for layer, index in layers.items():
        whole = _Rows(tensor, index, tensor.shape[len(index)])
        yield from ((f"model.layers.{layer}.{name}", rows) for name, rows in _unfused(inner, whole, config, path))


def _unfused(key: str, whole: _Rows, config: dict[str, Any], path: Path) -> Iterator[tuple[str, _Rows]]:
    if key == "mlp.linear_fc1.weight":
        half = whole.count // 2
        yield "mlp.gate_proj.weight", replace(whole, count=half)
        yield "mlp.up_proj.weight", replace(whole, count=whole.count - half, first=half)
    elif key == "self_attention.linear_qkv.weight":  # Each group has its query heads, then a key and a value head.
        groups, head = config["num_key_value_heads"], config["head_dim"]
        queries = config["num_attention_heads"] // groups * head
        if whole.count != groups * (stride := queries + 2 * head):
            raise InputError(f"{path} implies {groups * stride} rows in linear_qkv, and the weights have {whole.count}")
        for name, first, run in (("q", 0, queries), ("k", queries, head), ("v", queries + head, head)):
            yield (
                f"self_attn.{name}_proj.weight",
                replace(whole, count=groups * run, first=first, run=run, stride=stride),
            )
    else:
        yield _LAYER_NAMES.get(key, key), whole


def _read_config(path: Path) -> dict[str, Any]:
    """The file names Python classes under `_target_`. They are compared as text, and never imported."""
    with reading(path):
        content = yaml.safe_load(path.read_bytes())
    stated = content.get("config") if isinstance(content, dict) else None
    if not isinstance(stated, dict) or "llama" not in (kind := _target(stated)).lower():
        raise InputError(f"{path} does not describe a Llama: its `config` must be one of NeMo's Llama configs")
    nemo = {"num_query_groups": stated.get("num_attention_heads")}
    nemo |= {key: _target(value) if isinstance(value, dict) else value for key, value in stated.items()}
    nemo = {key: value for key, value in nemo.items() if value is not None}
    require(path, nemo, _SUPPORTED)
    config = positive_fields(path, nemo, _SIZE_KEYS | ({"vocab_size": "vocab_size"} if "vocab_size" in nemo else {}))
    implied = {"kv_channels": config["hidden_size"] // config["num_attention_heads"]}
    config |= positive_fields(path, implied | nemo, {"head_dim": "kv_channels"})
    config["rope_theta"] = positive_number(path, nemo, "rotary_base")
    config["rms_norm_eps"] = positive_number(path, nemo, "layernorm_epsilon")
    config["tie_word_embeddings"] = bool(nemo.get("share_embeddings_and_output_weights"))
    # NeMo's importer once gave every model the plain class, but 405B exists only with Llama 3.1's scaling.
    if kind.startswith(("Llama31", "Llama32")) or config["hidden_size"] == _WIDTH_OF_405B:
        scaling = {name: positive_number(path, nemo, key, default) for name, (key, default) in _SCALING.items()}
        config["rope_scaling"] = {"rope_type": "llama3"} | scaling
    return config


def _target(value: dict[str, Any]) -> str:
    return str(value.get("_target_")).rpartition(".")[2]
