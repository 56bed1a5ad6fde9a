"""Our BERT parameters under the names of Hugging Face, NVIDIA and TensorFlow checkpoints."""

import re
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from mlperf_train.errors import InputError
from mlperf_train.kernels import Kernels
from mlperf_train.models.bert import Bert, BertShape
from mlperf_train.weights.checkpoint import SIZE_KEYS, Checkpoint, positive_fields, read_json
from mlperf_train.weights.find import find_checkpoint
from mlperf_train.weights.save import save_weights

ADVICE = (
    "The official checkpoint is model.ckpt-28252, which MLCommons hosts (see retired_benchmarks/bert in "
    "https://github.com/mlcommons/training). MODEL must name its TF1 files, NVIDIA's model.ckpt-28252.pt, or "
    "safetensors with Hugging Face names."
)

_CONFIG_KEYS = SIZE_KEYS | {"positions": "max_position_embeddings", "segments": "type_vocab_size"}
_MODULES = {
    "words": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "embedding_norm": "bert.embeddings.LayerNorm",
    "masked_word": "cls.predictions",
    "masked_word.transform": "cls.predictions.transform.dense",
    "masked_word.norm": "cls.predictions.transform.LayerNorm",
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
    r"|^cls\.predictions\.decoder\.|\.position_ids$"  # Copies of tied weights, and a constant.
)
_PADDED_VOCABULARY = 30528


def find_weights(model: str) -> tuple[Checkpoint, BertShape]:
    checkpoint = find_checkpoint(model, ADVICE)
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in checkpoint.shapes:
        raise InputError(f"{checkpoint.location} is a TF2 checkpoint: use the one in tf1_ckpt")
    shape = _read_shape(checkpoint.folder)
    vocabulary_tables = [name for name in checkpoint.shapes if re.search(r"word_embeddings|predictions.\w*bias", name)]
    checkpoint.check(
        destinations(skeleton(shape), checkpoint),
        unused=lambda name: bool(_UNUSED.search(name)),
        padded=vocabulary_tables,
    )
    return checkpoint, shape


def skeleton(shape: BertShape, dropout: float = 0, kernels: Kernels | None = None) -> Bert:
    with torch.device("meta"):
        return Bert(shape, dropout, kernels or Kernels())


def destinations(model: Bert, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Each parameter, under the name and in the orientation that this checkpoint has for it."""
    named = hugging_face_parameters(model)
    if any("/" in name for name in checkpoint.shapes):
        translated = {_tensorflow_name(name): parameter for name, parameter in named.items()}
        return {name: tensor.T if name.endswith("/kernel") else tensor for name, tensor in translated.items()}
    if "bert.embeddings.LayerNorm.gamma" in checkpoint.shapes:
        return {_with_old_norm_name(name): parameter for name, parameter in named.items()}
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
    config = {"model_type": "bert", "architectures": ["BertForPreTraining"], "hidden_act": "gelu_pytorch_tanh"}
    sizes = {_CONFIG_KEYS[name]: size for name, size in asdict(shape).items()}
    save_weights(folder, hugging_face_parameters(model), config | sizes)


def _read_shape(folder: Path) -> BertShape:
    """MLCommons' download keeps bert_config.json one folder above the checkpoint. Without a config it is BERT-large."""
    places = (folder / "bert_config.json", folder / "config.json", folder.parent / "bert_config.json")
    path = next(filter(Path.is_file, places), None)
    if path is None:
        return BertShape()
    config = read_json(path)
    if config.get("model_type", "bert") != "bert" or not str(config.get("hidden_act", "gelu")).startswith("gelu"):
        raise InputError(f"{path} describes a model other than BERT with GELU")
    if config.get("tie_word_embeddings") is False:
        raise InputError(f"{path} has an untied decoder, and the benchmark's is tied")
    sizes = positive_fields(path, config, _CONFIG_KEYS)
    if sizes["hidden"] % sizes["heads"]:
        raise InputError(f"{path}: hidden_size is not a multiple of num_attention_heads")
    if sizes["vocabulary"] == _PADDED_VOCABULARY:
        sizes["vocabulary"] = BertShape().vocabulary
    return BertShape(**sizes)


def _with_old_norm_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    return f"{module}.{_OLD_NORM_NAMES[kind]}" if module.endswith("LayerNorm") else name


def _tensorflow_name(name: str) -> str:
    module, _, kind = _with_old_norm_name(name).replace("layer.", "layer_").replace(".", "/").rpartition("/")
    if module.endswith("_embeddings"):
        return module
    if module in ("cls/predictions", "cls/seq_relationship"):
        return f"{module}/output_{'weights' if kind == 'weight' else kind}"
    return f"{module}/{'kernel' if kind == 'weight' else kind}"
