"""Read a run's accelerator model, accelerator count and node count from its log or its system file."""

from contextlib import suppress
from typing import Any, NamedTuple

from mlperf_train.host.accelerators import accelerator_model
from mlperf_train.mllog.records import Log

_MAX_DEVICES = 10**7


class Accelerators(NamedTuple):
    model: str | None
    number: int | None


def accelerators_of(log: Log | None, system: dict[str, Any]) -> Accelerators:
    """Prefer the log to the system file, which may describe a larger machine than the run used."""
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
    """Multiply counts that may be text. Return None unless the result is a plausible whole number."""
    product = 1.0
    with suppress(TypeError, ValueError, OverflowError):
        for count in counts:
            product *= float(count)
        if 1 <= product <= _MAX_DEVICES and product.is_integer():
            return int(product)
    return None
