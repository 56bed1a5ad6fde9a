"""Search for the nearest settings with which a job fits in the device's memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from typing import Any

from mlperf_train.commands.plan.devices import Device
from mlperf_train.commands.plan.precision import planned_precision, shape_errors
from mlperf_train.config.registry import estimator_of
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark

USABLE = 0.9  # The rest of the memory is for the runtime, communication buffers and fragmentation.
_MAX_DEVICES = 16_384
_LARGEST_SPLIT = 16

Changes = dict[str, Any]


def fitting_settings(benchmark: Benchmark, device: Device) -> tuple[Changes, float] | None:
    """Return the settings to change and the GiB that the job then needs. The global batch stays the same."""
    settings, room = benchmark.settings, USABLE * device.memory_gib
    candidates: Iterator[Changes]
    candidates = _layouts(benchmark, device) if settings.splits_model else settings.accumulation_changes()
    if offloaded := settings.offloading_changes():  # No micro-batch is small enough if the data fills the device.
        candidates = (offloaded | changes for changes in chain([{}], candidates))
    for changes in candidates:
        try:
            changed = replace(settings, **changes)
            layout = changed.layout(changed.dgxnnodes * changed.dgxngpu)
        except InputError:
            continue
        other = type(benchmark)(changed, benchmark.inputs, layout.dp)
        precision = planned_precision(changed, device)
        if other.layout_errors(layout) or (gib := estimator_of(other).memory(layout, precision).gib) > room:
            continue
        if not shape_errors(other, layout, precision.kernels):
            new = {name: value for name, value in changes.items() if value != getattr(settings, name)}
            return {name.upper(): as_setting(value) for name, value in new.items()}, gib
    return None


def as_setting(value: object) -> object:
    return "" if value is None else int(value) if isinstance(value, bool) else value


def _layouts(benchmark: Benchmark, device: Device) -> Iterator[Changes]:
    """Yield layouts for the job's devices, then for twice as many, and so on. Less model parallelism comes first."""
    settings, batch = benchmark.settings, benchmark.batching.global_size
    nodes, per_node = settings.dgxnnodes, settings.dgxngpu
    zero = settings.sharding.startswith("zero") or device.name == "Gaudi2"  # Intel's own entry uses ZeRO-3.
    sharding = "zero3" if zero else "fsdp"
    powers = [2**exponent for exponent in range(_LARGEST_SPLIT.bit_length())]
    splits = sorted(product(powers, repeat=3), key=lambda split: (split[0] * split[1] * split[2], split[1], split[2]))
    while nodes * per_node <= _MAX_DEVICES:
        for tp, pp, cp in [(settings.tp, settings.pp, settings.cp), *splits]:
            replicas, rest = divmod(nodes * per_node, tp * pp * cp)
            if rest or batch % replicas:
                continue
            same = (tp, pp, cp) == (settings.tp, settings.pp, settings.cp)
            chunks = settings.interleaved_pipeline if same else 1
            layout = {"dgxnnodes": nodes, "dgxngpu": per_node, "tp": tp, "pp": pp, "cp": cp}
            layout |= {"interleaved_pipeline": chunks, "minibs": batch // replicas, "mbs": 1}
            for shards, recompute in product((settings.sharding, sharding), (settings.recompute, True)):
                whole = {} if same and shards == settings.sharding else {"sharding": shards, "shard_size": None}
                graphs = settings.cuda_graphs and pp == 1 and shards != "zero3"
                yield layout | whole | {"recompute": recompute, "cuda_graphs": graphs}
        nodes, per_node = (nodes, 2 * per_node) if per_node < 4 and nodes == 1 else (2 * nodes, per_node)
