"""Data parallelism and gradient accumulation in plain torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.compat import DDP_KEEP_OWN_BUFFERS
from mlperf_train.parallel.world import World


class DataParallelStepper(Stepper):
    def __init__(self, benchmark: Benchmark, backend: Backend, world: World) -> None:
        super().__init__(benchmark, backend, world)
        self.model = benchmark.build_model(backend)
        self._wait_for_loading()
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._statistics = _batch_norm_statistics(self.model.train())
        self._compile([self.model])
        self._replicated = _replicate(self.model, self._parameters) if world.size > 1 else None
        self.optimizer = backend.fuse_optimizer(benchmark.build_optimizer(self._parameters))
        self._replayed_step = backend.capture_step(self._step) if benchmark.settings.cuda_graphs else self._step

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        if not self.model.training:
            self.model.train()
        loss, *norm = self._replayed_step([self._backend.upload(batch) for batch in micro_batches], learning_rate)
        self.gradient_norm = norm[0] if norm else None
        return loss

    def _step(self, micro_batches: list[Batch], learning_rate: float | Tensor) -> list[Tensor]:
        """Return the loss and, if the gradient is clipped, its norm."""
        benchmark, backend = self._benchmark, self._backend
        mean = StepMean(micro_batches, benchmark.batching, self._world)
        per_replica = mean.samples / benchmark.batching.replicas  # DDP divides by the replicas.
        losses: list[Tensor] = []
        for batch in self._averaging_statistics(micro_batches):
            last = len(losses) == len(micro_batches) - 1
            with nullcontext() if last or self._replicated is None else self._replicated.no_sync():
                with backend.autocast():
                    loss = benchmark.loss(self._replicated or self.model, batch)
                (loss / per_replica).backward()
            losses.append(loss.detach())
            backend.mark_step()
        results = [mean.of(self._world.all_reduce(torch.stack(losses).sum()))]
        if benchmark.clip_norm:
            results.append(nn.utils.clip_grad_norm_(self._parameters, benchmark.clip_norm))
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        backend.mark_step()
        return results

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        self.model.eval()
        self._all_reduce_statistics()
        return self._evaluate_whole_model(self.model, batches)

    def save(self, folder: Path) -> None:
        if self._world.rank == 0:
            self._benchmark.save(self.model, folder)

    @contextmanager
    def discard_updates(self) -> Iterator[None]:
        state = [*self._parameters, *self.model.buffers()]
        saved = [tensor.detach().to("cpu", copy=True) for tensor in state]
        yield
        with torch.no_grad():
            for tensor, original in zip(state, saved, strict=True):
                tensor.copy_(original)
            for state_of_one in self.optimizer.state.values():  # A CUDA graph may hold these addresses.
                torch._foreach_zero_(list(state_of_one.values()))

    def _averaging_statistics(self, micro_batches: Sequence[Batch]) -> Iterator[Batch]:
        """Average the micro-batches' updates of the statistics, so that accumulation gives the same as more ranks."""
        if len(micro_batches) == 1 or not self._statistics:
            yield from micro_batches
            return
        before = [statistic.clone() for statistic in self._statistics]
        after = [torch.zeros_like(statistic) for statistic in self._statistics]
        for batch in micro_batches:
            torch._foreach_copy_(self._statistics, before)
            yield batch
            torch._foreach_add_(after, self._statistics, alpha=1 / len(micro_batches))
        torch._foreach_copy_(self._statistics, after)

    def _all_reduce_statistics(self) -> None:
        if self._statistics and self._world.size > 1:
            means = self._world.all_reduce(torch.cat(self._statistics)) / self._world.size
            torch._foreach_copy_(self._statistics, means.split([len(statistic) for statistic in self._statistics]))


def _batch_norm_statistics(model: nn.Module) -> list[Tensor]:
    """Return the running means and variances that training updates. A frozen batch norm stays in eval mode."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var) if buffer is not None]


def _replicate(model: nn.Module, trained: list[nn.Parameter]) -> DistributedDataParallel:
    for parameter in trained:  # DDP's own first broadcast would send the frozen weights too.
        torch.distributed.broadcast(parameter.detach(), src=0)
    return DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True, **DDP_KEEP_OWN_BUFFERS)
