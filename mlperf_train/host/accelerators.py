"""Recognise accelerator models by name, and look up their memory, compute capability and peak speed."""

import re
from functools import lru_cache
from typing import NamedTuple


class Accelerator(NamedTuple):
    name: str
    memory_gib: float  # From MLPerf system descriptions. It is nominal for A100, H200, B300 and Gaudi2.
    capability: tuple[int, int] | None  # CUDA's compute capability.
    peaks: tuple[float, ...]  # Dense TFLOP/s at 16, 8 and 4 bits. Vendors advertise twice these, with sparsity.


_TABLE = (
    Accelerator("GB300", 277.5, (10, 3), (2500, 5000, 15000)),
    Accelerator("GB200", 185.0, (10, 0), (2500, 5000, 10000)),
    Accelerator("B300", 270.0, (10, 3), (2250, 4500, 13100)),
    Accelerator("B200", 179.1, (10, 0), (2250, 4500, 9000)),
    Accelerator("GH200", 95.6, (9, 0), (989, 1979)),  # The smaller of its two memory sizes.
    Accelerator("H200", 141.0, (9, 0), (989, 1979)),
    Accelerator("H200 NVL", 141.0, (9, 0), (835, 1671)),
    Accelerator("H100", 79.6, (9, 0), (989, 1979)),
    Accelerator("H100 NVL", 93.6, (9, 0), (835, 1671)),
    Accelerator("H100 PCIe", 79.6, (9, 0), (756, 1513)),
    Accelerator("A100", 80.0, (8, 0), (312,)),
    Accelerator("A100 PCIe", 80.0, (8, 0), (312,)),
    Accelerator("A100 40GB", 40.0, (8, 0), (312,)),
    Accelerator("A100 PCIe 40GB", 40.0, (8, 0), (312,)),
    Accelerator("Gaudi2", 96.0, None, (432, 865)),
)
ACCELERATORS = {accelerator.name: accelerator for accelerator in _TABLE}


class Links(NamedTuple):
    memory: float  # Bytes per second.
    nvlink: float  # Bytes per second, in one direction.
    domain: int  # The GPUs that NVLink connects.


_HOPPER_SXM, _BLACKWELL_HGX, _BLACKWELL_RACK = Links(3.35e12, 450e9, 8), Links(8e12, 900e9, 8), Links(8e12, 900e9, 72)
LINKS = {"H100": _HOPPER_SXM, "H200": _HOPPER_SXM._replace(memory=4.8e12), "A100": Links(2e12, 300e9, 8)}
LINKS |= dict.fromkeys(("B200", "B300"), _BLACKWELL_HGX) | dict.fromkeys(("GB200", "GB300"), _BLACKWELL_RACK)

_PEAK_COLUMNS = {"bfloat16": 0, "fp8": 1, "mxfp8": 1, "nvfp4": 2, "fp4": 2}
_VENDOR_WORDS = re.compile(r"\((R|TM)\)|\b(NVIDIA|AMD|Intel|Habana|Instinct|Radeon|GeForce|GPU)\b", re.IGNORECASE)
_MODEL = re.compile(r"\b(G[BH]\d{3}|[ABHV]\d00|MI\d{3}[AX]?)(?![^\W_])", re.IGNORECASE)
# A system's name runs its words together, as in DGXH100 and XE8545x4A100-SXM-40GB. NVL72 is a rack, not a variant.
_CHIPS = "|".join(dict.fromkeys(name.split()[0] for name in ACCELERATORS))
_MODEL_WORDS = re.compile(rf"(?:{_CHIPS})(?!\d)|Gaudi\W\d|NVL(?!\d|ink)|PCIe|(?<!\d)40 ?GB", re.IGNORECASE)
_LONGEST_NAME = 200


@lru_cache
def accelerator_model(name: str) -> str:
    """Normalise the name that a driver or a submitter uses for a model. Variants that differ in speed stay distinct."""
    name = " ".join(_VENDOR_WORDS.sub(" ", name[:_LONGEST_NAME]).split())
    if gaudi := re.search(r"gaudi\W?(\d)", name, re.IGNORECASE):
        return f"Gaudi{gaudi[1]}"
    if re.search(r"\bCPU\b|^N/A$", name, re.IGNORECASE):
        return "CPU"
    if not (model := _MODEL.search(name)):
        return name
    forms = [form for form in ("NVL", "PCIe") if re.search(rf"\b{form}\b", name, re.IGNORECASE)]
    form = forms[:1] if len(model[1]) == len("H100") else []  # In GB200 NVL and the like, NVL names the system.
    memory = ["40GB"] if re.search(r"\b40 ?GB", name, re.IGNORECASE) else []
    return " ".join([model[1].upper(), *form, *memory])


def find_accelerator(name: str) -> Accelerator | None:
    """Return the model in the name of a device or a system, or None if the table lacks it."""
    words = _MODEL_WORDS.findall(_VENDOR_WORDS.sub("", name.replace("_", " ")))
    return ACCELERATORS.get(accelerator_model(" ".join(words)))


def peak_tflops(device_name: str, precision: str) -> float | None:
    """Return the dense peak, or None if the table lacks it. `precision` is spelled as in MLPerf's rules."""
    peaks = accelerator.peaks if (accelerator := find_accelerator(device_name)) else ()
    return dict(enumerate(peaks)).get(_PEAK_COLUMNS.get(precision, -1))
