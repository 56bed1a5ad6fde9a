"""A slice is a Llama with fewer layers than it should have. Settings alone tell, before torch is loaded."""

from dataclasses import replace
from typing import Any

from mlperf_train.benchmarks.llama31.settings import SIZES
from mlperf_train.settings import SettingsT


def is_slice(settings: Any) -> bool:
    """A Llama 3.1 of another width is a model of its own, whose depth OVERWRITTEN_NUM_LAYERS merely states."""
    layers = getattr(settings, "overwritten_num_layers", None)
    if layers and settings.family == "llama31":
        whole = SIZES[settings.model_size]
        return layers < whole["layers"] and settings.sizes == whole | {"layers": layers}
    return layers is not None


def on_one_device(settings: SettingsT) -> SettingsT:
    """One device then takes the whole batch of one data-parallel replica."""
    return replace(settings, dgxnnodes=1, dgxngpu=1, tp=1, pp=1, cp=1, sharding="none", shard_size=None)
