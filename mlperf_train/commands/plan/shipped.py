"""Read the shipped configs of a benchmark, as examples of what works at their sizes."""

import os
from functools import cache

from mlperf_train.config.load import shipped_configs
from mlperf_train.config.registry import settings_class
from mlperf_train.config.shell import source
from mlperf_train.host.accelerators import find_accelerator
from mlperf_train.settings import Settings
from mlperf_train.settings_parser import parse_settings


def examples_for(settings: Settings, device: str, devices: int) -> dict[str, Settings]:
    """Return the official configs by name. Those for this kind of device come first, and then the nearest in size."""

    def distance(item: tuple[str, Settings]) -> tuple[object, ...]:
        other, size = item[1], devices_of(item[1])
        model = find_accelerator(other.dgxsystem)
        other_vendor = (other.device == "hpu") != (device == "Gaudi2")
        return (
            other_vendor,
            max(size / devices, devices / size),
            other.fp4 != settings.fp4,
            model and model.name != device,
        )

    alike = (item for item in _shipped(settings.family).items() if item[1].facts == settings.facts and not item[1].mini)
    return dict(sorted(alike, key=distance))


def devices_of(settings: Settings) -> int:
    return settings.dgxnnodes * settings.dgxngpu


def global_batch_of(settings: Settings) -> int:
    return settings.batch_sizes()[0] * settings.layout(devices_of(settings)).dp


@cache
def _shipped(family: str) -> dict[str, Settings]:
    """The user's exports must not change the examples."""
    clean = {"PATH": os.environ.get("PATH", os.defpath)}
    files = {name: path for name, path in shipped_configs().items() if path.parent.name == family}
    return {name: parse_settings(settings_class(family), source(path, clean).variables) for name, path in files.items()}
