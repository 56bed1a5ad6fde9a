"""Measure each device's matmuls, its memory and its copies from the host, all devices at the same time."""

from collections.abc import Callable

import torch
from torch import nn

from mlperf_train.backends.base import Backend
from mlperf_train.commands.qualify.devices import DEADLINE, Texts, open_device
from mlperf_train.commands.qualify.inspection import Inspection
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.readings import MATMUL_SHARE, MEMORY_SHARE, Limit, Limits, reading, sample_rates
from mlperf_train.commands.qualify.suspects import Fault, Faults, answered, examine
from mlperf_train.errors import first_line
from mlperf_train.host.accelerators import LINKS, peak_tflops
from mlperf_train.parallel.placement import Placement

MATMUL_SIZES = {"cpu": 384, "accelerator": 8192}
COPY_BYTES = {"cpu": 2**25, "accelerator": 2**29}  # More than any cache holds for one core or device.
SECONDS = {"cpu": 0.3, "accelerator": 3.0}
_LOW_PRECISIONS = {"fp8": {"FP8": "1"}, "fp4": {"FP4": "1"}}
_MEMORY = "memory bandwidth"


def size_class(backend: Backend) -> str:
    return "cpu" if backend.name == "cpu" else "accelerator"


def plain_matmul(backend: Backend, dtype: torch.dtype) -> tuple[Callable[[], object], float]:
    """Return a call and its TFLOP. The values are random, since zeros draw less power and so run faster."""
    size = MATMUL_SIZES[size_class(backend)]
    left, right = (torch.randn(size, size, device=backend.device).to(dtype) for _ in range(2))
    return lambda: torch.mm(left, right), 2 * size**3 / 1e12


def _low_precision_matmul(backend: Backend) -> tuple[Callable[[], object], float]:
    """This is the product that training uses, so it includes the cast of its input."""
    size = MATMUL_SIZES[size_class(backend)]
    rows, weight = (torch.randn(size, size, device=backend.device).to(backend.compute_dtype) for _ in range(2))
    with torch.device("meta"):
        matmul = backend.kernels.matmuls.new(size, size)
    stored = matmul.store(nn.Parameter(weight, requires_grad=False))

    def call() -> None:
        with backend.autocast():
            matmul(rows, stored)

    return call, 2 * size**3 / 1e12


def measure(placement: Placement, texts: Texts) -> Message:
    backend, readings, left_out = open_device(placement, texts), {}, {}
    seconds, size = SECONDS[size_class(backend)], COPY_BYTES[size_class(backend)]

    def add(name: str, kind: str, unit: str, call: Callable[[], object], work: float) -> None:
        readings[name] = reading(kind, unit, sample_rates(call, backend.synchronize, work, seconds))

    for name, dtype in {"fp32": torch.float32, backend.precision_setting: backend.compute_dtype}.items():
        add(f"{name} matmul", "device", "TFLOP/s", *plain_matmul(backend, dtype))
    on_host = torch.ones(size // 4)
    source = on_host.to(backend.device)
    target = torch.zeros_like(source)
    add(_MEMORY, "device", "GB/s", lambda: target.copy_(source), 2 * size / 1e9)  # It reads and writes.
    if backend.name != "cpu":
        on_host = on_host.pin_memory() if backend.pins_memory else on_host
        add("copy from the host", "host copy", "GB/s", lambda: target.copy_(on_host, non_blocking=True), size / 1e9)
        for name, asked in _LOW_PRECISIONS.items():
            try:
                low = open_device(placement, {**texts, **asked, "COMPILE": ""})
                add(f"{name} matmul", "device", "TFLOP/s", *_low_precision_matmul(low))
            except Exception as refusal:  # The other figures stand. It is a fault only if the peers manage.
                left_out[name] = first_line(refusal).rstrip(".")
    return {"readings": readings, "left_out": left_out}


def data_sheet(model: str) -> Limits:
    """FP8 and FP4 are left out, since their rates include our own casts."""
    limits = {}
    if peak := peak_tflops(model, "bfloat16"):
        limits["bf16 matmul"] = Limit(peak, MATMUL_SHARE * peak, "the data sheet")
    if links := LINKS.get(model):
        limits[_MEMORY] = Limit(links.memory / 1e9, MEMORY_SHARE * links.memory / 1e9, "the data sheet")
    return limits


def run(inspection: Inspection) -> None:
    task = inspection.task("compute", 2 * DEADLINE)
    outcomes = inspection.measure(task, inspection.each_device())
    lacking = [each["left_out"] for each in answered(outcomes).values()]
    nowhere = [name for name in _LOW_PRECISIONS if lacking and all(name in each for each in lacking)]
    inspection.remarks += [f"no {name}: {lacking[0][name]}" for name in nowhere]

    def lacks(answer: Message, _: object) -> Faults:
        own = {name: reason for name, reason in answer["left_out"].items() if name not in nowhere}
        return {name: Fault(f"unlike its peers, it has no {name}: {own[name]}", name, "none") for name in own}

    examine(inspection, task, outcomes, data_sheet(inspection.model), also=lacks)
    if inspection.on_cpu:
        inspection.remarks.append("a CPU has no FP8, FP4 or copy from the host")
