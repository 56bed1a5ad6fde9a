"""Check a job's data and weights as `run` will, as far as they are on this machine."""

from dataclasses import dataclass

from mlperf_train.commands.plan.assumed import Assumed, with_local_model
from mlperf_train.commands.plan.findings import PlanFinding, error, warning
from mlperf_train.commands.prepare import converted, official_files, prepare
from mlperf_train.config.registry import benchmark_class
from mlperf_train.data.overlap import has_official_counts, reject_shared_files
from mlperf_train.download.published import compare
from mlperf_train.engine.run_spec import RunSpec, make_run_spec
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.settings import Settings


@dataclass(frozen=True)
class PlannedRun:
    benchmark: Benchmark
    spec: RunSpec
    findings: list[PlanFinding]
    guessed: bool = False  # The model's shape is unknown.


def planned_run(settings: Settings, replicas: int, require_inputs: bool) -> PlannedRun:
    """With `require_inputs`, do just what `run` does first, which may build a mini's data or fetch a Hub model."""
    fault = ""
    try:
        if require_inputs:
            prepared = prepare(settings, replicas, thorough=False)
            return _judged(prepared.benchmark, prepared.spec)
        if settings.datadir and settings.datadir.is_dir():
            return _on_this_machine(settings, replicas)
    except InputError as raised:
        fault = str(raised)
    assumed = Assumed(settings, replicas)
    benchmark, findings = assumed.benchmark, assumed.findings
    of_weights = [finding.message for finding in findings if finding.rule == "weights"]
    is_of_weights = fault in of_weights or fault.startswith(("MODEL=", "MODEL is"))
    if require_inputs:
        findings = [error("weights" if is_of_weights else "data", fault)]
    elif fault and not (is_of_weights and (of_weights or settings.mini)):  # The weights may arrive after the plan.
        findings.append(error("data", fault))
    spec = make_run_spec(benchmark, settings.mini and not settings.datadir, compare(official_files(benchmark)))
    return PlannedRun(benchmark, spec, findings + _judged(benchmark, spec).findings, assumed.guessed)


def _on_this_machine(settings: Settings, replicas: int) -> PlannedRun:
    """Nothing is converted, held out or downloaded."""
    kind, local = benchmark_class(settings.family), with_local_model(settings)
    datadir, raw = converted(local, settings.datadir, build=False)
    inputs = kind.find_inputs(local, datadir)
    if settings.model_name and not local.model_name:
        raise InputError(f"MODEL={settings.model_name} is not on this machine")
    benchmark = kind(settings, inputs, replicas)
    published = has_official_counts(inputs.train, inputs.evaluation, benchmark.rules_traits())
    reject_shared_files(inputs.train, inputs.evaluation, published)
    return _judged(benchmark, make_run_spec(benchmark, False, compare(raw + official_files(benchmark))))


def _judged(benchmark: Benchmark, spec: RunSpec) -> PlannedRun:
    findings = [error("data", spec.refusal)] if spec.refusal else []
    return PlannedRun(benchmark, spec, findings + ([warning("checksums", spec.unverified)] if spec.unverified else []))
