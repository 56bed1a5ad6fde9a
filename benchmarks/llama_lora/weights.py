"""The base model's checkpoint, and trained adapters in peft's form."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from mlperf_train.benchmarks.llm.checkpoint import find_llama
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.benchmarks.llm.slices import QKV
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.save import save_weights

ADVICE = (
    "Llama 2 70B is gated: accept its licence at https://huggingface.co/meta-llama/Llama-2-70b-hf and log in with "
    "`hf auth login`; MLCommons members get Llama2-70b-fused-qkv-mlperf at https://llama2.mlcommons.org. MODEL must be "
    "a hub name, or a folder with config.json and safetensors."
)


def find_weights(model: str) -> tuple[Checkpoint, LlamaShape]:
    return find_llama(model, ADVICE)


def save_adapters(tensors: Iterable[tuple[str, Tensor]], config: dict[str, Any], folder: Path) -> None:
    """Save adapters that peft can load on a stock Llama. The fused QKV adapter becomes three that share A."""
    saved = {f"base_model.model.{name.replace('qkv_proj', part)}": tensor for name, tensor in tensors for part in QKV}
    kind = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": [*QKV, "o_proj"]}
    save_weights(folder, saved, kind | config, prefix="adapter_")
