"""The values that describe a run in its log, taken from the objects that the run uses."""

import platform
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from mlperf_train import __version__
from mlperf_train.backends.base import Backend
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.host.describe import describe_host, library_versions
from mlperf_train.host.source import DIGEST_KEY, running_digest
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.dataset_settings import DatasetSettings
from mlperf_train.ops.fp8 import TorchMatmuls
from mlperf_train.parallel.layout import Layout
from mlperf_train.rules.rounds import chosen_round
from mlperf_train.rules.settings import IN_MODEL_OR_SCHEDULE, INCIDENTAL, LOGGED_AS_USED, PLACES
from mlperf_train.settings import Settings
from mlperf_train.weights.digest import weights_digest

_EVALUATIONS_LISTED = 3  # The first few evaluations show the offset and the interval.


def disclosure(benchmark: Benchmark, spec: RunSpec, backend: Backend, config_filename: str) -> dict[str, Any]:
    settings, batching, matmuls = benchmark.settings, benchmark.batching, backend.kernels.matmuls
    layout = settings.layout(batching.replicas * settings.tp * settings.pp * settings.cp)
    weights = weights_digest(checkpoint) if (checkpoint := benchmark.inputs.checkpoint) else "random"
    versions = {"Python": platform.python_version(), **backend.versions(), **library_versions()}
    ruleset = chosen_round(spec.facts, settings.mlperf_ruleset)
    return {
        **({"ruleset": ruleset} if ruleset else {}),
        **({"planned_steps": benchmark.last_step} if spec.target is None else {}),
        **({"quality_targets": settings.quality_targets} if spec.facts.other_metrics else {}),
        "software": {"mlperf_train": __version__, "torch": torch.__version__, **versions},
        DIGEST_KEY: running_digest(),
        "devices": {"name": backend.describe(), "count": layout.world_size, **backend.capacity()},
        "host": {"nodes": settings.dgxnnodes, "devices": settings.dgxngpu, **describe_host(backend.pci_address())},
        "config_filename": config_filename,
        "gradient_accumulation_steps": batching.accumulation,
        "micro_batch_size": batching.micro,
        "tensor_parallelism": settings.tp,
        "pipeline_parallelism": settings.pp,
        "context_parallelism": settings.cp,
        "expert_parallelism": 1,
        "lowest_numerical_precision_in_linear": backend.matmul_precision,
        **({"low_precision_provider": matmuls.description} if matmuls.precision else {}),
        "lowest_numerical_precision_in_attn": matmuls.attention_precision or backend.precision,
        "lowest_numerical_precision_in_comm": _lowest_precision_sent(settings, layout, backend),
        "train_samples": len(benchmark.inputs.train),
        "eval_samples": len(benchmark.inputs.evaluation),
        **benchmark.hyperparameters(),
        "model": asdict(benchmark.traits()["model"]),
        **({"starting_weights": weights} if spec.facts.is_built_in else {}),  # A user's model may load its own.
        "schedule": {"first_evaluations": spec.evaluation_steps[:_EVALUATIONS_LISTED], "steps": benchmark.last_step},
        "settings": _other_settings(benchmark, backend, layout.shard_size),
    }


def _lowest_precision_sent(settings: Settings, layout: Layout, backend: Backend) -> str:
    gathers = layout.sharding == "optimizer" and layout.shard_size > 1 and not settings.freezes_weights
    if gathers and settings.splits_model and isinstance(backend.kernels.matmuls, TorchMatmuls):
        return "fp8"
    if settings.gradient_reduction == "bf16":
        return "bfloat16"
    # Plain data parallelism sends only gradients. Any other layout sends weights or activations too.
    # A user's model keeps its weights in fp32.
    return backend.precision if (layout.divides_model or layout.zero_stage) and settings.facts.is_built_in else "fp32"


def _other_settings(benchmark: Benchmark, backend: Backend, shard_size: int) -> dict[str, Any]:
    """Return the settings that affect the training or its speed, and that no other record states."""
    values = {item.name.upper(): getattr(benchmark.settings, item.name) for item in fields(benchmark.settings)}
    used = {"COMPILE": backend.compiles, "SHARD_SIZE": shard_size, "VAL_MBS": benchmark.batching.evaluation}
    left_out = INCIDENTAL | PLACES | LOGGED_AS_USED | IN_MODEL_OR_SCHEDULE
    if not benchmark.settings.facts.is_built_in:  # A user's own setting may have the name of one of ours.
        left_out &= {*DatasetSettings.names()}
    return {
        name: used.get(name, value)
        for name, value in values.items()
        if name not in left_out and not isinstance(value, Path)
    }
