"""Reject a config that needs more host memory than is available, before the kernel kills a process."""

from dataclasses import replace

from mlperf_train.backends.cuda.backend import CudaBackend
from mlperf_train.backends.hpu.environment import has_gaudi_software
from mlperf_train.commands.bench.synthetic import DIFFERENT_BATCHES, synthetic_benchmark
from mlperf_train.commands.plan.host import available_host_memory, host_memory
from mlperf_train.commands.plan.precision import cpu_precision
from mlperf_train.config.registry import estimator_of
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings


def require_host_memory(settings: Settings, placement: Placement) -> None:
    """Check CPU ranks before they start, which alone can exhaust the memory. Every rank checks again once it runs."""
    if settings.device == "cpu" or (settings.device == "auto" and not (has_gaudi_software() or CudaBackend.present())):
        settings, layout = replace(settings, dgxngpu=placement.local_size), settings.layout(placement.size)
        if fault := memory_shortage(synthetic_benchmark(settings, layout.dp)[0], layout, on_cpu=True, running_ranks=1):
            raise InputError(fault)


def memory_shortage(benchmark: Benchmark, layout: Layout, on_cpu: bool, running_ranks: int) -> str | None:
    settings = benchmark.settings
    if benchmark.layout_errors(layout):  # The stepper reports these errors.
        return None
    cpu = cpu_precision(settings) if on_cpu else None
    needed = host_memory(benchmark, layout, cpu, settings.dgxngpu, DIFFERENT_BATCHES)
    if sum(needed) <= (room := available_host_memory(running_ranks)):
        return None
    remedies = ["use fewer ranks (--devices)"] * (settings.dgxngpu > 1) + estimator_of(benchmark).memory_remedies()
    return (
        f"{settings.dgxngpu} rank(s){' on the CPU' * on_cpu} need about {needed.gib:,.1f} GiB of host memory, and this "
        f"machine has {room / 2**30:,.1f} GiB available. To need less, {', or '.join(remedies)}."
    )
