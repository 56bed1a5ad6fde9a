"""Format the result of `bench`. The fields of `Report` are those of `bench --json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from mlperf_train.commands.bench.projection import Projection
from mlperf_train.engine.trace_summary import Profile, profile_rows
from mlperf_train.parallel.layout import Layout
from mlperf_train.rules.findings import listed
from mlperf_train.score.text import figure

_RANKS_LISTED = 16


@dataclass(frozen=True)
class Spread:
    """Statistics of the samples/s of single steps."""

    lowest: float
    median: float
    highest: float
    deviation: float


@dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    compute_seconds: float
    slow: bool


@dataclass(frozen=True)
class Report:
    benchmark: str
    layers: int | None
    device: str
    precision: str
    provider: str | None
    world_size: int
    layout: Layout
    global_batch_size: int
    micro_batch_size: int
    sequence_length: float | None
    steps: int
    step_seconds: float
    samples_per_second: float
    spread: Spread
    flops_per_sample: float
    tflops_per_device: float
    peak_tflops: float | None
    share_of_peak: float | None
    peak_memory_gib: float
    build_seconds: float
    warm_up_seconds: float
    loss_is_finite: bool
    ranks: Sequence[Rank] = ()
    projection: Projection | None = None
    traces: Sequence[str] = ()
    profile: Profile | None = None  # With --trace, where the time of rank 0 went.
    logged_as: str | None = None  # The name in the logs of this config's runs, on the whole model.
    is_slice: bool = False

    @property
    def faults(self) -> list[str]:
        """The reasons to exit with 1."""
        slow = [f"rank {rank.rank} on {rank.host}" for rank in self.ranks if rank.slow]
        diverged = "the loss is not finite, so these figures do not hold for real training. Lower LR."
        return [diverged] * (not self.loss_is_finite) + [f"slower than the other ranks: {listed(slow)}"] * bool(slow)


def as_text(report: Report) -> str:
    lines = [f"{label:<12}{text}" for label, text in _rows(report)]
    return "\n".join([*lines, "", "Synthetic data and random weights: not an MLPerf result."])


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    layout, spread = report.layout, report.spread
    depth = f"{'a slice of ' * report.is_slice}{report.layers} layer(s)" if report.layers else ""
    length = f"{report.sequence_length:.0f} tokens a sample" if report.sequence_length else ""
    precision = f"{report.precision} ({report.provider})" if report.provider else report.precision
    yield "model", ", ".join(filter(None, (report.benchmark, depth, length, precision)))
    yield "devices", f"{report.world_size} x {report.device}"
    if report.world_size > 1:
        sharding = f", {layout.sharding} over {layout.shard_size}" * (layout.sharding != "none")
        yield "layout", f"DP {layout.dp} x TP {layout.tp} x PP {layout.pp} x CP {layout.cp}{sharding}"
    yield "batch", f"{report.global_batch_size}, in micro-batches of {report.micro_batch_size}"
    mean = f"{figure(report.samples_per_second)} samples/s, {figure(report.step_seconds)} s a step"
    yield "throughput", f"{mean}, over {report.steps} step(s)"
    steps = f"{figure(spread.lowest)} to {figure(spread.highest)}, median {figure(spread.median)}"
    yield "", f"single steps: {steps}, standard deviation {figure(spread.deviation)}"
    share = "no peak is known for this device and precision"
    if report.peak_tflops:
        share = f"{report.share_of_peak:.1%} of its dense {report.precision} peak of {report.peak_tflops:,.0f}"
    yield "compute", f"{figure(report.tflops_per_device)} TFLOP/s on each device; {share}"
    yield "memory", f"{report.peak_memory_gib:.2f} GiB at the peak, on the fullest device"
    yield "untimed", f"{report.build_seconds:.1f} s to build, {report.warm_up_seconds:.1f} s to compile and warm up"
    if report.ranks:
        yield from _rank_rows(report.ranks)
    if projection := report.projection:
        whole = f"{projection.layers} layers on {projection.devices} device(s), batch {projection.global_batch_size}"
        rates = f"{figure(projection.samples_per_second)} samples/s, {figure(projection.step_seconds)} s a step"
        yield "projection", f"not measured: {whole}: {rates}, {figure(projection.tflops_per_device)} TFLOP/s on each"
        yield "", f"method: {projection.method}"
        yield "", f"left out: {projection.left_out}"
    if report.profile:
        yield from profile_rows(report.profile)
        yield "", "the profiler slowed these steps, so they were taken after the timed ones"
    if report.traces:
        yield "trace", report.traces[0] + ", and one for each other rank" * (len(report.traces) > 1)


def _rank_rows(ranks: Sequence[Rank]) -> Iterator[tuple[str, str]]:
    usual, slow = median(rank.compute_seconds for rank in ranks), sum(rank.slow for rank in ranks)
    verdict = f"{slow} of {len(ranks)} slow" if slow else "none is slow"
    yield "ranks", f"{verdict}; alone on a shallow copy of the model, a step takes {figure(usual * 1000)} ms"
    slowest = sorted(ranks, key=lambda rank: (not rank.slow, -rank.compute_seconds))
    for rank in slowest[: max(slow, _RANKS_LISTED)]:
        yield "", f"rank {rank.rank} on {rank.host}: {figure(rank.compute_seconds * 1000)} ms{'  SLOW' * rank.slow}"
