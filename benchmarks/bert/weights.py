"""Map our BERT parameters to their names in Hugging Face, NVIDIA and TensorFlow checkpoints."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.benchmarks.bert.model import Bert, BertShape
from mlperf_train.data.listing import visible
from mlperf_train.errors import InputError, note
from mlperf_train.ops.kernels import Kernels
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.find import find_checkpoint
from mlperf_train.weights.model_config import SIZE_KEYS, positive_fields, positive_number, read_config, require
from mlperf_train.weights.save import save_weights

ADVICE = (
    "The official checkpoint is model.ckpt-28252, which `mlperf-train prepare CONFIG --download` fetches. MODEL must "
    "name the folder with tf1_ckpt/, the TF1 files, NVIDIA's model.ckpt-28252.pt, or safetensors with Hugging Face "
    "names. The source is retired_benchmarks/bert in https://github.com/mlcommons/training."
)

_CONFIG_KEYS = SIZE_KEYS | {"positions": "max_position_embeddings", "segments": "type_vocab_size"}
_DEFAULT_SIZES = {"vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2}
_GELUS = "gelu gelu_new gelu_fast gelu_accurate gelu_python gelu_python_tanh gelu_pytorch_tanh"
_SUPPORTED: dict[str, list[Any]] = {
    "model_type": ["bert"],
    # The benchmark computes GELU in its tanh form, which is what "gelu" means in the reference's config.
    "hidden_act": _GELUS.split(),
    "position_embedding_type": ["absolute"],
    "is_decoder": [False],
    "add_cross_attention": [False],
    "tie_word_embeddings": [True, False],
}
_WORDS, _DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
_BIAS, _DECODER_BIAS = "cls.predictions.bias", "cls.predictions.decoder.bias"
_MODULES = {
    "words": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "embedding_norm": "bert.embeddings.LayerNorm",
    "masked_word": "cls.predictions",
    "masked_word.transform": "cls.predictions.transform.dense",
    "masked_word.norm": "cls.predictions.transform.LayerNorm",
    "decoder": "cls.predictions.decoder",
    "pooler": "bert.pooler.dense",
    "next_sentence": "cls.seq_relationship",
}
_LAYER_MODULES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "output_norm": "output.LayerNorm",
}
_OLD_NORM_NAMES = {"weight": "gamma", "bias": "beta"}
_UNUSED = re.compile(
    r"(^|/)(adam_[mv]|LAMB(_1)?|beta[12]_power|global_step)(/|$)"  # TensorFlow's optimizer state.
    r"|\.position_ids$"  # A constant buffer.
)
_VOCABULARY_TABLE = re.compile(r"word_embeddings|predictions.(\w*bias|decoder)")
_PADDED_VOCABULARY = 30528


def find_weights(model: str) -> tuple[Checkpoint, BertShape]:
    checkpoint = find_checkpoint(_inside_download(model), ADVICE)
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in checkpoint.shapes:
        raise InputError(f"{checkpoint.location} is a TF2 checkpoint: use the one in tf1_ckpt")
    shape = _resolve_decoder(checkpoint, _read_shape(checkpoint))
    padded = list(filter(_VOCABULARY_TABLE.search, checkpoint.shapes))
    checkpoint.check(destinations(skeleton(shape), checkpoint), lambda name: bool(_UNUSED.search(name)), padded)
    return checkpoint, shape


def skeleton(shape: BertShape, dropout: float = 0, kernels: Kernels | None = None) -> Bert:
    with torch.device("meta"):
        return Bert(shape, dropout, kernels or Kernels())


def load(model: Bert, checkpoint: Checkpoint) -> None:
    checkpoint.load(destinations(model, checkpoint))


def destinations(model: Bert, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return each parameter under the name, and in the orientation, that this checkpoint uses."""
    named = hugging_face_parameters(model)
    if any("/" in name for name in checkpoint.shapes):
        translated = {_tensorflow_name(name): parameter for name, parameter in named.items()}
        return {name: tensor.T if name.endswith("/kernel") else tensor for name, tensor in translated.items()}
    return named


def hugging_face_parameters(model: Bert) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if module.startswith("layers."):
            _, index, part = module.split(".")
            named[f"bert.encoder.layer.{index}.{_LAYER_MODULES[part]}.{kind}"] = parameter
        else:
            named[f"{_MODULES[module]}.{kind}"] = parameter
    return named


def save(model: Bert, shape: BertShape, folder: Path) -> None:
    kind = {"model_type": "bert", "architectures": ["BertForPreTraining"], "hidden_act": "gelu_pytorch_tanh"}
    options = {"layer_norm_eps": shape.norm_epsilon, "tie_word_embeddings": shape.tied_decoder}
    sizes = {key: getattr(shape, name) for name, key in _CONFIG_KEYS.items()}
    tensors = hugging_face_parameters(model)
    if not shape.tied_decoder:
        tensors[_DECODER_BIAS] = tensors[_BIAS]
    save_weights(folder, tensors, kind | options | sizes)


def _inside_download(model: str) -> str:
    """Return tf1_ckpt/ if MODEL is MLCommons' download, which has no weights beside its config and vocabulary."""
    if not model or not (inner := Path(model, "tf1_ckpt")).is_dir():
        return model
    has_weights = any(path.suffix.lower() in (".pt", ".index", ".safetensors", ".bin") for path in visible(Path(model)))
    return model if has_weights else str(inner)


def _resolve_decoder(checkpoint: Checkpoint, shape: BertShape) -> BertShape:
    """Follow transformers, which uses the decoder's own weight and bias, and ties each only to an equal tensor."""
    for name in (_DECODER, _DECODER_BIAS):
        if not shape.tied_decoder and name not in checkpoint.shapes:
            raise InputError(f"{checkpoint.location} has no tensor {name}, but tie_word_embeddings is false")
    if _DECODER_BIAS in checkpoint.shapes:
        checkpoint.drop(_BIAS)
        checkpoint.tie(_BIAS, _DECODER_BIAS)
    if shape.tied_decoder and not checkpoint.tie(_WORDS, _DECODER):
        note(f"{checkpoint.location} has its own {_DECODER}, which is used despite tie_word_embeddings")
        return replace(shape, tied_decoder=False)
    return shape


def _read_shape(checkpoint: Checkpoint) -> BertShape:
    """Read the config, which MLCommons' download keeps one folder up. Without a config, assume BERT-large."""
    folder = checkpoint.folder
    places = [folder / "bert_config.json", folder / "config.json", folder.parent / "bert_config.json"]
    if checkpoint.standard:
        places.insert(0, folder / "config.json")
    path = next(filter(Path.is_file, places), None)
    if path is None:
        return BertShape()
    config = _DEFAULT_SIZES | read_config(path)
    require(path, config, _SUPPORTED)
    sizes = positive_fields(path, config, _CONFIG_KEYS)
    if sizes["hidden"] % sizes["heads"]:
        raise InputError(f"{path}: hidden_size is not a multiple of num_attention_heads")
    from_transformers = checkpoint.standard and path.name == "config.json"  # Its vocabulary has no padding rows.
    if sizes["vocabulary"] == _PADDED_VOCABULARY and not from_transformers:
        sizes["vocabulary"] = BertShape().vocabulary
    epsilon = positive_number(path, config, "layer_norm_eps", BertShape().norm_epsilon)
    return BertShape(**sizes, norm_epsilon=epsilon, tied_decoder=bool(config.get("tie_word_embeddings", True)))


def _tensorflow_name(name: str) -> str:
    module, _, kind = name.replace("layer.", "layer_").replace(".", "/").rpartition("/")
    if module.endswith("LayerNorm"):
        return f"{module}/{_OLD_NORM_NAMES[kind]}"
    if module.endswith("_embeddings"):
        return module
    if module in ("cls/predictions", "cls/seq_relationship"):
        return f"{module}/output_{'weights' if kind == 'weight' else kind}"
    return f"{module}/{'kernel' if kind == 'weight' else kind}"
