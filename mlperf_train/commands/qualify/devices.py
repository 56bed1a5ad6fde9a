"""Open a task's device, and find which devices the nodes hold."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.hpu.environment import prepare_environment
from mlperf_train.backends.select import PREFERRED_FIRST, open_backend
from mlperf_train.commands.qualify.inspection import Inspection
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.suspects import confirm
from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import accelerator_model
from mlperf_train.host.fabric import infiniband_ports, rdma_rates
from mlperf_train.parallel.binding import bind_near
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings
from mlperf_train.settings_parser import parse_settings

Texts = Mapping[str, str]
DEADLINE = 120  # Seconds, for a measurement that should take a few.


def open_device(placement: Placement, texts: Texts) -> Backend:
    backend = open_backend(parse_settings(Settings, {"COMPILE": "0", **texts}), placement)
    bind_near(backend.pci_address(), placement)
    return backend


def count_devices(placement: Placement, texts: Texts) -> Message:
    settings = parse_settings(Settings, texts)
    prepare_environment(settings, placement)
    allowed = (each for each in PREFERRED_FIRST if settings.device in ("auto", each.name))
    kind = next((each for each in allowed if each.present()), CpuBackend)
    backend, domain = open_device(placement, {"DEVICE": kind.name, "PRECISION": "fp32"}), None
    with suppress(InputError):
        domain = backend.health().domain
    model = "CPU" if kind is CpuBackend else accelerator_model(backend.describe().partition(" (")[0])
    found = {"device": kind.name, "model": model, "devices": kind.count(), "rdma": rdma_rates(), "domain": domain}
    return found | {"memory_gib": backend.capacity().get("memory_gib", 0), "infiniband": infiniband_ports()}


def discover(inspection: Inspection) -> None:
    """Decide which devices every node must have, and set aside the nodes that lack them."""
    request, task = inspection.request, inspection.task("count", DEADLINE, once_per_node=True)
    answers = confirm(inspection, task, inspection.measure(task, inspection.each_node()), lambda *_: {})
    inspection.unusable |= {subject.nodes[0] for subject in inspection.each_node() if subject not in answers}
    if not answers:
        return
    # A node whose driver is broken looks like one without accelerators, so those never outvote the others.
    holders = [each for each in answers.values() if each["device"] != "cpu"] or list(answers.values())
    model = Counter(each["model"] for each in holders).most_common(1)[0][0]
    alike = [each for each in holders if each["model"] == model]
    system, asked = request.system, request.settings.device
    wanted = system.model if system else model if asked in ("auto", alike[0]["device"]) else f"{asked} device"
    count = request.devices or (system.devices if system else max(each["devices"] for each in alike))
    inspection.device, inspection.model, inspection.memory_gib = alike[0]["device"], model, alike[0]["memory_gib"]
    inspection.cluster.devices = count
    for subject, found in answers.items():
        inspection.inventory[subject.nodes[0]] = {
            "devices": f"{found['devices']} x {found['model']}",
            "RDMA ports, GB/s": found["rdma"],
            "InfiniBand ports, active or not": found["infiniband"],
            "NVLink domain": found["domain"],
        }
        right_model = {*wanted.split()} <= {*found["model"].split()} if system else found["model"] == wanted
        if not right_model or (found["device"] != "cpu" and found["devices"] < count):
            held = "no accelerator" if found["device"] == "cpu" else f"{found['devices']} x {found['model']}"
            expected = f"{count} x {wanted}"
            inspection.find("error", subject, f"it has {held}, and should have {expected}", expected, held)
            inspection.unusable.update(subject.nodes)
