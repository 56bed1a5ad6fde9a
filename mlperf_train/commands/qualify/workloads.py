"""Choose each benchmark's config and settings for the devices at hand. Plug-ins take part, but do not load here."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.plan.devices import Device, Rate, published_rate
from mlperf_train.commands.plan.scaling import scaled_config
from mlperf_train.commands.plan.shipped import devices_of
from mlperf_train.commands.qualify.inspection import Inspection
from mlperf_train.config.load import load_config, shipped_configs
from mlperf_train.config.plug_ins import installed, is_plug_in
from mlperf_train.config.registry import estimator_of
from mlperf_train.errors import InputError
from mlperf_train.host.accelerators import find_accelerator
from mlperf_train.host.describe import library_versions
from mlperf_train.interface.memory import FP32, Precision
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from mlperf_train.rules.goals import name_problem
from mlperf_train.settings import Settings

_CPU_BATCH, _CPU_STEP_FLOPS = 2, 6e10  # One core takes a second or two for such a step.
_CPU_WEIGHT_BYTES = 2**32


class Workload(NamedTuple):
    name: str  # The benchmark's name in logs.
    config: str
    assignments: list[str]
    nodes: int
    samples_to_converge: int | None = None
    cut: str = ""  # How it departs from the real shapes.
    small: bool = False  # Whether the estimator's small copy replaces the config's model.


@cache
def _shipped() -> dict[str, Settings]:
    return {name: load_config(name).settings for name in shipped_configs()}


def benchmarks() -> dict[str, list[str]]:
    """Return the shipped configs of each official model. A benchmark with only a mini config is listed with that."""
    configs: dict[str, list[str]] = {}
    for name, settings in _shipped().items():
        configs.setdefault(settings.facts.official_name, []).append(name)

    def urgency(name: str) -> tuple[int, bool]:
        """The time may run out. A model for hundreds of devices comes last, after those that are not MLPerf's."""
        settings = [_shipped()[config] for config in configs[name]]
        return min(map(devices_of, settings)), not settings[0].facts.ruleset

    return {name: configs[name] for name in sorted(configs, key=urgency)}


def chosen_benchmarks(inspection: Inspection, ours: dict[str, list[str]]) -> dict[str, list[str]]:
    """Narrow `ours` to what --benchmark names, and add the plug-ins. A plug-in's one config is its address."""
    asked = inspection.request.benchmarks
    chosen = {name: configs for name, configs in ours.items() if not asked or configs[0].partition("/")[0] in asked}
    for address in filter(is_plug_in, asked) if asked else sorted(installed()):
        if address.endswith(".py"):
            chosen[address if Path(address).name in chosen else Path(address).name] = [address]
        elif problem := name_problem(address):
            inspection.find("warning", None, f"an installed benchmark was left out: {problem}")
        else:
            chosen[address] = [address]
    return chosen


def plug_in_workload(inspection: Inspection, name: str, address: str, nodes: int) -> Workload:
    """It trains with its own defaults."""
    place = [f"DEVICE={inspection.device}", f"DGXNGPU={inspection.cluster.devices}", f"DGXNNODES={nodes}"]
    return Workload(name, address, [*place, f"DATADIR={inspection.request.settings.datadir or ''}"], nodes)


def _device(inspection: Inspection) -> Device:
    known = find_accelerator(inspection.model)
    return Device(
        known.name if known else inspection.model, inspection.memory_gib or (known.memory_gib if known else 0)
    )


def workload(inspection: Inspection, configs: Sequence[str], nodes: int) -> Workload:
    """Raise InputError if the benchmark does not fit."""
    devices = inspection.cluster.devices
    place = [f"DEVICE={inspection.device}", f"DGXNGPU={devices}"]
    real = [name for name in configs if not _shipped()[name].mini]
    if inspection.on_cpu or not real:
        return _cut_workload(configs, [*place, f"DGXNNODES={nodes}"], nodes)
    device, known = _device(inspection), find_accelerator(inspection.model)

    def distance(name: str) -> tuple[bool, bool, bool, float]:
        settings = _shipped()[name]
        theirs = find_accelerator(settings.dgxsystem)
        same_generation = bool(known and theirs and known.capability == theirs.capability)
        sizes = abs(math.log(devices_of(settings) / (nodes * devices)))
        return (settings.device == "hpu") != (inspection.device == "hpu"), not same_generation, theirs != known, sizes

    config = min(real, key=distance)
    shipped = _shipped()[config]
    if shipped.fp8 and not (known and len(known.peaks) > 1):
        place.append("FP8=0")
    elif shipped.fp8 and inspection.device == "cuda":
        has_fp4 = known and len(known.peaks) > 2 and "transformer-engine" in library_versions()
        place += ["FP8_PROVIDER=torch"] * (shipped.fp4 and not has_fp4)
    choice = scaled_config(load_config(config, None, place), nodes, device)
    assignments = [*place, *(f"{name}={value}" for name, value in choice.changes.items()), f"DGXNNODES={nodes}"]
    return Workload(shipped.facts.official_name, config, assignments, nodes, choice.samples_to_converge)


def _cut_workload(configs: Sequence[str], place: list[str], nodes: int) -> Workload:
    """Take the first that a CPU steps in seconds: the real model with a small batch, the mini, or `doctor`'s model."""
    facts = _shipped()[configs[0]].facts
    name, real = facts.official_name, [config for config in configs if not _shipped()[config].mini]
    for config in sorted(real, key=lambda config: devices_of(_shipped()[config]))[:1]:
        if batch := _shipped()[config].batch_changes(_CPU_BATCH):
            assignments = [*place, "FP8=0", *(f"{field.upper()}={value}" for field, value in batch.items())]
            if _suits_a_cpu(config, assignments):
                return Workload(
                    name, config, assignments, nodes, cut=f"{name} has a batch of {_CPU_BATCH} on each rank"
                )
    if not (mini := next((config for config in configs if config not in real), None)):
        raise InputError("it is too large for a CPU")
    small = not _suits_a_cpu(mini, place)
    label = f"{facts.family}_small" if small else facts.log_name("mini")
    return Workload(label, mini, place, nodes, cut=f"{label} stands in for {name}", small=small)


def _suits_a_cpu(config: str, assignments: list[str]) -> bool:
    with suppress(InputError):
        benchmark = synthetic_benchmark(load_config(config, None, assignments).settings, replicas=1)[0]
        sample = benchmark.synthetic_batch(benchmark.batching.micro, torch.Generator().manual_seed(0))
        estimator = estimator_of(benchmark)
        if benchmark.batching.global_size * estimator.flops_per_sample([sample]) <= _CPU_STEP_FLOPS:
            return estimator.memory(Layout(), Precision(Kernels(), FP32)).weights <= _CPU_WEIGHT_BYTES
    return False


def published_throughput(inspection: Inspection, benchmark: str, devices: int) -> Rate | None:
    return None if inspection.on_cpu else published_rate(benchmark, _device(inspection), devices)


def needed_read_rates(inspection: Inspection, nodes: int) -> dict[str, float]:
    """Return GB/s by benchmark, from the throughput that was measured on the most nodes, or else a published one."""
    needs, devices = {}, nodes * inspection.cluster.devices
    for name, configs in benchmarks().items():
        measured = [each for each in inspection.result.scaling if each.config == name]
        published = None if measured else published_throughput(inspection, name, devices)
        rate = (
            measured[-1].samples_per_second / measured[-1].devices if measured else published and published.per_device
        )
        if rate and (real := [_shipped()[config] for config in configs if not _shipped()[config].mini]):
            benchmark = synthetic_benchmark(min(real, key=devices_of).on_one_device(), replicas=1)[0]
            if estimator_of(benchmark).resident_bytes(benchmark.settings.layout(1), ranks=1):
                continue  # It reads its data once, so no rate keeps it from waiting.
            pair = benchmark.synthetic_batch(2, torch.Generator().manual_seed(0)).values()
            size = sum(each.numel() if each.is_floating_point() else each.nbytes for each in pair) / 2
            needs[name] = float(f"{rate * devices * size / 1e9:.3g}")
    return needs
