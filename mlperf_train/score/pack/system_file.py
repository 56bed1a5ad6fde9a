"""Build a submission's system description from what its runs logged."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import accelerator_model
from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.findings import shown
from mlperf_train.rules.systems import REHEARSAL_STATUS, REQUIRED_FIELDS, SPELLINGS, STATUSES, is_blank
from mlperf_train.score.inputs.files import Files
from mlperf_train.score.inputs.hardware import accelerators_of

# These are the other fields of MLCommons' forms, including the form for power.
_OPTIONAL_FIELDS = (
    *("framework_name", "system_type", "system_type_detail", "host_network_card_count", "other_hardware", "filesystem"),
    *("boot_firmware_version", "management_firmware_version", "disk_controllers", "disk_drives", "network_speed_mbit"),
    *("nics_enabled_connected", "nics_enabled_firmware", "nics_enabled_os", "number_of_type_nics_installed"),
    *("power_management", "power_supply_details", "power_supply_quantity_and_rating_watts", "private_id"),
)
_ACCELERATOR_FIELDS = tuple(field for field in REQUIRED_FIELDS if field.startswith("accelerator_"))


def read_given(path: Path) -> dict[str, Any]:
    given = Files().read_object(path)[0]
    for field, (pattern, words) in SPELLINGS.items():
        if not is_blank(given.get(field)):
            if not re.fullmatch(pattern, text := _text(given[field]).lower(), re.ASCII):
                raise InputError(f"{path}: {field} is {shown(given[field])}; expected {words}")
            given[field] = text
    return given


def describe_system(logs: Sequence[Log], given: dict[str, Any]) -> dict[str, Any]:
    """Keep the MLCommons fields of `given`, and fill the rest from the logs wherever the runs agree."""
    recorded = [_recorded(log) for log in logs]
    system: dict[str, Any] = dict.fromkeys(REQUIRED_FIELDS, "")
    system |= {name: value for name, value in given.items() if not is_unknown_field(name, given)}
    for field in REQUIRED_FIELDS:
        values = {each[field] for each in recorded if each.get(field)}
        if is_blank(system[field]):
            system[field] = values.pop() if len(values) == 1 else system[field] or ""
        elif is_number(system[field]):  # The official tools join them as text.
            system[field] = _text(system[field])
    return system


def typed_in_rehearsal(given: dict[str, Any], logs: Sequence[Log]) -> dict[str, Any]:
    """Keep only the fields that these logs cannot fill. A rehearsal's division, for one, is always open."""
    logged, on_cpu = describe_system(logs, {}), accelerators_of(None, given).model == "CPU"
    dropped = {*filter(logged.get, logged), "status", "division", *_ACCELERATOR_FIELDS * on_cpu}
    return {name: value for name, value in given.items() if name not in dropped}


def is_of_rehearsal(system: dict[str, Any]) -> bool:
    return system.get("status") == REHEARSAL_STATUS


def is_unknown_field(field: str, given: dict[str, Any]) -> bool:
    return field not in REQUIRED_FIELDS + _OPTIONAL_FIELDS or isinstance(given[field], dict | list)


def contradictions(system: dict[str, Any], logs: Sequence[Log]) -> Iterator[str]:
    stated = accelerators_of(None, system)
    for logged in dict.fromkeys(accelerators_of(log, system) for log in logs):
        for what, said, found in zip(("model", "number"), stated, logged, strict=True):
            if said and said != found:
                yield f"it gives the accelerators' {what} as {said}, and the logs as {found}"


def changes_since(earlier: Sequence[Log], logs: Sequence[Log]) -> Iterator[str]:
    """Compare new runs with the `earlier` ones that the system file was written for."""
    before, now = describe_system(earlier, {}), describe_system(logs, {})
    for field in ("host_processor_model_name", "framework", "other_software_stack", "operating_system"):
        if before[field] and now[field] and before[field] != now[field]:
            yield f"the new runs' {field} is {shown(now[field])}, and that of the earlier ones {shown(before[field])}"


def current_status(status: object, logs: Sequence[Log]) -> str:
    """Return the current spelling of `status`, or else the status in the logs, or else an empty string."""
    letters = re.sub("[^a-z]", "", str(status).lower())
    named = (words for key, words in STATUSES.items() if key in letters or (key, letters) == ("research", "rdi"))
    return next(named, None) or describe_system(logs, {})["status"]


def logged_text(log: Log, key: str) -> str:
    return _stated(log.value(key))


def _recorded(log: Log) -> dict[str, str]:
    host, devices, software = (_texts(log.value(key)) for key in ("host", "devices", "software"))
    stack = [f"{name} {version}" for name, version in software.items() if name != "torch" and version]
    stack += filter(None, [logged_text(log, "low_precision_provider")])
    recorded = {
        "submitter": logged_text(log, "submission_org"),
        "system_name": logged_text(log, "submission_platform"),
        "division": logged_text(log, "submission_division"),
        "status": STATUSES.get(logged_text(log, "submission_status"), ""),
        "number_of_nodes": host.get("nodes") or logged_text(log, "number_of_nodes"),
        "accelerators_per_node": host.get("devices") or logged_text(log, "accelerators_per_node"),
        "accelerator_model_name": devices.get("name", ""),
        "accelerator_memory_capacity": _formatted(devices.get("memory_gib"), "{} GiB"),
        "host_processor_model_name": host.get("processor", ""),
        "host_processors_per_node": host.get("sockets", ""),
        "host_processor_core_count": host.get("cores_per_socket", ""),
        "host_processor_vcpu_count": host.get("threads", ""),
        "host_memory_capacity": _formatted(host.get("memory_gib"), "{} GiB"),
        "host_processor_frequency": _formatted(host.get("max_mhz"), "up to {} MHz"),
        "host_processor_caches": host.get("caches", ""),
        "host_storage_type": "NVMe SSD" if host.get("nvme_drives") else "",
        "host_storage_capacity": host.get("nvme_drives", ""),
        "host_networking": host.get("network", ""),
        "accelerator_host_interconnect": host.get("device_link", ""),
        "operating_system": host.get("operating_system", ""),
        "framework": _formatted(software.get("torch"), "PyTorch {}"),
        "other_software_stack": ", ".join(stack),
    }
    if accelerator_model(recorded["accelerator_model_name"]) == "CPU":
        recorded |= {field: "N/A" for field in _ACCELERATOR_FIELDS if not recorded.get(field)}
    return recorded


def _texts(value: object) -> dict[str, str]:
    return {name: _stated(part) for name, part in value.items()} if isinstance(value, dict) else {}


def _stated(value: object) -> str:
    return "" if is_blank(text := _text(value)) else text


def _text(value: object) -> str:
    return f"{value:.10g}" if is_number(value) else value.strip() if isinstance(value, str) else ""


def _formatted(text: str | None, pattern: str) -> str:
    return pattern.format(text) if text else ""
