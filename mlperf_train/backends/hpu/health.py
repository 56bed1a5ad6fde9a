"""Read a Gaudi card's health from HLML."""

from typing import Any

from mlperf_train.backends.health import Health, answers

# From hlml.h. The binding's package does not export them.
_CHIP_SENSOR, _UNCORRECTED, _VOLATILE, _THERMAL = 0, 1, 0, 2


def read_health(hlml: Any, card: Any) -> Health:
    facts = {
        "driver": lambda: hlml.hlmlGetDriverVersion().decode(),
        "firmware": lambda: hlml.hlmlDeviceGetFirmwareFITVersion(card).decode(),
        "highest clock, MHz": lambda: hlml.hlmlDeviceGetMaxClockInfo(card),
        "power limit, W": lambda: hlml.hlmlDeviceGetPowerManagementLimit(card) // 1000,
        "PCIe width": lambda: hlml.hlmlDeviceGetCurrPCIELinkWidth(card),
        "active external ports": lambda: _active_ports(hlml, card),
    }
    errors = {
        "uncorrected memory errors": lambda: hlml.hlmlDeviceGetTotalECCErrors(card, _UNCORRECTED, _VOLATILE),
        "memory rows that await remapping": lambda: hlml.hlmlDeviceGetReplacedRowsPendingStatus(card),
    }
    state = {
        "reasons": lambda: hlml.hlmlDeviceGetCurrentClocksThrottleReasons(card),
        "celsius": lambda: hlml.hlmlDeviceGetTemperature(card, _CHIP_SENSOR),
    }
    known, counts, now = (answers(queries, hlml.HLMLError) for queries in (facts, errors, state))
    return Health(known, counts, ["heat"] if now.get("reasons", 0) & _THERMAL else [], now.get("celsius"))


def _active_ports(hlml: Any, card: Any) -> int:
    external = hlml.hlmlDeviceGetMacAddrInfo(card)[1][0]
    ports = (port for port in range(external.bit_length()) if external >> port & 1)
    return sum(hlml.hlmlDeviceNicGetLink(card, port) for port in ports)
