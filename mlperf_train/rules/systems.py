"""Check a submission's system file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlperf_train.rules.findings import UNCHANGED, Finding, error, shown
from mlperf_train.rules.rulesets import Ruleset

# The official tools join these as text.
_TEXT_FIELDS = (
    *("submitter", "system_name", "host_processor_model_name", "host_processor_core_count"),
    *("accelerator_model_name", "accelerators_per_node", "framework"),
)
REQUIRED_FIELDS = (
    *_TEXT_FIELDS,
    *("division", "status", "number_of_nodes", "host_processors_per_node", "host_processor_vcpu_count"),
    *("host_processor_frequency", "host_processor_caches", "host_processor_interconnect", "host_memory_capacity"),
    *("host_storage_type", "host_storage_capacity", "host_networking", "host_networking_topology"),
    *("host_memory_configuration", "accelerator_host_interconnect", "accelerator_frequency"),
    *("accelerator_on-chip_memories", "accelerator_memory_configuration", "accelerator_memory_capacity"),
    *("accelerator_interconnect", "accelerator_interconnect_topology", "cooling", "hw_notes"),
    *("other_software_stack", "operating_system", "sw_notes"),
)
# MLCommons' submission rules want a meaningful answer in every other field, although their checker takes an empty one.
_MAY_BE_EMPTY = (
    *("host_processor_frequency", "host_processor_caches", "host_processor_interconnect", "accelerator_frequency"),
    *("accelerator_on-chip_memories", "accelerator_interconnect_topology", "hw_notes", "sw_notes"),
)
_ONE_WILL_DO = ("host_processor_core_count", "host_processor_vcpu_count")
_PLACEHOLDERS = {"", "unknown", "withheld", "todo", "tbd", "?", "..."}
_PLACEHOLDERS |= {"submission_org_placeholder", "submission_platform_placeholder"}
_COUNT = (r"[0-9]+", "a whole number")
# MLCommons' tools skip the closed division's checks under any other spelling, and crash on other counts.
SPELLINGS = {"division": ("closed|open", "closed or open"), "number_of_nodes": _COUNT, "accelerators_per_node": _COUNT}
# MLCommons' package checker skips a mini's folder and reports success, but it rejects this status.
REHEARSAL_STATUS = "REHEARSAL, not a submission"
# This maps a log's submission_status to the system file's status.
STATUSES = {"onprem": "Available on-premise", "cloud": "Available cloud"}
STATUSES |= {"research": "Research, Development, or Internal (RDI)", "preview": "Preview"}
_STATUSES = list(STATUSES.values())


def lists_statuses(ruleset: Ruleset) -> bool:
    return ruleset.usage == "training" and ruleset.round >= (4, 0)


def is_blank(value: object) -> bool:
    return value is None or str(value).strip().lower() in _PLACEHOLDERS


def unfilled_fields(system: dict[str, Any]) -> list[str]:
    blank = [field for field in REQUIRED_FIELDS if field not in _MAY_BE_EMPTY and is_blank(system.get(field))]
    spared = _ONE_WILL_DO[1:] if set(_ONE_WILL_DO) <= set(blank) else _ONE_WILL_DO
    return [field for field in blank if field not in spared]


def check_system(path: Path, system: dict[str, Any], lines: dict[str, int], ruleset: Ruleset) -> Iterator[Finding]:
    if missing := [field for field in REQUIRED_FIELDS if field not in system]:
        message = f"the system file lacks {', '.join(missing)}; expected all {len(REQUIRED_FIELDS)} fields"
        yield error("system-file", path, None, message, UNCHANGED)
    wanted = {field: "text, in quotes" for field in _TEXT_FIELDS if not isinstance(system.get(field, ""), str)}
    if lists_statuses(ruleset) and system.get("status", _STATUSES[0]) not in _STATUSES:
        wanted["status"] = f"one of {shown(_STATUSES)}"
    for field, words in wanted.items():
        message = f"{field} is {shown(system[field])}; expected {words}"
        yield error("system-file", path, lines.get(field), message, UNCHANGED)
