"""Estimate the time of a training step from its counts and the device's data sheet.

The constants for compute are fitted to MLPerf entries on eight GPUs. `perf/step_time.py` compares all sizes.
"""

from typing import NamedTuple

from mlperf_train.config.registry import estimator_of
from mlperf_train.host.accelerators import ACCELERATORS, LINKS, Links
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import Precision
from mlperf_train.parallel.layout import Layout

_SHARE_OF_PEAK = {"bfloat16": 0.65, "fp8": 0.5, "nvfp4": 0.35}  # No entry uses bf16, so that share is a guess.
_SHARE_OF_PEAK_ELSEWHERE = 0.5  # Attention and the head, against the bf16 peak.
_SHARE_OF_BANDWIDTH = 0.7
_BYTES_FOR_EACH_HIDDEN_VALUE = 150  # Norms, activations, dropout and casts, in both passes.
_BYTES_FOR_EACH_UPDATE = 36
_SECONDS_FOR_EACH_LAYER = 800e-6  # Kernels start and drain. A micro-batch pays this in each layer, whatever its size.
_SECONDS_FOR_EACH_COLLECTIVE = 30e-6
_NETWORK = 50e9  # One 400 Gb/s adapter for each GPU.
_HIDDEN_BY_OVERLAP = 0.5


class StepTime(NamedTuple):
    """Seconds. Communication counts only where no compute hides it."""

    compute: float
    optimizer: float
    activation_exchange: float
    weight_exchange: float
    pipeline_bubble: float


def step_time(benchmark: Benchmark, layout: Layout, precision: Precision, device: str) -> StepTime | None:
    """Return None if the benchmark has no counts, or the device no known bandwidths."""
    estimator, settings, passes = estimator_of(benchmark), benchmark.settings, benchmark.batching.accumulation
    if not ((links := LINKS.get(device)) and precision.width == 2 and (counts := estimator.counts(layout, precision))):
        return None
    lowest = precision.kernels.matmuls.precision or "bfloat16"
    peaks = dict(zip(_SHARE_OF_PEAK, ACCELERATORS[device].peaks, strict=False))
    memory = _SHARE_OF_BANDWIDTH * links.memory
    compute = counts.matmul_flops / (_SHARE_OF_PEAK[lowest] * peaks[lowest] * 1e12)
    compute += counts.other_flops / (_SHARE_OF_PEAK_ELSEWHERE * peaks["bfloat16"] * 1e12)
    compute += counts.hidden_values * _BYTES_FOR_EACH_HIDDEN_VALUE / memory
    compute += passes * (estimator.layers or 0) / layout.pp * _SECONDS_FOR_EACH_LAYER

    split = layout.tp * layout.cp
    activations = _seconds(counts.activation_bytes, split, split, links, settings.dgxngpu)
    activations *= 1 - _HIDDEN_BY_OVERLAP * settings.tp_comm_overlap
    activations += counts.activation_collectives * _SECONDS_FOR_EACH_COLLECTIVE

    holders, stride = layout.dp * layout.cp, layout.tp * (layout.pp if layout.dp_last else 1)
    weights = _seconds(counts.shard_bytes, layout.shard_size, stride * layout.shard_size, links, settings.dgxngpu)
    weights += _seconds(counts.copy_bytes, holders // layout.shard_size, stride * holders, links, settings.dgxngpu)
    # The first gather and the last reduction overlap nothing, and the rest at best.
    weights = max(weights / 4, weights - compute)

    bubble = (compute + activations) * (layout.pp - 1) / (passes * layout.chunks)
    return StepTime(compute, counts.updated_weights * _BYTES_FOR_EACH_UPDATE / memory, activations, weights, bubble)


def _seconds(size: float, ranks: int, span: int, links: Links, node: int) -> float:
    """Time collectives among `ranks` that are spread evenly over `span` consecutive ranks."""
    domain, rate = max(links.domain, node), links.nvlink
    if span > domain:  # The group's ranks in one NVLink domain share the work of crossing the network.
        rate = min(rate, _NETWORK * max(1, ranks * domain // span))
    return size * (ranks - 1) / ranks / (_SHARE_OF_BANDWIDTH * rate)
