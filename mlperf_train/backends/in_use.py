"""Find and wait for the accelerators that a user's own code has put to work, without starting any other."""

import sys
from contextlib import suppress

import torch

_GAUDI = "habana_frameworks.torch"


def devices_in_use() -> list[torch.device]:
    """The current device is no guide: a model may be on another, and asking torch.accelerator for it would start it."""
    if f"{_GAUDI}.core" in sys.modules and sys.modules[f"{_GAUDI}.hpu"].is_available():
        return [torch.device("hpu")]  # A process holds one card. Its is_initialized() only tells of Python's calls.
    kind = _accelerator_type()
    module = getattr(torch, kind, None)
    if kind == "mps" and module and module.is_available():
        return [torch.device(kind)] if module.current_allocated_memory() else []
    if not (module and hasattr(module, "is_initialized") and module.is_initialized()):
        return []
    with suppress(RuntimeError, AttributeError):  # A custom allocator keeps no statistics.
        return [torch.device(kind, index) for index in range(module.device_count()) if module.memory_reserved(index)]
    return [torch.device(kind, module.current_device())]


def synchronize(device: torch.device) -> None:
    if device.type == "hpu" and sys.modules[f"{_GAUDI}.utils.internal"].is_lazy():
        sys.modules[f"{_GAUDI}.core"].mark_step()  # Lazy mode queues nothing before this.
    getattr(torch, device.type).synchronize(*([] if device.index is None else [device.index]))


def device_name(device: torch.device) -> str:
    name_of = getattr(getattr(torch, device.type), "get_device_name", None)
    return name_of(device.index) if name_of else device.type


def _accelerator_type() -> str:
    if not hasattr(torch, "accelerator"):  # A user's loop may run on a release before 2.6.
        return "cuda"
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else "cpu"
