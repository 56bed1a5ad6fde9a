"""Format a plan as text."""

from collections.abc import Iterator

from mlperf_train.commands.plan.forecast import Forecast


def as_text(forecast: Forecast) -> str:
    lines = [f"{label:<12}{text}" for label, text in _rows(forecast)]
    findings = [f"{finding.severity}: {finding.message}" for finding in forecast.findings]
    verdict = [*forecast.setup, forecast.sbatch] if forecast.can_run else ["Do not submit this job."]
    return "\n\n".join("\n".join(part) for part in (lines, findings, verdict) if part)


def _rows(forecast: Forecast) -> Iterator[tuple[str, str]]:
    layout, device, methods = forecast.layout, forecast.device, forecast.methods
    if forecast.benchmark:
        standing = f"{forecast.division} division" if forecast.division else "not comparable with MLPerf results"
        yield "benchmark", f"{forecast.benchmark}, {standing}, {forecast.runs} run(s)"
    if scaled := forecast.scaled:
        yield "changes", " ".join(f"{name}={text}" for name, text in scaled.changes.items()) or "none"
        yield "", f"choice: {scaled.method}"
        yield "", f"hyperparameters: {scaled.hyperparameters}"
        yield from [("written", scaled.file)] if scaled.file else []
    yield "devices", f"{forecast.world_size}" + (f" x {device.name}, {device.memory_gib:g} GiB each" if device else "")
    if layout:
        parts = [f"DP {layout.dp} x TP {layout.tp} x PP {layout.pp} x CP {layout.cp}"]
        parts += [f"{layout.chunks} interleaved chunks"] * (layout.chunks > 1) + ["DP last"] * layout.dp_last
        parts += [f"{layout.sharding} over {layout.shard_size}"] * (layout.sharding != "none")
        yield "layout", ", ".join(parts)
    if layout and (batch := forecast.global_batch_size) and (micro := forecast.micro_batch_size):
        yield "batch", f"{batch} = {layout.dp} replica(s) x {batch // layout.dp // micro} micro-batch(es) x {micro}"
    if forecast.memory_parts_gib:
        verdict = {True: "fits", False: "does not fit", None: "no device to compare with"}[forecast.fits]
        yield "memory", f"about {forecast.memory_gib:.1f} GiB: {verdict}"
        yield "", ", ".join(f"{part} {gib:.1f}" for part, gib in forecast.memory_parts_gib.items())
        yield "", f"estimate: {methods['memory_gib']}"
    if forecast.host_memory_parts_gib:
        yield "host", f"about {forecast.host_memory_gib:,.1f} GiB of memory on each node"
        yield "", ", ".join(f"{part} {gib:.1f}" for part, gib in forecast.host_memory_parts_gib.items())
        yield "", f"estimate: {methods['host_memory_gib']}"
    if forecast.step_parts_seconds:
        yield "step", f"about {forecast.step_seconds:g} s"
        yield "", ", ".join(f"{part.replace('_', ' ')} {s:g}" for part, s in forecast.step_parts_seconds.items() if s)
        yield "", f"estimate: {methods['step_seconds']}"
    if forecast.samples_to_converge:
        yield "samples", f"about {forecast.samples_to_converge:,} to converge"
        yield "", f"estimate: {methods['samples_to_converge']}"
    if forecast.minutes is None:
        yield "time", "not estimated; --throughput gives the samples/s of one device"
        return
    yield "throughput", f"{forecast.samples_per_second_per_device:g} samples/s on each device"
    yield "", f"from {methods['samples_per_second_per_device']}"
    yield "time", f"about {forecast.minutes:,.1f} minutes a run, and {forecast.device_hours:,.1f} device-hours in all"
    yield "", f"estimate: {methods['minutes']}"
