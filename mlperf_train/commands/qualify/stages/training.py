"""Train every benchmark that fits on synthetic data: on each node side by side, and then on all sound nodes."""

import math
import time
from statistics import median

from mlperf_train.backends.select import open_rank
from mlperf_train.commands.bench.memory_check import memory_shortage
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.bench.timing import default_steps, time_steps
from mlperf_train.commands.launch import export_variables
from mlperf_train.commands.qualify.cluster import Failure, Subject
from mlperf_train.commands.qualify.devices import Texts
from mlperf_train.commands.qualify.inspection import Inspection, Skipped
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.readings import reading, readings_of
from mlperf_train.commands.qualify.suspects import Fault, Faults, answered, examine
from mlperf_train.commands.qualify.workloads import (
    Workload,
    benchmarks,
    chosen_benchmarks,
    plug_in_workload,
    published_throughput,
    workload,
)
from mlperf_train.config.load import load_config
from mlperf_train.config.plug_ins import is_plug_in, naming_a_failing_plug_in
from mlperf_train.config.registry import estimator_of
from mlperf_train.data.listing import listed
from mlperf_train.engine.explain import explained
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.score.qualification.result import Scaling

# Seconds: for the whole command, and the most and least that one measurement gets. Most of it is compilation.
_ACCELERATOR_TIMES, _CPU_TIMES = (19 * 60, 360, 90), (150, 60, 15)
_ALONE_FACTOR = 4  # With `--only training`, all times are this much longer.
_ACCELERATOR_STEPS, _CPU_STEPS = 10, 4


def measure(
    placement: Placement, texts: Texts, config: str, assignments: list[str], small: bool, figure: str
) -> Message:
    loaded = load_config(config, None, assignments)
    if unavailable := loaded.settings.unavailable():
        raise InputError(unavailable[0])
    export_variables(loaded)
    with naming_a_failing_plug_in(config), open_rank(loaded.settings, placement) as (backend, world, mesh):
        benchmark = world.broadcast_from_rank0(lambda: synthetic_benchmark(loaded.settings, mesh.layout.dp))[0]
        on_cpu = backend.name == "cpu"
        if small:
            benchmark = estimator_of(benchmark).small_copy(backend.kernels.matmuls.alignment)
        if shortage := memory_shortage(benchmark, mesh.layout, on_cpu, placement.local_size):
            raise InputError(shortage)
        steps = min(default_steps(benchmark), _CPU_STEPS if on_cpu else _ACCELERATOR_STEPS)
        with explained(benchmark, backend, world):
            timing = time_steps(benchmark, backend, world, mesh, steps)
    rates = [benchmark.batching.global_size / seconds for seconds in timing.step_seconds]
    return {"readings": {figure: reading("training", "samples/s", rates)}, "finite": math.isfinite(timing.last_loss)}


def run(inspection: Inspection) -> None:
    factor = _ALONE_FACTOR if inspection.request.stages == ("training",) else 1
    total, most, least = (factor * each for each in (_CPU_TIMES if inspection.on_cpu else _ACCELERATOR_TIMES))
    end, late = max(inspection.began + total, time.monotonic() + most), []
    for name, configs in chosen_benchmarks(inspection, benchmarks()).items():
        alone, patience, plug_in = None, math.inf, next(filter(is_plug_in, configs), None)
        for together in (False, True):
            nodes = inspection.sound_nodes() if together else inspection.nodes()
            if len(nodes) < 1 + together or (together and plug_in and not alone):
                continue
            count = len(nodes) if together else 1
            label = f"{name} on {count} node(s)"
            if together and inspection.has_dead_link:
                inspection.remarks.append(f"{label} was left out, since a link is dead")
                continue
            if (seconds := min(most, end - time.monotonic())) < least:
                late.append(label)
                continue
            try:
                chosen = (
                    plug_in_workload(inspection, name, plug_in, count)
                    if plug_in
                    else workload(inspection, configs, count)
                )
            except InputError as refusal:
                inspection.remarks.append(f"{label} does not fit: {str(refusal).rstrip('.')}")
                continue
            began, subjects = time.monotonic(), [Subject(tuple(nodes))] if together else inspection.each_node()
            if rate := _throughput(inspection, chosen, subjects, seconds, may_be_cut=seconds < patience):
                _add_scaling(inspection, chosen, rate, alone)
                # What one node does in some time, all nodes do in twice that unless they hang.
                alone, patience = rate, 2 * (time.monotonic() - began) + least
    if late:
        inspection.remarks.append(f"no time was left for {', '.join(late)}; `--only training` allows more")
    if not inspection.result.scaling:
        raise Skipped("no benchmark ran")


def _throughput(
    inspection: Inspection, chosen: Workload, subjects: list[Subject], seconds: float, may_be_cut: bool
) -> float | None:
    figure = f"{chosen.name} on {chosen.nodes} node(s)"
    inspection.progress(figure)
    what = {"config": chosen.config, "assignments": chosen.assignments, "small": chosen.small, "figure": figure}
    task = inspection.task("training", seconds, False, **what)
    outcomes = inspection.measure(task, subjects)
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, Failure)]
    excused = all(each.refused or (each.timed_out and may_be_cut) for each in failures)
    # A user's code may fail in any way, and on any node that lacks its files. That must not exclude the node.
    if failures and (is_plug_in(chosen.config) or (excused and len(failures) == len(outcomes))):
        failed = listed([str(subject) for subject, outcome in outcomes.items() if isinstance(outcome, Failure)])
        cause = failures[0].message.rstrip(".")
        inspection.remarks.append(f"{figure} was left out: {cause}")
        verdict = f"since it failed on {failed}" if answered(outcomes) else "which says nothing about the hardware"
        inspection.find("warning", None, f"{figure} was left out, {verdict}: {cause}")
        return None
    if any(each.timed_out for each in failures):  # The deadline was close, so a repeat needs a longer one.
        task = task._replace(seconds=2 * seconds)
    finite = [answer["finite"] for answer in answered(outcomes).values()]
    diverged = f"the loss of {figure} is not finite"

    def diverges(answer: Message, _: object) -> Faults:
        fault = Fault(f"unlike its peers', {diverged}", "finite", "not finite")
        return {"loss": fault} if not answer["finite"] and 2 * sum(finite) >= len(finite) > 1 else {}

    answers = examine(inspection, task, outcomes, also=diverges)
    blamed = inspection.failed_nodes
    for subject, answer in answered(outcomes).items():
        if not answer["finite"] and subject.nodes[0] not in blamed:
            inspection.find("warning", subject, diverged)
    if chosen.cut and chosen.cut not in inspection.remarks:
        inspection.remarks.append(chosen.cut)
    return median(readings_of(answer)[figure].middle for answer in answers.values()) if answers else None


def _add_scaling(inspection: Inspection, chosen: Workload, rate: float, alone: float | None) -> None:
    devices = chosen.nodes * inspection.cluster.devices
    efficiency = 1.0 if chosen.nodes == 1 else round(rate / chosen.nodes / alone, 3) if alone else None
    minutes = round(chosen.samples_to_converge / rate / 60, 2) if chosen.samples_to_converge else None
    published = published_throughput(inspection, chosen.name, devices)
    theirs = published.per_device * devices if published and published.devices == devices else None
    inspection.result.scaling.append(
        Scaling(chosen.name, chosen.nodes, devices, float(f"{rate:.4g}"), efficiency, minutes, theirs)
    )
    if published and theirs:
        message = (
            f"{chosen.name} on {devices} device(s) reaches {rate / theirs:.0%} of {published.source}. "
            "Where the other stages pass, this is a gap in software and not a fault of the hardware."
        )
        inspection.find("note", None, message, float(f"{theirs:.4g}"), float(f"{rate:.4g}"))
