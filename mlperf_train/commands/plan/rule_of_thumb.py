"""Compare steps that have no estimate of their own, and so carry a published rate over to another job."""

from mlperf_train.commands.plan.devices import Device, Rate, published_rate
from mlperf_train.config.registry import estimator_of
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.layout import Layout


def step_in_samples(benchmark: Benchmark, layout: Layout, fixed: float) -> float:
    """Return the time of a step, in units of a replica's time for one more sample. Each pass takes `fixed` besides."""
    batching = benchmark.batching
    return batching.per_replica * estimator_of(benchmark).imbalance(layout) + batching.accumulation * fixed


def adjusted_rate(name: str, benchmark: Benchmark, layout: Layout, device: Device | None) -> Rate | None:
    """Return the published rate, adjusted to this job's batch and busiest device.

    A model that can be split keeps the entries' rate, since the table does not say how they split it.
    """
    rate = published_rate(name, device, layout.world_size)
    if not (rate and rate.batch) or benchmark.settings.splits_model:
        return rate
    fixed = estimator_of(benchmark).fixed_samples(round(rate.batch))
    own = benchmark.batching.per_replica / step_in_samples(benchmark, layout, fixed)
    if (factor := float(f"{own * (rate.batch + fixed) / rate.batch:.2g}")) == 1:
        return rate
    source = f"{rate.source}, times {factor:g} for this batch and layout"
    return Rate(float(f"{rate.per_device * factor:.4g}"), source, rate.devices)
