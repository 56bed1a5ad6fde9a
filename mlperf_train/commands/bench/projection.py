"""Project the step time of a slice (a model cut to fewer layers) to the whole model on the config's devices."""

from dataclasses import dataclass

from mlperf_train.config.registry import estimator_of
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.layout import Layout

LEFT_OUT = "communication, pipeline bubbles, the smaller matmuls of a split model, and whether the whole model fits"


@dataclass(frozen=True)
class Projection:
    layers: int
    devices: int
    global_batch_size: int
    step_seconds: float
    samples_per_second: float
    tflops_per_device: float
    method: str
    left_out: str = LEFT_OUT


def project(benchmark: Benchmark, layout: Layout, seconds_by_depth: dict[int, float]) -> Projection:
    """`seconds_by_depth` maps a number of layers to its step time, for one or two slices."""
    estimator = estimator_of(benchmark)
    whole, flops = estimator.whole_model_layers(), estimator.flops_at_depth
    deep, shallow = max(seconds_by_depth), min(seconds_by_depth)
    seconds = seconds_by_depth[deep]
    layer = (seconds - seconds_by_depth[shallow]) / max(1, deep - shallow)
    if layer > 0:
        layer = min(layer, seconds / deep)  # Noise must not give the embedding and the head a negative time.
        source = f"from the steps of {shallow} and {deep} layers"
    else:
        layer = seconds * (flops(1) - flops(0)) / flops(deep)
        why = "one layer has no shallower slice" if deep == shallow else "a shallower slice was no faster"
        source = f"by its share of the FLOPs, since {why}"
    rest, splitting = seconds - deep * layer, layout.world_size // layout.dp
    method = f"{whole} x {layer:.4g} s for a layer ({source}) + {rest:.4g} s for the embedding, the head and the rest"
    method += f", divided by TP x PP x CP = {splitting}" * (splitting > 1)
    step, batch = (whole * layer + rest) / splitting, benchmark.batching.per_replica * layout.dp
    tflops = batch / step * flops(whole) / layout.world_size / 1e12
    return Projection(whole, layout.world_size, batch, step, batch / step, tflops, method)
