"""Format the result of `bench --part input`. The fields of `InputReport` are those of its JSON."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlperf_train.score.text import figure


@dataclass(frozen=True)
class LoaderRate:
    decoder: str | None
    workers: int
    steps: int
    samples_per_second: float
    host_memory_gib: float
    host_fallbacks: int


@dataclass(frozen=True)
class InputReport:
    benchmark: str
    data: str
    generated: bool
    device: str
    world_size: int
    cores: int
    global_batch_size: int
    samples_per_second: float  # The fastest loader's rate.
    loaders: list[LoaderRate]
    model_samples_per_second: float | None
    model_remark: str | None


def as_text(report: InputReport) -> str:
    model = report.model_samples_per_second
    rate = f"{figure(model)} samples/s on synthetic batches" if model else None
    rows = {
        "input": f"{report.benchmark}, {report.data}",
        "devices": f"{report.world_size} x {report.device}, with {report.cores} host core(s) for each",
        "batch": report.global_batch_size,
        "model": ", ".join(filter(None, (rate, report.model_remark))),
    }
    lines = [f"{label:<12}{text}" for label, text in rows.items()]
    return "\n".join([*lines, "", *_table(report), "", f"{_verdict(report)}Not an MLPerf result."])


def _table(report: InputReport) -> Iterator[str]:
    model = report.model_samples_per_second
    yield f"{'decoder':<12}{'workers':>7}{'samples/s':>12}{'x model':>10}{'host memory':>14}"
    for loader in report.loaders:
        ratio = f"{loader.samples_per_second / model:,.2f}" if model else "-"
        row = f"{loader.decoder or '-':<12}{loader.workers:>7}{figure(loader.samples_per_second):>12}{ratio:>10}"
        fallbacks = f"  {loader.host_fallbacks:,} image(s) went through the host" * bool(loader.host_fallbacks)
        yield f"{row}{loader.host_memory_gib:>10.2f} GiB{fallbacks}"


def _verdict(report: InputReport) -> str:
    if not (model := report.model_samples_per_second):
        return ""
    if report.samples_per_second >= model:
        return "A loader above 1 x keeps up with the model. "
    waiting = 1 - report.samples_per_second / model
    return f"Input-bound: with the fastest of these loaders, a run would wait {waiting:.0%} of its time. "
