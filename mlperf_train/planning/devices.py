"""The devices that a job may be planned for, and what MLPerf entries reached on them."""

from dataclasses import dataclass
from typing import NamedTuple

from mlperf_train.errors import InputError
from mlperf_train.settings import Settings

# In GiB. A name comes before those that it contains.
MEMORY = {
    **{"GB300": 277.5, "GB200": 185.0, "B300": 270.0, "B200": 179.1},
    **{"H200": 141.0, "H100": 79.6, "A100": 80.0, "Gaudi2": 96.0},
}
CAPABILITY = {"A100": (8, 0), "H100": (9, 0), "H200": (9, 0)} | dict.fromkeys(("B200", "GB200"), (10, 0))
CAPABILITY |= dict.fromkeys(("B300", "GB300"), (10, 3))


class Rate(NamedTuple):
    per_device: float  # Samples a second.
    source: str


_PUBLISHED = {  # Samples a second on each device, the round, the number of devices, the precision.
    ("resnet", "Gaudi2"): (5423, "2.1", 8, "bf16"),
    ("resnet", "H100"): (7160, "4.0", 8, "fp16"),
    ("resnet", "H200"): (7950, "4.0", 8, "fp16"),
    ("bert", "Gaudi2"): (307, "2.1", 8, "bf16"),
    ("bert", "H100"): (970, "4.0", 8, "FP8"),
    ("bert", "B200"): (1448, "5.0", 8, "FP8"),
    ("bert", "GB200"): (1490, "5.0", 8, "FP8 (unconfirmed)"),
    ("llama2_70b_lora", "Gaudi2"): (0.085, "4.0", 8, "FP8"),
    ("llama2_70b_lora", "H100"): (0.269, "4.0", 8, "FP8"),
    ("llama2_70b_lora", "H200"): (0.310, "4.0", 8, "FP8"),
    ("llama2_70b_lora", "B200"): (0.661, "5.0", 8, "FP8"),
    ("llama2_70b_lora", "GB200"): (0.673, "5.0", 8, "FP8"),
    ("llama2_70b_lora", "GB300"): (1.341, "5.1", 8, "NVFP4"),
    ("llama31_8b", "H100"): (1.347, "5.1", 64, "FP8"),
    ("llama31_8b", "H200"): (1.416, "5.1", 64, "FP8"),
    ("llama31_8b", "B200"): (4.388, "5.1", 8, "NVFP4"),
    ("llama31_8b", "GB200"): (4.925, "5.1", 8, "NVFP4"),
    ("llama31_8b", "GB300"): (5.795, "5.1", 8, "NVFP4"),
    ("llama31_405b", "H100"): (0.0408, "5.0", 512, "FP8"),
    ("llama31_405b", "GB200"): (0.0901, "5.0", 512, "FP8"),
    ("llama31_405b", "GB300"): (0.1712, "5.1", 512, "NVFP4"),
}


@dataclass(frozen=True)
class Device:
    name: str
    memory_gib: float


def target_device(settings: Settings, asked: str | None, memory_gib: float | None) -> Device | None:
    """None for a CPU, and where nothing names a device."""
    name = _named_in(asked or settings.dgxsystem)
    if asked and not name and not memory_gib:
        raise InputError(f"--accelerator {asked} is not one of {', '.join(MEMORY)}: give its --memory too")
    if not asked:
        name = {"hpu": "Gaudi2", "cpu": None}.get(settings.device, name)
    if memory_gib:
        return Device(name or asked or "device", memory_gib)
    return Device(name, MEMORY[name]) if name else None


def _named_in(text: str) -> str | None:
    return next((name for name in MEMORY if name.lower() in text.lower()), None)


def published_rate(benchmark: str, device: Device | None) -> Rate | None:
    if device is None or (benchmark, device.name) not in _PUBLISHED:
        return None
    rate, version, count, precision = _PUBLISHED[benchmark, device.name]
    return Rate(rate, f"the MLPerf v{version} entry on {count} {device.name} in {precision}, with its vendor's code")
