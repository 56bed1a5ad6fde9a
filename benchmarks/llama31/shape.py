"""The model that the settings describe, and the weights that it starts from."""

from dataclasses import replace
from typing import Any

from mlperf_train.benchmarks.llama31.settings import SIZE_SETTINGS, SIZES, Llama31Settings
from mlperf_train.benchmarks.llm.checkpoint import find_llama
from mlperf_train.benchmarks.llm.model import LlamaShape, RopeScaling
from mlperf_train.errors import InputError
from mlperf_train.weights.checkpoint import Checkpoint

ADVICE = (
    "405B starts from Meta's weights, which are gated: accept the licence at "
    "https://huggingface.co/meta-llama/Llama-3.1-405B and log in with `hf auth login`. MODEL must be a hub name, a "
    "folder with config.json and safetensors, or MLCommons' NeMo folder with context/ and weights/."
)


def llama31_shape(sizes: dict[str, Any]) -> LlamaShape:
    """Return the model shape for a row of `settings.SIZES`, or for `Llama31Settings.sizes`."""
    head_size = sizes["hidden"] // sizes["heads"]
    return LlamaShape(**sizes, head_size=head_size, rope_theta=500_000.0, rope_scaling=RopeScaling())


def find_start(settings: Llama31Settings) -> tuple[Checkpoint | None, LlamaShape]:
    """Return the checkpoint, if any, and the shape. Extra layers and vocabulary in a checkpoint are cut off."""
    sizes = settings.sizes
    if not settings.model:
        if sizes == SIZES["405b"]:
            raise InputError(f"MODEL is not set. {ADVICE}")
        return None, llama31_shape(sizes)
    checkpoint, shape = find_llama(settings.model, ADVICE, sizes["vocabulary"])
    shape = replace(shape, layers=min(shape.layers, sizes["layers"]))
    if wrong := {size: name.upper() for size, name in SIZE_SETTINGS.items() if getattr(shape, size) != sizes[size]}:
        found = " ".join(f"{name}={getattr(shape, size)}" for size, name in wrong.items())
        asked = " ".join(f"{name}={sizes[size]}" for size, name in wrong.items())
        raise InputError(
            f"MODEL={settings.model} has {found}, but the settings ask for {asked}. "
            "Only 405B needs a MODEL: without one, a run starts from random weights."
        )
    return checkpoint, shape
