"""Assemble a job's plan. The fields of `Forecast` are those of `plan --json`."""

from dataclasses import dataclass, field
from typing import Any

from mlperf_train.backends.hpu import backend as hpu
from mlperf_train.commands.plan.devices import Device, Rate
from mlperf_train.commands.plan.findings import PlanFinding, error, warning
from mlperf_train.commands.plan.fitting import USABLE, fitting_settings
from mlperf_train.commands.plan.host import available_host_memory, host_memory
from mlperf_train.commands.plan.inputs import planned_run
from mlperf_train.commands.plan.legality import convergence_findings, expectation, rule_findings
from mlperf_train.commands.plan.precision import cpu_precision, planned_precision, shape_errors
from mlperf_train.commands.plan.rule_of_thumb import adjusted_rate
from mlperf_train.commands.plan.step_time import StepTime, step_time
from mlperf_train.commands.plan.submission import Submission
from mlperf_train.config.load import Config
from mlperf_train.config.registry import estimator_of
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.memory import Precision
from mlperf_train.parallel.layout import Layout
from mlperf_train.settings import Settings


@dataclass(frozen=True)
class Scaled:
    """What --nodes chose."""

    changes: dict[str, str]
    hyperparameters: str  # Where they come from.
    method: str
    file: str | None  # The config that was written.


@dataclass
class Forecast:
    """A field is None if it cannot be estimated."""

    world_size: int
    runs: int
    device: Device | None
    benchmark: str | None = None
    division: str | None = None
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    layout: Layout | None = None
    memory_gib: float | None = None
    memory_parts_gib: dict[str, float] | None = None
    fits: bool | None = None
    host_memory_gib: float | None = None  # Per node.
    host_memory_parts_gib: dict[str, float] | None = None
    suggestion: dict[str, Any] | None = None
    step_seconds: float | None = None
    step_parts_seconds: dict[str, float] | None = None
    samples_to_converge: int | None = None
    samples_per_second_per_device: float | None = None
    minutes: float | None = None  # Per run.
    device_hours: float | None = None  # For all runs together.
    scaled: Scaled | None = None
    methods: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)  # Shell lines that come before `sbatch`.
    sbatch: str = ""
    findings: list[PlanFinding] = field(default_factory=list)

    @property
    def can_run(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def make_forecast(
    config: Config, submission: Submission, device: Device | None, throughput: float | None, require_inputs: bool
) -> Forecast:
    settings = config.settings
    forecast = Forecast(settings.dgxnnodes * settings.dgxngpu, settings.nexp, device)
    forecast.findings += [error("unavailable", message) for message in settings.unavailable()]
    if settings.device == "hpu" or (device and device.name == "Gaudi2"):
        forecast.findings += [error("unavailable", message) for message in hpu.unsupported_settings(settings)]
    try:
        precision = planned_precision(settings, device)
    except InputError as fault:
        precision = None
        forecast.findings.append(error("unavailable", str(fault)))
    forecast.findings += [warning("config", message) for message in config.notes]
    busy_minutes = None
    try:
        forecast.layout = layout = settings.layout(forecast.world_size)
        planned = planned_run(settings, layout.dp, require_inputs)
    except InputError as fault:
        forecast.findings.append(error("settings" if forecast.layout else "layout", str(fault)))
    else:
        benchmark, spec = planned.benchmark, planned.spec
        forecast.benchmark, forecast.division = spec.name, spec.division if spec.is_mlperf else None
        forecast.global_batch_size, forecast.micro_batch_size = benchmark.batching.global_size, benchmark.batching.micro
        forecast.findings += [*planned.findings, *rule_findings(benchmark, spec)]
        if spec.is_mlperf and settings.mlperf_submitter == Settings.mlperf_submitter:
            message = "MLPERF_SUBMITTER is not set, so the logs will name no organization for a submission"
            forecast.findings.append(warning("submitter", message))
        faults = _add_memory(forecast, benchmark, layout, precision) if precision else []
        forecast.findings += [warning(f.rule, f.message) for f in faults] if planned.guessed else faults
        forecast.findings += [warning("fast-path", message) for message in estimator_of(benchmark).slow_paths()]
        if forecast.memory_gib is not None:
            _add_host_memory(forecast, benchmark, layout)
        if forecast.memory_gib is not None and precision and device:
            _add_step_time(forecast, step_time(benchmark, layout, precision, device.name))
        busy_minutes = _add_time(forecast, benchmark, spec, throughput)
    forecast.setup, forecast.sbatch = submission.setup(), submission.sbatch(busy_minutes)
    if busy_minutes:  # Only an estimate from --throughput and a convergence point can reject a job.
        severity = error if throughput and forecast.samples_to_converge else warning
        forecast.findings += [severity("time", message) for message in submission.overruns(busy_minutes)]
    forecast.findings.sort(key=lambda finding: finding.severity)
    return forecast


def _add_memory(forecast: Forecast, benchmark: Benchmark, layout: Layout, precision: Precision) -> list[PlanFinding]:
    if broken := benchmark.layout_errors(layout):
        return [error("layout", message) for message in broken]
    if broken := shape_errors(benchmark, layout, precision.kernels):
        return [error("shape", message) for message in broken]
    memory, device = estimator_of(benchmark).memory(layout, precision), forecast.device
    forecast.memory_gib = round(memory.gib, 2)
    forecast.memory_parts_gib = {part: round(size / 2**30, 2) for part, size in memory._asdict().items()}
    forecast.methods["memory_gib"] = "a count of the tensors in a training step, on the fullest device"
    if device is None:
        return []
    forecast.fits = memory.gib <= device.memory_gib
    if memory.gib <= USABLE * device.memory_gib:
        return []
    weights = forecast.memory_parts_gib["weights"]
    message = f"a step needs about {forecast.memory_gib:.1f} GiB, {weights:.1f} of them for weights, and the "
    message += f"{device.name} has {device.memory_gib:g}{', which leaves little for the runtime' * forecast.fits}."
    if found := fitting_settings(benchmark, device):
        forecast.suggestion = found[0]
        changes = " ".join(f"{name}={value}" for name, value in found[0].items())
        message += f" With {changes} it needs about {found[1]:.1f} GiB, at the same global batch."
    else:
        message += " No layout with this global batch fits."
    return [(warning if forecast.fits else error)("memory", message)]


def _add_host_memory(forecast: Forecast, benchmark: Benchmark, layout: Layout) -> None:
    """Only a CPU job is compared with this machine's memory. Other jobs are usually planned on a login node."""
    settings = benchmark.settings
    on_cpu = settings.device == "cpu" or (settings.device == "auto" and forecast.device is None)
    on_cpu &= not settings.needs_transformer_engine()
    memory = host_memory(benchmark, layout, cpu_precision(settings) if on_cpu else None, settings.dgxngpu)
    forecast.host_memory_gib = round(memory.gib, 2)
    forecast.host_memory_parts_gib = {part: round(size / 2**30, 2) for part, size in memory._asdict().items()}
    held = "whole steps on the CPU" if on_cpu else "copies of the trained weights"
    forecast.methods["host_memory_gib"] = f"{settings.dgxngpu} rank(s) with their loaders, batches and {held}"
    if settings.device == "cpu" and sum(memory) > (room := available_host_memory()):
        message = f"a node needs about {memory.gib:,.1f} GiB of host memory, and this machine has {room / 2**30:,.1f}"
        forecast.findings.append(warning("host-memory", f"{message} available"))


def _add_step_time(forecast: Forecast, parts: StepTime | None) -> None:
    if parts:
        forecast.step_seconds = _rounded(sum(parts))
        forecast.step_parts_seconds = {part: _rounded(seconds) for part, seconds in parts._asdict().items()}
        forecast.methods["step_seconds"] = "the step's FLOPs, bytes and collectives, at the rates of MLPerf's entries"


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _rate(forecast: Forecast, benchmark: Benchmark, spec: RunSpec, throughput: float | None) -> Rate | None:
    """A published rate for this very number of devices is better than the estimate, and one for another is worse."""
    if throughput:
        return Rate(throughput, "--throughput", forecast.world_size)
    assert forecast.layout
    published, batch = adjusted_rate(spec.name, benchmark, forecast.layout, forecast.device), forecast.global_batch_size
    if batch and forecast.step_seconds and not (published and published.devices == forecast.world_size):
        per_device = _rounded(batch / forecast.step_seconds / forecast.world_size)
        return Rate(per_device, "the estimate of a step", forecast.world_size)
    return published


def _add_time(forecast: Forecast, benchmark: Benchmark, spec: RunSpec, throughput: float | None) -> float | None:
    """Return the minutes for which one run occupies its devices."""
    expected = expectation(benchmark, spec)
    forecast.findings += convergence_findings(benchmark, spec, expected)
    if rate := _rate(forecast, benchmark, spec, throughput):
        forecast.samples_per_second_per_device = rate.per_device
        forecast.methods["samples_per_second_per_device"] = rate.source
    if expected:
        samples, counted = expected.mean, "the samples to converge"
        forecast.samples_to_converge = samples
        forecast.methods["samples_to_converge"] = expected.method
    else:
        samples, counted = benchmark.last_step * benchmark.batching.global_size, "the whole schedule's samples"
    if not rate:
        return None
    per_minute = rate.per_device * forecast.world_size * 60
    minutes, untimed = samples / per_minute, estimator_of(benchmark).untimed_samples(samples) / per_minute
    forecast.minutes = round(minutes, 2)
    forecast.device_hours = round((minutes + untimed) / 60 * forecast.world_size * forecast.runs, 2)
    forecast.methods["minutes"] = f"{counted} over the throughput, without evaluation"
    if untimed:
        forecast.methods["minutes"] += f". The device-hours include {untimed:,.0f} minutes after each run_stop"
    return round(minutes + untimed, 2)
