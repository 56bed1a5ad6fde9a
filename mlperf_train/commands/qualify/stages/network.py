"""Time collectives inside each node, between pairs of nodes, and across all nodes."""

from collections.abc import Mapping

import torch

from mlperf_train.commands.qualify.cluster import Subject, Task
from mlperf_train.commands.qualify.devices import DEADLINE, Texts, open_device
from mlperf_train.commands.qualify.inspection import Inspection, Skipped
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.pairing import Pairing, Search
from mlperf_train.commands.qualify.readings import LINK_SHARE, Limit, Limits, Reading, reading, readings_of
from mlperf_train.commands.qualify.suspects import FAILED, Faults, answered, confirm, examine, shortfalls
from mlperf_train.host.accelerators import LINKS
from mlperf_train.parallel.bandwidth import COLLECTIVES, TCP_ADVICE, time_collective
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import connected
from mlperf_train.score.qualification.result import Link

INSIDE, BETWEEN = "inside a node", "between two nodes"
_IN_DOMAIN = " of an NVLink domain"
_ALL_NVLINKS = 4  # With fewer GPUs, a board without switches uses only some of each one's links.
_CONGESTED = 0.25


def measure(placement: Placement, texts: Texts, where: str) -> Message:
    backend, readings, over_tcp = open_device(placement, texts), {}, False
    with connected(placement, backend.collectives, backend.device) as world:
        total = world.all_reduce(torch.ones(2**16, device=backend.device)).cpu()
        if not (total == world.size).all():
            raise RuntimeError("an all-reduce gave a wrong sum")
        for collective in COLLECTIVES:
            timed = time_collective(collective, world, backend.device, backend.synchronize)
            readings[f"{collective} {where}"] = reading("network", "GB/s", timed.bus_gb_per_second)
            readings[f"{collective} latency {where}"] = reading("latency", "us", timed.latency_microseconds)
            over_tcp |= timed.over_tcp
    return {"readings": readings, "over_tcp": over_tcp}


def run(inspection: Inspection) -> None:
    devices = inspection.cluster.devices
    if devices * len(inspection.nodes()) < 2:
        raise Skipped("there is only one device")
    if devices > 1:
        task = inspection.task("network", DEADLINE, where=INSIDE)
        sheet = _nvlink(inspection, INSIDE) if devices >= _ALL_NVLINKS else {}
        _add_links(
            inspection, examine(inspection, task, inspection.measure(task, inspection.each_node()), sheet), INSIDE
        )
    if len(inspection.nodes()) < 2:
        inspection.remarks.append("there is only one node")
        return
    _between_pairs(inspection)
    if inspection.has_dead_link:
        inspection.remarks.append("all nodes were not measured together, since a link is dead")
    elif len(nodes := inspection.sound_nodes()) > 2:
        task = inspection.task("network", 2 * DEADLINE, where=f"across {len(nodes)} nodes")
        examine(inspection, task, inspection.measure(task, [Subject(tuple(nodes))]))
    if len(inspection.nodes()) == 2:
        inspection.remarks.append("two nodes have one link, and no other to compare it with")


def _between_pairs(inspection: Inspection) -> None:
    task, nodes = inspection.task("network", DEADLINE, where=BETWEEN), inspection.nodes()

    def in_domain(pair: Subject) -> bool:
        first, second = (inspection.inventory[node]["NVLink domain"] for node in pair.nodes)
        return bool(first) and first == second

    found = Search(lambda pairs: inspection.measure(task, pairs), inspection.on_cpu, in_domain).run(nodes)
    inspection.progress(f"{len(found.outcomes)} pair(s) in {found.rounds} round(s)")
    _report(inspection, found)
    answers, sound = answered(found.outcomes), set(inspection.sound_nodes())
    _add_links(inspection, answers, BETWEEN)
    _notice_tcp(inspection, answers)
    for inside in (False, True):
        good = (pair for pair in answers if sound >= {*pair.nodes} and pair not in found.bad_links)
        if pairs := {pair: answers[pair] for pair in good if in_domain(pair) == inside}:
            _judge_usual_pair(inspection, task, pairs, inside)


def _report(inspection: Inspection, found: Pairing) -> None:
    for node, (partners, faults) in found.bad_nodes.items():
        text, expected, measured = next(iter(faults.values()))
        message = f"paired with {' and with '.join(partners)}, which passed with others: {text}"
        inspection.find("error", Subject((node,)), message, expected, measured)
        if FAILED in faults:
            inspection.unusable.add(node)
    for pair, faults in found.bad_links.items():
        text, expected, measured = next(iter(faults.values()))
        inspection.find("error", pair, f"the link between them is at fault: {text}", expected, measured)
        inspection.has_dead_link |= FAILED in faults
    if found.unchecked:
        message = f"{len(found.unchecked)} more pair(s), such as {found.unchecked[0]}, fell short among others"
        cause = "" if found.bad_links else "; the switches may be oversubscribed"
        inspection.find("warning", None, f"{message} and were not measured alone{cause}")
    if len(found.cleared) > max(2, _CONGESTED * len(found.outcomes)):
        message = f"{len(found.cleared)} of {len(found.outcomes)} pairs were slow only at first"
        inspection.find("warning", None, f"{message}, so the network may be congested")


def _judge_usual_pair(inspection: Inspection, task: Task, pairs: Mapping[Subject, Message], in_domain: bool) -> None:
    """Hold the median pair against outside references, which shows a network that is slow everywhere."""
    suffix = _IN_DOMAIN * in_domain

    def named(answer: Message) -> dict[str, Reading]:
        return {name + suffix: each for name, each in readings_of(answer).items()}

    key = f"all-reduce {BETWEEN}{suffix}"
    pair = sorted(pairs, key=lambda each: named(pairs[each])[key].middle)[len(pairs) // 2]
    baseline = inspection.baseline_limits([named(pairs[pair])])
    sheet = _nvlink(inspection, BETWEEN + suffix) if in_domain else {}

    def judge(answer: Message, _: object) -> Faults:
        faults = shortfalls(named(answer), baseline, sheet)
        return {name: each._replace(text=f"{each.text}. This is the median pair.") for name, each in faults.items()}

    usual = named(confirm(inspection, task, {pair: pairs[pair]}, judge)[pair])
    inspection.record(None, usual)
    rates = sorted(inspection.inventory[pair.nodes[0]]["RDMA ports, GB/s"])[-inspection.cluster.devices :]
    if rates and not (in_domain or inspection.on_cpu):  # Some ports may serve the storage, so this only warns.
        ports = {key: Limit(sum(rates), LINK_SHARE * sum(rates), f"{len(rates)} RDMA port(s)")}
        for text, expected, measured in shortfalls(usual, ports).values():
            inspection.find("warning", None, f"in the median pair, {text}", expected, measured)


def _nvlink(inspection: Inspection, where: str) -> Limits:
    if not (links := LINKS.get(inspection.model)):
        return {}
    return {f"all-reduce {where}": Limit(links.nvlink / 1e9, LINK_SHARE * links.nvlink / 1e9, "the data sheet")}


def _notice_tcp(inspection: Inspection, answers: Mapping[Subject, Message]) -> None:
    def has_rdma(pair: Subject) -> bool:
        held = (inspection.inventory[node] for node in pair.nodes)
        return all(each["RDMA ports, GB/s"] or each["InfiniBand ports, active or not"] for each in held)

    over_tcp = [pair for pair, answer in answers.items() if answer["over_tcp"]]
    if pairs := list(filter(has_rdma, over_tcp)):
        message = f"{len(pairs)} of {len(answers)} pairs, such as {pairs[0]}, use TCP although they have RDMA ports"
        if inspection.on_cpu:
            inspection.find("note", None, f"{message}, since collectives on CPUs have nothing else")
        else:
            active = all(inspection.inventory[node]["RDMA ports, GB/s"] for node in pairs[0].nodes)
            advice = TCP_ADVICE if active else "The InfiniBand ports are down: check the cables and the subnet manager"
            inspection.find("error", None, f"{message}. {advice}.", "RDMA", "TCP")
    elif over_tcp and not inspection.on_cpu:
        message = (
            f"{len(over_tcp)} of {len(answers)} pairs, such as {over_tcp[0]}, use TCP and lack an active RDMA port"
        )
        inspection.find("warning", None, message)


def _add_links(inspection: Inspection, answers: Mapping[Subject, Message], where: str) -> None:
    for subject, answer in answers.items():
        readings = readings_of(answer)
        rate, latency = (readings[f"all-reduce {what}{where}"] for what in ("", "latency "))
        ends = subject.nodes[0], subject.nodes[-1]
        inspection.result.links.append(Link(*ends, rate.shown(rate.middle), latency.shown(latency.middle)))
