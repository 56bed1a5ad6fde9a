"""Data parallelism and gradient accumulation in plain torch."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.held import Held, replicated
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.statistics import Statistics
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.metric import Metric
from mlperf_train.interface.splittable import Stage
from mlperf_train.parallel.compat import DDP_KEEP_OWN_BUFFERS
from mlperf_train.parallel.gradient_all_reduce import GradientAllReduce
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.world import World
from mlperf_train.weights.slices import trained_tensors


class DataParallelStepper(Stepper):
    def __init__(self, benchmark: Benchmark, backend: Backend, world: World) -> None:
        super().__init__(benchmark, backend, world)
        self.model = benchmark.build_model(backend)
        self._wait_for_loading()
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._statistics = Statistics(self.model)
        self._compile([self.model])
        self._replicate()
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
        divisor = mean.samples / (1 if self._bf16_sums else benchmark.batching.replicas)  # DDP divides by the replicas.
        losses: list[Tensor] = []
        for batch in self._statistics.averaged_over(micro_batches):
            last = len(losses) == len(micro_batches) - 1
            if self._bf16_sums:
                self._bf16_sums.last_pass = last
            with nullcontext() if last or self._replicated is None else self._replicated.no_sync():
                with backend.autocast():
                    loss = benchmark.loss(self._replicated or self.model, batch)
                (loss / divisor).backward()
            losses.append(loss.detach())
            backend.mark_step()
        if self._bf16_sums:
            self._bf16_sums.wait()
        results = [mean.of(self._world.all_reduce(torch.stack(losses).sum()))]
        if benchmark.clip_norm:
            results.append(nn.utils.clip_grad_norm_(self._parameters, benchmark.clip_norm))
        self._set_rate(learning_rate)
        self.optimizer.step()
        self.optimizer.zero_grad()
        backend.mark_step()
        return results

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        return self.collect(batches).compute(self._world)

    @torch.no_grad()
    def collect(self, batches: Iterator[Batch]) -> Metric:
        """Evaluate this rank's batches, and return the metric before it is computed."""
        self.model.eval()
        self._statistics.all_reduce(self._world)
        return self._collect_metric(self.model, batches)

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self.model, Stage):  # These are the names that the sharded steppers use.
            return trained_tensors(self.model.parameter_slices())
        return ((name, each.detach()) for name, each in self.model.named_parameters() if each.requires_grad)

    def save(self, folder: Path) -> None:
        if self._world.rank == 0:
            self._benchmark.save(self.model, folder)

    def held(self) -> list[Held]:
        return replicated(self.model, Axis(self._world.size, self._world.rank))

    def models(self) -> list[nn.Module]:
        return [self.model]

    def _changed_by_warm_up(self) -> list[Tensor]:
        # A user's model may change a frozen weight, as for a moving average. Restoring `.data` counts as no change.
        of_user = () if self._benchmark.settings.facts.is_built_in else self.model.parameters()
        return [*self._parameters, *self.model.buffers(), *(each.data for each in of_user if not each.requires_grad)]

    def _replicate(self) -> None:
        self._replicated: DistributedDataParallel | None = None
        self._bf16_sums: GradientAllReduce | None = None
        if self._world.size == 1:
            return
        for parameter in self._parameters:  # DDP's own first broadcast would send the frozen weights too.
            torch.distributed.broadcast(parameter.detach(), src=0)
        if (dtype := self._reduction_dtype(torch.float32)) == torch.float32:
            options: dict = {"init_sync": False, "gradient_as_bucket_view": True} | DDP_KEEP_OWN_BUFFERS
            options["find_unused_parameters"] = not self._benchmark.uses_every_weight
            self._replicated = DistributedDataParallel(self.model, **options)
        else:  # DDP's hook for bf16 needs NCCL, and finishes in callbacks on other streams.
            everyone = Axis(self._world.size, self._world.rank)
            self._bf16_sums = GradientAllReduce(((parameter, everyone) for parameter in self._parameters), dtype)
