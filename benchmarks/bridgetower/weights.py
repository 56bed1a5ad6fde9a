"""Map our BridgeTower's sizes and parameters to their names in a Hugging Face checkpoint."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.benchmarks.bridgetower.model import VISION_HEAD_SIZE, BridgeTower, BridgeTowerShape
from mlperf_train.errors import InputError, note
from mlperf_train.ops.kernels import Kernels
from mlperf_train.weights.checkpoint import Checkpoint, read_json
from mlperf_train.weights.find import find_checkpoint
from mlperf_train.weights.model_config import SIZE_KEYS, positive_fields, positive_number, read_config, require
from mlperf_train.weights.save import save_weights

PUBLISHED = "BridgeTower/bridgetower-large-itm-mlm-itc"
ADVICE = f"The published runs start from {PUBLISHED}. MODEL must be a hub name, or a folder that holds such a model."

_CONFIG_KEYS = {name: f"text_config.{key}" for name, key in SIZE_KEYS.items()} | {
    "positions": "text_config.max_position_embeddings",
    "pad_token": "text_config.pad_token_id",
    "cross_layers": "num_hidden_layers",
    "contrastive": "contrastive_hidden_size",
    "vision_hidden": "vision_config.hidden_size",
    "image_size": "vision_config.image_size",
    "patch_size": "vision_config.patch_size",
}
# A config may omit values that equal transformers' defaults, which describe the base model.
_DEFAULTS = BridgeTowerShape(12, 6, 768, 12, 3072, vision_hidden=768, image_size=288, patch_size=16)
_ARCHITECTURE = {
    "model_type": "bridgetower",
    "share_cross_modal_transformer_layers": True,
    "share_link_tower_layers": False,
    "link_tower_type": "add",
    "text_config.hidden_act": "gelu",
    "text_config.is_decoder": False,
    "text_config.position_embedding_type": "absolute",
    "text_config.type_vocab_size": 1,
    "vision_config.share_layernorm": True,
    "vision_config.remove_last_layer": False,
}
_TOWERS = ("text_config", "vision_config")

_TEXT, _VISION = "bridgetower.text_model", "bridgetower.vision_model.visual"
_MODULES = {
    "text_embedding.words": f"{_TEXT}.embeddings.word_embeddings",
    "text_embedding.positions": f"{_TEXT}.embeddings.position_embeddings",
    "text_embedding.segment": f"{_TEXT}.embeddings.token_type_embeddings",
    "text_embedding.norm": f"{_TEXT}.embeddings.LayerNorm",
    "image_embedding.positions": f"{_VISION}.embeddings.position_embedding",
    "image_embedding.norm": f"{_VISION}.ln_pre",
    "projection.image_norm": f"{_VISION}.ln_post",
    "projection.text": "bridgetower.cross_modal_text_transform",
    "projection.image": "bridgetower.cross_modal_image_transform",
    "projection.modalities": "bridgetower.token_type_embeddings",
    "text_pooler": "bridgetower.cross_modal_text_pooler.dense",
    "image_pooler": "bridgetower.cross_modal_image_pooler.dense",
    "text_head": "itc_text_head.fc",
    "image_head": "itc_image_head.fc",
    "joint_head": "itc_cross_modal_head.fc",
}
_BARE_PARAMETERS = {
    "image_embedding.patches": f"{_VISION}.embeddings.patch_embedding.weight",
    "image_embedding.first": f"{_VISION}.embeddings.class_embedding",
    "logit_scale": "logit_scale",
}
_POST_NORM_MODULES = {
    "attention.qkv": "attention.self.*.",
    "attention.output": "attention.output.dense.",
    "attention_norm": "attention.output.LayerNorm.",
    "cross_attention.qkv": "crossattention.self.*.",
    "cross_attention.output": "crossattention.output.dense.",
    "cross_norm": "crossattention.output.LayerNorm.",
    "expand": "intermediate.dense.",
    "contract": "output.dense.",
    "output_norm": "output.LayerNorm.",
}
_VISION_MODULES = {
    "attention.qkv": "attn.in_proj_",
    "attention.output": "attn.out_proj.",
    "attention_norm": "ln_1.",
    "expand_norm": "ln_2.",
    "expand": "mlp.c_fc.",
    "contract": "mlp.c_proj.",
}
_STACKS = {
    "text_layers": (f"{_TEXT}.encoder.layer", _POST_NORM_MODULES),
    "vision_layers": (f"{_VISION}.transformer.resblocks", _VISION_MODULES),
    "cross_text_layers": ("bridgetower.cross_modal_text_layers", _POST_NORM_MODULES),
    "cross_image_layers": ("bridgetower.cross_modal_image_layers", _POST_NORM_MODULES),
}
# Pretraining's heads, the text tower's own pooler, and constants that older versions saved.
_UNUSED = re.compile(r"^(?!bridgetower\.)|\.text_model\.pooler\.|\.(position|token_type)_ids$")


def find_weights(model: str) -> tuple[Checkpoint, BridgeTowerShape]:
    checkpoint = find_checkpoint(model, ADVICE)
    shape = _read_shape(checkpoint.folder)
    if "itc_text_head.fc.weight" not in checkpoint.shapes:
        raise InputError(f"{checkpoint.location} has no contrastive heads (itc_text_head). {ADVICE}")
    checkpoint.check(_destinations(skeleton(shape), checkpoint), unused=lambda name: bool(_UNUSED.search(name)))
    if "logit_scale" not in checkpoint.shapes:
        note(f"{checkpoint.location} has no logit_scale, so it starts at {shape.start_scale:g}")
    return checkpoint, shape


def skeleton(shape: BridgeTowerShape, dropout: float = 0.0, kernels: Kernels | None = None) -> BridgeTower:
    with torch.device("meta"):
        return BridgeTower(shape, dropout, kernels or Kernels())


@torch.no_grad()
def load(model: BridgeTower, checkpoint: Checkpoint) -> None:
    model.logit_scale.fill_(model.shape.start_scale)
    checkpoint.load(_destinations(model, checkpoint))


def hugging_face_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename our parameters to Hugging Face's names. Most fused QKV projections become three views."""
    named: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        theirs = _hugging_face_name(name)
        if "*" in theirs:
            parts = zip(("query", "key", "value"), tensor.chunk(3), strict=True)
            named |= {theirs.replace("*", role): part for role, part in parts}
        else:
            named[theirs] = tensor
    return named


def save(tensors: dict[str, Tensor], shape: BridgeTowerShape, dropout: float, folder: Path) -> None:
    """Save the state dict `tensors` as a Hugging Face checkpoint, with its config and image processor."""
    flat = {key: getattr(shape, name) for name, key in _CONFIG_KEYS.items()} | _implied(shape) | _ARCHITECTURE
    flat |= {"text_config.hidden_dropout_prob": dropout, "text_config.attention_probs_dropout_prob": dropout}
    config: dict[str, Any] = {"architectures": ["BridgeTowerForContrastiveLearning"], **{name: {} for name in _TOWERS}}
    for key, value in (flat | {"logit_scale_init_value": shape.start_scale}).items():
        tower, _, name = key.rpartition(".")
        (config[tower] if tower else config)[name] = value
    save_weights(folder, hugging_face_names(tensors), config)
    processor = {
        "image_processor_type": "BridgeTowerImageProcessor",
        "image_mean": shape.pixel_means,
        "image_std": shape.pixel_deviations,
        "size": {"shortest_edge": shape.image_size},
        "crop_size": {"shortest_edge": shape.image_size},
        "size_divisor": shape.patch_size,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, indent=2) + "\n")


def _destinations(model: BridgeTower, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the tensors to load. As in transformers, a missing `logit_scale` comes from the config."""
    named = hugging_face_names(model.state_dict())
    return {name: tensor for name, tensor in named.items() if name != "logit_scale" or name in checkpoint.shapes}


def _hugging_face_name(name: str) -> str:
    """Return the checkpoint's name for a parameter. A `*` in it stands for query, key and value."""
    module, _, kind = name.rpartition(".")
    if name in _BARE_PARAMETERS:
        return _BARE_PARAMETERS[name]
    if module in _MODULES:
        return f"{_MODULES[module]}.{kind}"
    stack, index, part = module.split(".", 2)
    if stack == "bridges":
        norm = "layernorm" if index == "0" else f"link_tower.{int(index) - 1}.LayerNorm"
        return f"bridgetower.cross_modal_{part.removesuffix('_norm')}_{norm}.{kind}"
    prefix, modules = _STACKS[stack]
    return f"{prefix}.{index}.{modules[part]}{kind}"


def _implied(shape: BridgeTowerShape) -> dict[str, Any]:
    """Return the config keys that repeat a value of `shape` and must agree with it."""
    epsilons = {f"{prefix}layer_norm_eps": shape.norm_epsilon for prefix in ("", "text_config.", "vision_config.")}
    return epsilons | {"hidden_size": shape.hidden, "vision_config.num_hidden_layers": shape.layers}


def _read_shape(folder: Path) -> BridgeTowerShape:
    path = folder / "config.json"
    stated = read_config(path)
    config = _implied(_DEFAULTS) | {key: getattr(_DEFAULTS, name) for name, key in _CONFIG_KEYS.items()} | stated
    for tower in _TOWERS:
        if isinstance(stated.get(tower), dict):
            config |= {f"{tower}.{key}": value for key, value in stated[tower].items()}
    require(path, config, {key: [value] for key, value in _ARCHITECTURE.items()})
    epsilon = positive_number(path, config, "layer_norm_eps")
    if not _is_number(scale := config.get("logit_scale_init_value", _DEFAULTS.start_scale)):
        raise InputError(f"{path} needs logit_scale_init_value as a number, but has {scale!r}")
    found = positive_fields(path, config, _CONFIG_KEYS) | _read_normalisation(folder)
    shape = BridgeTowerShape(**found, norm_epsilon=epsilon, start_scale=scale)
    require(path, config, {key: [value] for key, value in _implied(shape).items()})
    errors = {
        "the text's hidden_size is not a multiple of its heads": shape.hidden % shape.heads,
        f"the vision hidden_size is not a multiple of {VISION_HEAD_SIZE}": shape.vision_hidden % VISION_HEAD_SIZE,
        "image_size is not a multiple of patch_size": shape.image_size % shape.patch_size,
        "there are more cross-modal layers than a tower has": shape.cross_layers > shape.layers,
        "pad_token_id is not in the vocabulary": shape.pad_token >= shape.vocabulary,
    }
    if error := next(filter(errors.get, errors), None):
        raise InputError(f"{path}: {error}")
    return shape


def _read_normalisation(folder: Path) -> dict[str, Any]:
    """Read the pixel means and deviations. transformers 5 saves them in the processor's config, and prefers that."""
    path = folder / "processor_config.json"
    config = read_json(path).get("image_processor") if path.is_file() else None
    if not isinstance(config, dict):
        if not (path := folder / "preprocessor_config.json").is_file():
            note(f"there is no {path}, so images are normalised with CLIP's mean and deviation")
            return {}
        config = read_json(path)
    require(path, config, {"do_rescale": [True], "rescale_factor": [1 / 255]})
    if config.get("do_normalize") is False:
        config = {"image_mean": 0, "image_std": 1}
    found = {}
    for name, key, above in (("pixel_means", "image_mean", -math.inf), ("pixel_deviations", "image_std", 0)):
        if (stated := config.get(key)) is not None:
            values = stated if isinstance(stated, list) else [stated] * 3
            if len(values) != 3 or not all(_is_number(value) and value > above for value in values):
                raise InputError(f"{path} needs {key} for three channels, but has {stated!r}")
            found[name] = tuple(values)
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
