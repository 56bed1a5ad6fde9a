"""Which accelerators trained a set, under one name for each model."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from mlperf_train.mllog.records import Log

_VENDORS_WORDS = re.compile(r"\((R|TM)\)|\b(NVIDIA|AMD|Intel|Habana|Instinct|Radeon|GeForce|GPU)\b", re.IGNORECASE)
_MODEL = re.compile(r"\b(G[BH]\d{3}|[ABHV]\d00|MI\d{3}[AX]?)(?![^\W_])", re.IGNORECASE)
_LONGEST_NAME = 200
_MOST_DEVICES = 10**7


class Accelerators(NamedTuple):
    model: str | None = None
    number: int | None = None


def accelerator_model(name: str) -> str:
    """Drivers and submitters spell one model in many ways. Forms that differ in speed stay apart."""
    name = " ".join(_VENDORS_WORDS.sub(" ", name[:_LONGEST_NAME]).split())
    if gaudi := re.search(r"gaudi\W?(\d)", name, re.IGNORECASE):
        return f"Gaudi{gaudi[1]}"
    if re.search(r"\bCPU\b|^N/A$", name, re.IGNORECASE):
        return "CPU"
    if not (model := _MODEL.search(name)):
        return name
    forms = [form for form in ("NVL", "PCIe") if re.search(rf"\b{form}\b", name, re.IGNORECASE)]
    forms = forms[:1] * (len(model[1]) == len("H100")) + ["40GB"] * bool(re.search(r"\b40 ?GB", name, re.IGNORECASE))
    return " ".join([model[1].upper(), *forms])


def accelerators_of(log: Log | None, system: dict[str, Any]) -> Accelerators:
    """What the run logged counts before the system file, which may describe a larger machine."""
    devices = log.value("devices") if log else None
    devices = devices if isinstance(devices, dict) else {}
    name = devices.get("name") or system.get("accelerator_model_name")
    sizes = ("number_of_nodes", "accelerators_per_node")
    counts = (
        _product(devices.get("count")),
        _product(*map(log.value, sizes)) if log else None,
        _product(*map(system.get, sizes)),
    )
    model = accelerator_model(name) if isinstance(name, str) else None
    return Accelerators(model or None, next(filter(None, counts), None))


def nodes_of(log: Log, system: dict[str, Any]) -> int | None:
    host = log.value("host")
    counts = (host.get("nodes") if isinstance(host, dict) else None, log.value("number_of_nodes"))
    return next(filter(None, map(_product, (*counts, system.get("number_of_nodes")))), None)


def _product(*counts: Any) -> int | None:
    product = 1.0
    with suppress(TypeError, ValueError, OverflowError):
        for count in counts:
            product *= float(count)
        if 1 <= product <= _MOST_DEVICES and product.is_integer():
            return int(product)
    return None
