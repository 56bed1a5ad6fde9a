"""The vendors' real bindings, over a made-up C library."""

from types import SimpleNamespace

import pytest
import torch

from mlperf_train.backends.cuda.backend import CudaBackend
from mlperf_train.backends.health import Health
from mlperf_train.backends.hpu.health import read_health


def library(values, unsupported):
    """Each function writes its values to the arguments that are passed by reference."""

    def find(name):
        def function(*arguments):
            if name not in values:
                return unsupported
            outputs = [each._obj for each in arguments if hasattr(each, "_obj")]
            found = values[name](*arguments) if callable(values[name]) else values[name]
            for output, value in zip(outputs, found, strict=False):
                output.value = value
            return 0

        return function

    return find


def test_nvml(monkeypatch):
    nvml = pytest.importorskip("pynvml")

    def fabric(_, reference):
        reference._obj.clusterUuid[15], reference._obj.cliqueId, reference._obj.state = 10, 7, 3
        return []

    values = {
        "nvmlDeviceGetHandleByUUID": [],
        "nvmlDeviceGetPowerUsage": [90_000],
        "nvmlDeviceGetEnforcedPowerLimit": [700_000],
        "nvmlDeviceGetCurrPcieLinkWidth": [8],
        "nvmlDeviceGetMaxClockInfo": lambda _, clock, __: [{1: 1980, 2: 2619}[clock.value]],
        "nvmlDeviceGetNvLinkState": lambda _, link, __: [link < 17],
        "nvmlDeviceGetTotalEccErrors": lambda _, kind, counter, __: [3 * ((kind.value, counter.value) == (1, 0))],
        "nvmlDeviceGetRemappedRows": [5, 4, 1, 0],
        "nvmlDeviceGetCurrentClocksThrottleReasons": [
            nvml.nvmlClocksThrottleReasonSwPowerCap | nvml.nvmlClocksThrottleReasonSwThermalSlowdown
        ],
        "nvmlDeviceGetTemperature": [83],
        "nvmlDeviceGetGpuFabricInfoV": fabric,
    }
    monkeypatch.setattr(nvml, "_nvmlGetFunctionPointer", library(values, nvml.NVML_ERROR_NOT_SUPPORTED))
    for name in ("nvmlInit", "nvmlShutdown"):
        monkeypatch.setattr(nvml, name, lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="1"))
    backend = object.__new__(CudaBackend)
    backend.device = None
    facts = {"highest clock, MHz": 1980, "highest memory clock, MHz": 2619, "power limit, W": 700}
    errors = {
        "uncorrected memory errors": 3,
        "memory rows that await remapping": 1,
        "failures to remap a memory row": 0,
    }
    assert backend.health() == Health(
        facts | {"PCIe width": 8, "active NVLinks": 17}, errors, ["heat"], 83, f"{10:032x}.7"
    )
    with backend.open_power_meter() as watts:
        assert watts() == 90


def test_hlml(monkeypatch):
    hlml = pytest.importorskip("pyhlml")
    from pyhlml import hlml_types as types

    wanted = types.HLML_MEMORY_ERROR.HLML_MEMORY_ERROR_TYPE_UNCORRECTED, types.HLML_ECC_COUNTER.HLML_VOLATILE_ECC

    def ports(_, __, external):
        external._obj[0] = 1 << 8 | 1 << 22 | 1 << 23
        return []

    values = {
        "hlml_device_get_power_management_limit": [600_000],
        "hlml_device_get_total_ecc_errors": lambda _, *asked: [2 * (asked[:2] == wanted)],
        "hlml_device_get_current_clocks_throttle_reasons": [types.HLML_DEFINE.HLML_CLOCKS_THROTTLE_REASON_THERMAL],
        "hlml_device_get_temperature": lambda _, sensor, __: [
            60 * (sensor == types.HLML_TEMP_SENS.HLML_TEMPERATURE_ON_AIP)
        ],
        "hlml_get_mac_addr_info": ports,
        "hlml_nic_get_link": lambda _, port, __: [port.value != 22],
        "hlml_get_driver_version": [],
    }
    monkeypatch.setattr(hlml.main, "_hlmlOBJ", SimpleNamespace(get_func_ptr=library(values, 3)))
    facts = {"driver": "", "power limit, W": 600, "active external ports": 2}
    assert read_health(hlml, None) == Health(facts, {"uncorrected memory errors": 2}, ["heat"], 60)
