"""The interface between the engine and the code that takes optimizer steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.held import Held
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.metric import Metric
from mlperf_train.ops.optim import RATE_FACTOR
from mlperf_train.parallel.world import World
from mlperf_train.weights.extra_state import has_extra_state


class Stepper(ABC):
    """Every rank calls every method."""

    optimizer: torch.optim.Optimizer
    gradient_norm: Tensor | None = None  # The norm of the last step's whole gradient, before clipping.
    _discarding = False

    def __init__(self, benchmark: Benchmark, backend: Backend, world: World) -> None:
        self._benchmark, self._backend, self._world = benchmark, backend, world

    @abstractmethod
    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        """Return the mean loss of the global batch, or `NO_LOSS`, without waiting for the device."""

    @abstractmethod
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        """Return the benchmark's metric over the batches of all ranks."""

    @contextmanager
    def discard_updates(self) -> Iterator[None]:
        """Steps taken in this context leave the weights, the buffers and the optimizer's state as they were.

        A stepper either lists its weights in `_changed_by_warm_up`, or saves that copy by taking its rate from `_rate`.
        """
        tensors, settings = self._changed_by_warm_up(), self._benchmark.settings
        saved = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        # Zeroing resets our own optimizers. That of a user's benchmark may start from other values.
        zeroes = settings.facts.is_built_in or settings.cuda_graphs
        self._discarding = True
        with nullcontext() if zeroes else self._keeping_users_state():
            yield
        self._discarding = False
        with torch.no_grad():
            latest = self._changed_by_warm_up()  # A user's model may assign a new tensor to a buffer, or add a cache.
            for tensor, original in zip(latest if len(latest) == len(saved) else tensors, saved, strict=True):
                if tensor.shape == original.shape:
                    tensor.copy_(original)
        if zeroes:
            self._reset_optimizer()

    @contextmanager
    def _keeping_users_state(self) -> Iterator[None]:
        """Restore the modules' extra state, and the optimizer's. Some optimizers count their steps in their groups."""
        optimizer = self.optimizer
        modules = (module for model in self.models() for module in model.modules() if has_extra_state(module))
        extra = {module: deepcopy(module.get_extra_state()) for module in modules}
        state = {weight: deepcopy(each) for weight, each in optimizer.state.items()}
        groups = [
            {key: each.clone() if isinstance(each, Tensor) else each for key, each in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        yield
        for module, each in extra.items():
            module.set_extra_state(each)
        optimizer.state.clear()
        optimizer.state.update(state)
        for group, entries in zip(optimizer.param_groups, groups, strict=True):
            weights = group["params"]
            group.clear()
            group.update(entries, params=weights)

    @abstractmethod
    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained weights by name, one at a time. Sharded ones are gathered first."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    # A checkpoint saves these three, between two steps, and loads them in place.

    @abstractmethod
    def held(self) -> list[Held]:
        """Return this rank's trained weights, and any other tensor that is sharded or replicated as weights are."""

    @abstractmethod
    def models(self) -> list[nn.Module]:
        """Return the modules whose buffers each rank saves for itself."""

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers that have the state of the `held` tensors."""
        return self._backend.stateful_optimizers(self.optimizer)

    def loaded(self, step: int) -> None:  # noqa: B027 (most steppers derive nothing)
        """Update whatever is derived from the `held` tensors, which now are as they were after `step` steps."""

    def _changed_by_warm_up(self) -> list[Tensor]:
        return []

    def _reset_optimizer(self) -> None:
        for state in self.optimizer.state.values():  # A CUDA graph may hold these addresses.
            for tensor in state.values():
                tensor.zero_()

    def _rate(self, learning_rate: float) -> float:
        return 0.0 if self._discarding else learning_rate

    def _set_rate(self, learning_rate: float | Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group[RATE_FACTOR] if RATE_FACTOR in group else learning_rate

    def _reduction_dtype(self, default: torch.dtype) -> torch.dtype:
        """Return the dtype in which the ranks sum gradients. `default` is the meaning of GRADIENT_REDUCTION=auto."""
        return {"fp32": torch.float32, "bf16": torch.bfloat16}.get(self._benchmark.settings.gradient_reduction, default)

    def _compile(self, models: Iterable[nn.Module]) -> None:
        benchmark, backend = self._benchmark, self._backend
        if backend.compiles:
            torch.compiler.reset()  # Earlier runs of this process would count against the recompile limit.
            for region in (region for model in models for region in benchmark.compile_regions(model)):
                backend.compile(region, benchmark.one_shape)

    def _compile_passes(self, passes: Iterable[nn.Module]) -> None:
        """Compile the stepper's own operations on weights."""
        for module in passes if self._backend.compiles else ():
            self._backend.compile(module, one_shape=True)

    def _evaluate_whole_model(self, model: nn.Module, batches: Iterator[Batch]) -> dict[str, float]:
        """Evaluate in a layout where each rank runs all layers on its own samples."""
        return self._collect_metric(model, batches).compute(self._world)

    def _collect_metric(self, model: nn.Module, batches: Iterator[Batch]) -> Metric:
        backend, metric = self._backend, self._benchmark.build_metric(self._backend)
        for batch in map(backend.upload, batches):
            with backend.autocast():
                outputs = self._benchmark.evaluate(model, batch)
            metric.update(outputs, batch["real"])
            backend.mark_step()
        return metric

    def _wait_for_loading(self) -> None:
        """Ranks may load weights at very different speeds, and only the host's process group has a long timeout."""
        self._world.barrier()


def clip_factor(norm: Tensor, limit: float | None) -> Tensor:
    """Return the factor by which `clip_grad_norm_` would scale a gradient of this norm."""
    return (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)
