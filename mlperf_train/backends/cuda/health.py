"""Read a GPU's health from NVML."""

from contextlib import suppress
from ctypes import byref
from typing import Any

from mlperf_train.backends.health import Health, answers

# NVML's nvmlClocksEventReason bits, which older bindings name otherwise.
_THROTTLES = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat, in hardware", 0x80: "the power brake"}


def read_health(nvml: Any, gpu: Any) -> Health:
    facts = {
        "VBIOS": lambda: nvml.nvmlDeviceGetVbiosVersion(gpu),
        "highest clock, MHz": lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
        "highest memory clock, MHz": lambda: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        "application clock, MHz": lambda: nvml.nvmlDeviceGetApplicationsClock(gpu, nvml.NVML_CLOCK_SM),
        "power limit, W": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) // 1000,
        "ECC": lambda: nvml.nvmlDeviceGetCurrentEccMode(gpu),
        "PCIe generation": lambda: nvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu),  # The current one drops when idle.
        "PCIe width": lambda: nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu),
        "active NVLinks": lambda: _active_links(nvml, gpu),
    }
    errors = {
        "uncorrected memory errors": lambda: nvml.nvmlDeviceGetTotalEccErrors(
            gpu, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        ),
        "memory rows that await remapping": lambda: nvml.nvmlDeviceGetRemappedRows(gpu)[2],
        "failures to remap a memory row": lambda: nvml.nvmlDeviceGetRemappedRows(gpu)[3],
    }
    state = {
        "reasons": lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu),
        "celsius": lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "domain": lambda: _domain(nvml, gpu),
    }
    known, counts, now = (answers(queries, nvml.NVMLError) for queries in (facts, errors, state))
    throttled = [cause for bit, cause in _THROTTLES.items() if now.get("reasons", 0) & bit]
    return Health(known, counts, throttled, now.get("celsius"), now.get("domain"))


def _active_links(nvml: Any, gpu: Any) -> int:
    active = 0
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        with suppress(nvml.NVMLError):
            active += nvml.nvmlDeviceGetNvLinkState(gpu, link) == nvml.NVML_FEATURE_ENABLED
    return active


def _domain(nvml: Any, gpu: Any) -> str | None:
    """A board whose NVLinks end inside the node has a cluster UUID of zeros."""
    fabric = nvml.c_nvmlGpuFabricInfoV_t()
    nvml.nvmlDeviceGetGpuFabricInfoV(gpu, byref(fabric))
    cluster = bytes(fabric.clusterUuid)
    joined = fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster)
    return f"{cluster.hex()}.{fabric.cliqueId}" if joined else None
