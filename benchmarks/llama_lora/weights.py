"""Our fused Llama parameters under the names of stock and fused-QKV Hugging Face checkpoints."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.errors import InputError
from mlperf_train.kernels import Kernels
from mlperf_train.mllog.records import is_number
from mlperf_train.models.llama import Block, Llama, LlamaShape, LoraLinear
from mlperf_train.weights.checkpoint import SIZE_KEYS, Checkpoint, positive_fields, read_json
from mlperf_train.weights.find import find_checkpoint
from mlperf_train.weights.save import save_weights

ADVICE = (
    "Llama 2 70B is gated: accept its licence at https://huggingface.co/meta-llama/Llama-2-70b-hf and log in with "
    "`hf auth login`; MLCommons members get Llama2-70b-fused-qkv-mlperf at https://llama2.mlcommons.org. MODEL must be "
    "a hub name, or a folder with config.json and safetensors."
)

_QKV = ("q_proj", "k_proj", "v_proj")


def find_weights(model: str) -> tuple[Checkpoint, LlamaShape]:
    checkpoint = find_checkpoint(model, ADVICE)
    shape = _read_shape(checkpoint.folder / "config.json")
    copies = ("rotary_emb.inv_freq", "lm_head.weight") if shape.tied_head else ("rotary_emb.inv_freq",)
    checkpoint.check(destinations(skeleton(shape), checkpoint), unused=lambda name: name.endswith(copies))
    return checkpoint, shape


def skeleton(shape: LlamaShape, kernels: Kernels | None = None, recompute: bool = False) -> Llama:
    with torch.device("meta"):
        return Llama(shape, kernels or Kernels(), recompute).requires_grad_(False)


def destinations(model: Llama, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Views into our parameters, so that a checkpoint's separate matrices land in the fused ones without a copy."""
    fused = any("qkv_proj" in name for name in checkpoint.shapes)
    named: dict[str, Tensor] = {"model.embed_tokens": model.embedding.weight, "model.norm": model.norm.weight}
    if model.head:
        named["lm_head"] = model.head.weight
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        qkv = block.qkv.weight
        attention = {"qkv_proj": qkv} if fused else dict(zip(_QKV, qkv.split(model.shape.qkv_sizes), strict=True))
        gate, up = block.gate_up.weight.chunk(2)
        parts = {
            **{f"self_attn.{name}": matrix for name, matrix in attention.items()},
            "self_attn.o_proj": block.attention_output.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block.down.weight,
            "input_layernorm": block.attention_norm.weight,
            "post_attention_layernorm": block.mlp_norm.weight,
        }
        named |= {f"model.layers.{index}.{name}": tensor for name, tensor in parts.items()}
    return {f"{name}.weight": tensor for name, tensor in named.items()}


def save_adapters(model: Llama, config: dict[str, Any], folder: Path) -> None:
    """For peft on a stock Llama. The one QKV adapter becomes three that share A, which is the same function."""
    tensors: dict[str, Tensor] = {}
    for index, block in enumerate(model.blocks):
        qkv, output = block.qkv, block.attention_output
        assert isinstance(qkv, LoraLinear) and isinstance(output, LoraLinear)
        pairs = {name: (qkv.lora_a, b) for name, b in zip(_QKV, qkv.lora_b.split(model.shape.qkv_sizes), strict=True)}
        for name, (a, b) in (pairs | {"o_proj": (output.lora_a, output.lora_b)}).items():
            prefix = f"base_model.model.model.layers.{index}.self_attn.{name}"
            tensors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    kind = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": [*_QKV, "o_proj"]}
    save_weights(folder, tensors, kind | config, prefix="adapter_")


def _read_shape(path: Path) -> LlamaShape:
    config = {key: value for key, value in read_json(path).items() if value is not None}
    for key, supported in (("model_type", "llama"), ("hidden_act", "silu")):
        if config.get(key, supported) != supported:
            raise InputError(f"{path} has {key} {config[key]!r}, and only {supported!r} is supported")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise InputError(f"{path} asks for RoPE scaling, which this benchmark does not have")
    sizes = positive_fields(path, config, SIZE_KEYS)
    implied = {"num_key_value_heads": sizes["heads"], "head_dim": sizes["hidden"] // sizes["heads"]}
    sizes |= positive_fields(path, implied | config, {"kv_heads": "num_key_value_heads", "head_size": "head_dim"})
    theta, epsilon = rope.get("rope_theta", config.get("rope_theta", 10000)), config.get("rms_norm_eps", 1e-6)
    if not all(is_number(value) and value > 0 for value in (theta, epsilon)):
        raise InputError(f"{path} needs rope_theta and rms_norm_eps as numbers above 0")
    tied = bool(config.get("tie_word_embeddings"))
    return LlamaShape(**sizes, rope_theta=float(theta), norm_epsilon=epsilon, tied_head=tied)
