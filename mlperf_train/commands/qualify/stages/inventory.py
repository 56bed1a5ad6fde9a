"""Find the nodes and devices that differ from the rest, and devices that count errors."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from mlperf_train.backends.health import Health
from mlperf_train.commands.doctor.command import installed_versions
from mlperf_train.commands.qualify.cluster import Subject
from mlperf_train.commands.qualify.devices import DEADLINE, Texts, open_device
from mlperf_train.commands.qualify.inspection import Inspection, Severity
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.suspects import Fault, Faults, confirm
from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import LINKS
from mlperf_train.host.describe import describe_host, library_versions
from mlperf_train.parallel.placement import Placement

_OF_THE_DEVICE = ("compute capability",)
_MINOR = ("nvme_drives", "caches", "max_mhz", "operating_system", "VBIOS")  # A difference in these is a warning.
_LARGEST_BOARD = 8
_MEMORY_TOLERANCE = 0.02  # Firmware reserves slightly different amounts.


def measure(placement: Placement, texts: Texts) -> Message:
    backend, health, unread = open_device(placement, texts), Health(), None
    try:
        health = backend.health()
    except InputError as refusal:
        unread = str(refusal)
    versions = installed_versions(backend) | library_versions()
    versions.pop("system")  # The host's description has it.
    own = {name: versions.pop(name) for name in _OF_THE_DEVICE if name in versions} | health.facts
    if backend.name != "cpu":
        own |= {"model": backend.describe(), **{f"device {name}": value for name, value in backend.capacity().items()}}
    host = versions | describe_host() if placement.local_rank == 0 else {}
    return {"host": host, "device": own, "health": asdict(health), "unread": unread}


def run(inspection: Inspection) -> None:
    task = inspection.task("inventory", DEADLINE)
    answers = confirm(
        inspection, task, inspection.measure(task, inspection.each_device()), lambda each, _: _errors(each)
    )
    hosts = {Subject(subject.nodes): answer["host"] for subject, answer in answers.items() if answer["host"]}
    for subject, answer in answers.items():
        if answer["host"]:
            inspection.inventory[subject.nodes[0]] |= answer["host"] | answer["device"]
    _compare(inspection, hosts)
    _compare(inspection, {subject: answer["device"] for subject, answer in answers.items()})
    _compare_domains(inspection)
    if unread := next((answer["unread"] for answer in answers.values() if answer["unread"]), None):
        inspection.remarks.append(f"clocks, power limits, memory errors and links were not read everywhere: {unread}")
    if len(hosts) == 1:
        inspection.remarks.append("there is no other node to compare with")


def _errors(answer: Message) -> Faults:
    counts = answer["health"]["errors"]
    return {name: Fault(f"it counts {count} {name}", 0, count) for name, count in counts.items() if count}


def _compare(inspection: Inspection, facts: Mapping[Subject, Mapping[str, Any]]) -> None:
    for name in dict.fromkeys(name for each in facts.values() for name in each):
        values = {subject: _text(each.get(name)) for subject, each in facts.items()}
        if name == "memory_gib":
            most = max(each[name] for each in facts.values())
            near = (subject for subject, each in facts.items() if each[name] >= most * (1 - _MEMORY_TOLERANCE) - 1)
            values |= dict.fromkeys(near, _text(most))
        (usual, count), *others = Counter(values.values()).most_common()
        severity: Severity = "warning" if name in _MINOR else "error"
        if others and others[0][1] == count:
            sides = (next(each for each in values if values[each] == value) for value in (usual, others[0][0]))
            found = ", and ".join(f"{values[subject]} on {subject}" for subject in sides)
            inspection.find(severity, None, f"{name} is {found}; neither has a majority", usual, others[0][0])
            continue
        for subject in (subject for subject, value in values.items() if value != usual):
            message = f"{name} is {values[subject]}, and {usual} on {count} of {len(values)}"
            inspection.find(severity, subject, message, usual, values[subject])


def _text(value: Any) -> str:
    return "missing" if value is None else value if isinstance(value, str) else json.dumps(value)


def _compare_domains(inspection: Inspection) -> None:
    """Racks have different domains, so only a node without one, or alone in one, stands out."""
    domains = {node: inspection.inventory[node]["NVLink domain"] for node in inspection.nodes()}
    sizes = Counter(filter(None, domains.values()))
    if max(sizes.values(), default=0) < 2:
        if len(domains) > 1 and (links := LINKS.get(inspection.model)) and links.domain > _LARGEST_BOARD:
            message = f"no two nodes share an NVLink domain, although a rack of {inspection.model} can join them"
            inspection.find("warning", None, message)
        return
    for node, domain in domains.items():
        if domain is None:
            message = "it has joined no NVLink domain, unlike other nodes"
            inspection.find("error", Subject((node,)), message, "a domain", "none")
        elif sizes[domain] == 1:
            inspection.find("warning", Subject((node,)), f"it is the job's only node in NVLink domain {domain}")
