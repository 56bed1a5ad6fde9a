"""Train a small model on the job's own ranks and settings, and compare it with plain training on one device.

No cluster was at hand when the fast paths in `Settings.checked_paths` were written. So a GPU job that uses one runs
this check before its first run, and `doctor` runs it for each. The job also compares its precisions with fp32.
"""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_backend
from mlperf_train.commands.bench.synthetic import synthetic_benchmark
from mlperf_train.commands.doctor.checks import Machine, NotOffered
from mlperf_train.commands.doctor.compare import Measured, WrongResult, largest_error
from mlperf_train.commands.doctor.precisions import checks_of
from mlperf_train.config.registry import estimator_of
from mlperf_train.data.loader import Batch, all_real
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.errors import InputError, first_line
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World
from mlperf_train.settings import Settings

_RATES = (5e-4, 1.5e-3, 1e-3)  # They differ, as the batches do, to catch a graph that replays stale ones.
# With so large an epsilon, an update is proportional to the gradient. Adam would otherwise magnify its rounding.
_LINEAR_UPDATES = {"eps": 0.01, "epsilon": 0.01, "weight_decay": 0.0}
# A missing update has an error of 1, and one that lacks half of the ranks' gradients an error of about 0.7.
_TOLERANCES = {"fp32": 0.02, "bfloat16": 0.2, "fp8": 0.5, "nvfp4": 0.9}
_SCALAR_TOLERANCE = 0.25  # Averaging where a sum is due changes the gradient's norm by a factor of at least 2.
_SCALING_STEPS = 3  # Delayed scaling must find its scales first, or small gradients round to zero.
_DEVICES_NEEDING_THE_CHECK = ("cuda",)
_SKIPPING = "CHECK_FAST_PATHS=0 skips this check."

_Outcome = tuple[dict[str, Tensor], dict[str, Tensor]]  # The losses and the gradient norm, and what the steps changed.


def require_sound_layout(settings: Settings, backend: Backend, world: World, mesh: Mesh) -> None:
    if not (settings.check_fast_paths and backend.name in _DEVICES_NEEDING_THE_CHECK):
        return
    if precisions := settings.checked_precisions():
        world.note(f"compare {', '.join(precisions)} with fp32")
        machine = Machine({"DEVICE": backend.name, "COMPILE": int(backend.compiles)}, world.placement)
        for check in checks_of(settings, machine):
            for rank, problem in enumerate(world.gather(_problem(check.run, "fp32"))):
                if problem:
                    raise InputError(f"on rank {rank}, {check.name}=1 {problem}. Set {check.name}=0. {_SKIPPING}")
    if paths := settings.checked_paths():
        world.note(f"compare {', '.join(paths)} with plain training, on a small model")
        if problem := _problem(partial(compare_with_one_device, settings, backend, world, mesh), "plain training"):
            plain = " ".join(f"{name}={value}" for name, value in paths.items())
            raise InputError(f"this job's fast path {problem}. Set some or all of: {plain}. {_SKIPPING}")


def _problem(compare: Callable[[], Measured], reference: str) -> str | None:
    try:
        error, tolerance, where = compare()
    except WrongResult as fault:
        return f"differs from {reference}: {fault}"
    except (RuntimeError, NotOffered) as crash:
        return f"fails on a small input: {_root_cause(crash)}"
    return f"differs from {reference} by {error:.0%} {where}" if (error or 0) > (tolerance or 0) else None


def compare_with_one_device(settings: Settings, backend: Backend, world: World, mesh: Mesh) -> Measured:
    """Every rank calls this with the back end and mesh of `settings`, and gets the same verdict."""
    layout = replace(mesh.layout, chunks=min(2, mesh.layout.chunks))  # Rounding errors grow with the depth.
    without_model: dict[str, Any] = {"model": ""} if settings.model_name else {}
    settings = replace(settings, datadir=None, interleaved_pipeline=layout.chunks, **without_model)
    mesh, usual = replace(mesh, layout=layout), synthetic_benchmark(settings, layout.dp)[0]
    small = estimator_of(usual).small_copy(backend.kernels.matmuls.alignment)
    micro_batches = max(layout.pp, min(2, usual.batching.accumulation))
    small = small.variant(small.settings.with_micro_batches(micro_batches))
    # One device cannot take the batches of hundreds of replicas, so the replicas repeat a few different ones.
    different = next((count for count in range(2, layout.dp + 1) if layout.dp % count == 0), 1)
    found = _train(small, backend, world, mesh, [mesh.replica % different])

    precision, own = backend.matmul_precision, estimator_of(usual).small_model.tolerances
    tolerance = max(_TOLERANCES[precision], 1.5 * own[precision] if precision == backend.precision else 0)

    def verdict() -> Measured | WrongResult:
        plain = small.settings.on_one_device().with_micro_batches(micro_batches * different)
        plain = replace(plain, sharding="none", cuda_graphs=False, compile=False, fp8_keep_transpose=False)
        alone = type(small)(plain, small.inputs, 1)
        try:
            expected = _train(alone, open_backend(plain, world.placement), World(), Mesh(), list(range(different)))
            scalars = largest_error(found[0], expected[0], _SCALAR_TOLERANCE)
            weights = largest_error(found[1], expected[1], tolerance)
        except WrongResult as fault:
            return fault
        except RuntimeError as crash:  # The other ranks are waiting for this verdict.
            raise InputError(f"plain training of a small model on one device fails: {_root_cause(crash)}") from crash
        return scalars if scalars.remark else weights

    measured = world.broadcast_from_rank0(verdict)
    gc.collect()  # This frees the small models and their CUDA graphs.
    assert isinstance(measured, Measured)  # The broadcast raises any exception that it carries.
    return measured


def _root_cause(error: BaseException) -> str:
    """A failed capture raises a second error as it ends, which would hide the first."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return first_line(error).rstrip(".")


def _train(benchmark: Benchmark, backend: Backend, world: World, mesh: Mesh, replicas: list[int]) -> _Outcome:
    """Take a few steps on the micro-batches of these replicas."""
    stepper, batching = build_stepper(benchmark, backend, world, mesh), benchmark.batching
    generators = [torch.Generator().manual_seed(replica) for replica in replicas]

    def batch(generator: torch.Generator) -> Batch:
        return all_real(benchmark.synthetic_batch(batching.micro, generator), batching.micro)

    def matrices() -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in stepper.whole_tensors() if tensor.ndim > 1}

    def evaluation() -> Tensor:
        """Only a loss shows small changes. It falls on this batch, on which the first step trains."""
        facts = benchmark.settings.facts
        has_no_loss = facts.higher_is_better or facts.evaluated_offline
        return torch.tensor(0.0 if has_no_loss else stepper.evaluate(iter([first]))[facts.metric])

    for group in stepper.optimizer.param_groups:
        group.update({name: value for name, value in _LINEAR_UPDATES.items() if name in group})
    before, first, scalars = matrices(), batch(torch.Generator().manual_seed(0)), {}
    with stepper.discard_updates():
        for _ in range(max(backend.min_warm_up_steps, _SCALING_STEPS)):
            stepper.step([first] * batching.accumulation, _RATES[0])
    untrained = evaluation()
    for number, rate in enumerate(_RATES, start=1):
        batches = [batch(each) for each in generators for _ in range(batching.accumulation // len(replicas))]
        scalars[f"the loss of step {number}"] = stepper.step(batches, rate).cpu()
        if number == 1 and stepper.gradient_norm is not None:  # Later norms drift apart in FP8.
            scalars["the gradient norm"] = stepper.gradient_norm.cpu()
    scalars["the evaluation loss"] = trained = evaluation()
    changes = {f"the change of {name}": tensor - before[name] for name, tensor in matrices().items()}
    if not benchmark.settings.freezes_weights:  # With frozen weights the fall is hardly above FP8's rounding.
        changes["the fall of the evaluation loss"] = untrained - trained
    return scalars, changes
