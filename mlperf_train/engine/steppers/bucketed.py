"""SHARDING=optimizer for a data-parallel model that trains with LAMB or AdamW.

Each compiled region's matrices form one bucket, the other matrices another, and all vectors a third. A bucket is
all-gathered beside the forward pass, matrices in the compute precision, and reduce-scattered beside the backward pass.
"""

import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.base import Stepper, clip_factor
from mlperf_train.engine.steppers.held import Held, rows_of
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.shard_gradients import ShardGradients
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.ops.shard_optim import ShardAdamW, ShardLamb
from mlperf_train.parallel import row_shards
from mlperf_train.parallel.buckets import Bucket
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World


@dataclass
class _Weights:
    parameters: list[nn.Parameter]
    bucket: Bucket
    master: Tensor  # This rank's rows, in fp32.
    whole: Tensor  # All ranks' rows. The parameters are views of it.
    ready: int = 0  # How many of the parameters have their gradient in this backward pass.


class BucketedStepper(Stepper):
    optimizer: ShardLamb | ShardAdamW

    def __init__(self, benchmark: Benchmark, backend: Backend, world: World, mesh: Mesh) -> None:
        super().__init__(benchmark, backend, world)
        self.model = benchmark.build_model(backend)
        self._axis, self._copies = mesh.optimizer_shards, mesh.weight_replicas
        self._wait_for_loading()
        self._gradients = ShardGradients(self._axis, self._reduction_dtype(backend.compute_dtype), in_flight=1)
        self._gathers, self._weights = row_shards.Gathers(), list[_Weights]()  # They are in the order of use.
        parameters = [each for each in self.model.parameters() if each.requires_grad]
        self._shard_model(parameters)
        self._shard_optimizer(benchmark.build_optimizer(parameters))
        self._compile([self.model])
        self._compile_passes(self.optimizer.passes)
        self._replayed_step = backend.capture_step(self._step) if benchmark.settings.cuda_graphs else self._step

    @abstractmethod
    def _shard_optimizer(self, reference: torch.optim.Optimizer) -> None:
        """Set `optimizer` to the equivalent of `reference` for this rank's rows."""

    @abstractmethod
    def _update(self, gradients: dict[Tensor, Tensor], factor: Tensor) -> None: ...

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        if not self.model.training:
            self.model.train()
        batches = [self._backend.upload(batch) for batch in micro_batches]
        loss, self.gradient_norm = self._replayed_step(batches, self._rate(learning_rate))
        return loss

    def _step(self, batches: list[Batch], learning_rate: float | Tensor) -> list[Tensor]:
        """Return the loss and the gradient's norm."""
        mean, losses = StepMean(batches, self._benchmark.batching, self._world), list[Tensor]()
        self._start_gathering()
        for number, batch in enumerate(batches, start=1):
            self._last_pass = number == len(batches)
            with self._backend.autocast():
                loss = self._benchmark.loss(self.model, batch)
            (loss / mean.samples).backward()
            losses.append(loss.detach())
        gradients = self._gradients.finish()
        own_squares = torch.stack(torch._foreach_norm(list(gradients.values()), 2, torch.float32)).square().sum()
        loss, squares = self._world.all_reduce(torch.stack([torch.stack(losses).sum(), own_squares]))
        norm = (squares / self._copies.size).sqrt()
        self._set_rate(learning_rate)
        with torch.profiler.record_function("Optimizer.update"):
            self._update(gradients, clip_factor(norm, self._benchmark.clip_norm))
        return [mean.of(loss), norm]

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        self._start_gathering()
        self._gathers.await_first(len(self._weights))
        return self._evaluate_whole_model(self.model.eval(), batches)

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        with self._in_fp32():
            yield from ((name, each.detach()) for name, each in self.model.named_parameters() if each.requires_grad)

    def save(self, folder: Path) -> None:
        with self._in_fp32():
            if self._world.rank == 0:
                self._benchmark.save(self.model, folder)

    def held(self) -> list[Held]:
        """A bucket's rows are the same on any number of ranks, but for the padding at its end."""
        names, held = {parameter: name for name, parameter in self.model.named_parameters()}, []
        for weights in self._weights:
            rows = sum(-(-each.numel() // weights.master.shape[1]) for each in weights.parameters)
            name, first = f"bucket of {names[weights.parameters[0]]}", weights.bucket.own_rows.start
            held.append(rows_of(name, weights.master, first, max(0, rows - first), self._copies))
        return held

    def models(self) -> list[nn.Module]:
        return [self.model]

    @contextmanager
    def _in_fp32(self) -> Iterator[None]:
        for weights in self._weights:
            whole = torch.empty_like(weights.whole, dtype=torch.float32)
            row_shards.start_gather(whole, weights.master, self._axis)()
            _point_at(weights, whole)
        try:
            yield
        finally:
            for weights in self._weights:
                _point_at(weights, weights.whole)

    def _shard_model(self, parameters: list[nn.Parameter]) -> None:
        dtype, regions = self._backend.compute_dtype, self._benchmark.compile_regions(self.model)
        in_regions = {each for region in regions for each in region.parameters()}
        self._shard([each for each in parameters if each.ndim <= 1], torch.float32)
        self._shard([each for each in parameters if each.ndim > 1 and each not in in_regions], dtype)
        self.model.register_forward_pre_hook(self._gathers.hook_that_awaits(len(self._weights)))
        for region in regions:
            if matrices := [each for each in region.parameters() if each.ndim > 1 and each.requires_grad]:
                self._shard(matrices, dtype)
                region.register_forward_pre_hook(self._gathers.hook_that_awaits(len(self._weights)))

    def _shard(self, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        bucket = Bucket(parameters, self._axis)
        packed = bucket.pack([each.detach() for each in parameters])
        self._weights.append(weights := _Weights(parameters, bucket, packed[bucket.own_rows].clone(), packed.to(dtype)))
        _point_at(weights, weights.whole)
        # The collector cannot see through this kind of hook, so a strong reference would keep every run's model.
        reduce = partial(BucketedStepper._reduce, weakref.proxy(self), len(self._weights) - 1)
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(reduce)

    def _start_gathering(self) -> None:
        self._gathers.restart(
            [
                row_shards.start_gather(each.whole, each.master.to(each.whole.dtype), self._axis)
                for each in self._weights
            ]
        )

    def _reduce(self, index: int, _: Tensor) -> None:
        weights = self._weights[index]
        weights.ready = (weights.ready + 1) % len(weights.parameters)
        if not weights.ready:
            packed = weights.bucket.pack([each.grad for each in weights.parameters])  # type: ignore[misc]
            for parameter in weights.parameters:
                parameter.grad = None
            self._gradients.add(weights.master, packed, self._copies, self._last_pass)


class ShardedLambStepper(BucketedStepper):
    optimizer: ShardLamb

    def _shard_optimizer(self, reference: torch.optim.Optimizer) -> None:
        vectors, *matrices = self._weights
        *firsts, count = accumulate((len(each.parameters) for each in matrices), initial=0)
        owners = torch.cat([each.bucket.owners() + first for each, first in zip(matrices, firsts, strict=True)])
        masters = [each.master for each in matrices]
        self.optimizer = ShardLamb(reference, masters, vectors.master, owners.to(self._backend.device), count)

    def _update(self, gradients: dict[Tensor, Tensor], factor: Tensor) -> None:
        # Summing over all ranks gives every copy of a shard the same trust ratio, to the last bit.
        self.optimizer.update(gradients, factor, self._world.all_reduce)


class ShardedAdamWStepper(BucketedStepper):
    optimizer: ShardAdamW

    def _shard_optimizer(self, reference: torch.optim.Optimizer) -> None:
        """A group may hold the vectors, the matrices or both, since no bucket mixes them."""
        for group in reference.param_groups:
            members = set(group["params"])
            group["params"] = [each.master for each in self._weights if each.parameters[0] in members]
        self.optimizer = ShardAdamW(reference)

    def _update(self, gradients: dict[Tensor, Tensor], factor: Tensor) -> None:
        self.optimizer.update(gradients, factor)


def _point_at(weights: _Weights, packed: Tensor) -> None:
    for parameter, view in zip(weights.parameters, weights.bucket.views(packed), strict=True):
        parameter.data = view
