"""A Llama under tensor, context and pipeline parallelism and FSDP, in any combination."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.benchmarks.llm.model import Llama
from mlperf_train.benchmarks.llm.slices import local, place
from mlperf_train.benchmarks.llm.weights import StartingWeights
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.sharded import ShardedStepper
from mlperf_train.errors import InputError
from mlperf_train.parallel.gradient_sums import GradientSums
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.overlap import overlapped
from mlperf_train.parallel.pipeline import run_pipeline
from mlperf_train.parallel.schedule import Action
from mlperf_train.parallel.world import World


class MeshStepper(ShardedStepper):
    def __init__(self, benchmark: LlamaBenchmark[Any, Any], backend: Backend, world: World, mesh: Mesh) -> None:
        super().__init__(benchmark, backend, world)
        self._mesh, spec, layout = mesh, benchmark.spec, mesh.layout
        if layout_errors := benchmark.layout_errors(layout):
            raise InputError("; ".join(layout_errors))
        share, matmuls, shape = mesh.share, backend.kernels.matmuls, spec.shape
        if benchmark.settings.tp_comm_overlap:
            share = overlapped(share, shape.heads, shape.kv_heads, spec.length, matmuls.alignment, matmuls.traceable)
        own = layout.stages(shape.layers)[mesh.pipeline.index :: layout.pp]
        self.models = [spec.skeleton(backend.kernels, backend.compute_dtype, share, layers) for layers in own]
        self._compile(self.models)
        for model in self.models:
            self._shard(model)
        weights = StartingWeights(spec)
        for model in self.models:
            weights.load(model, backend.device, compact=mesh.shards is None)
        world.barrier()  # Ranks may load for very different times, and only the host's group waits that long.
        self._trained = [each for model in self.models for each in place(model) if each.parameter.requires_grad]
        # Of the ranks that hold the same values, the first answers for them.
        self._owned = [e for e in self._trained if mesh.copies.index == 0 and (e.split or mesh.share.tp.index == 0)]
        self.optimizer = backend.fused(benchmark.build_optimizer([each.parameter for each in self._trained]))  # type: ignore[misc]
        unsharded = self._trained if mesh.shards is None else []  # FSDP makes its own sums.
        self._sums = GradientSums((each.parameter, mesh.copies if each.split else mesh.stage) for each in unsharded)
        # A group's first call must include all its ranks.
        _sum([torch.zeros((), device=backend.device)], mesh.pipeline)

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        batches, layout = [self._backend.upload(batch) for batch in micro_batches], self._mesh.layout
        mean = StepMean(batches, self._benchmark.batching, self._world)
        summed_over = layout.dp * layout.cp if self._mesh.shards else 1  # FSDP divides by these ranks.
        row_losses = self._run(batches, scale=summed_over / mean.samples)
        gradients = {each.parameter: local(each.parameter.grad) for each in self._trained}  # type: ignore[arg-type]
        self._sums.wait()
        if self._mesh.shards is not None:
            _sum([gradients[each.parameter] for each in self._trained if not each.split], self._mesh.share.tp)
        # The norm of no tensors lies on the host, and copying it would wait for the device.
        owned = [gradients[each.parameter] for each in self._owned]
        owned_norm = torch.nn.utils.get_total_norm(owned) if owned else row_losses.new_zeros(())
        loss, squares = self._world.all_reduce(torch.stack([row_losses.sum(), owned_norm.to(row_losses).square()]))
        self.gradient_norm = squares.sqrt()
        if limit := self._benchmark.clip_norm:
            torch._foreach_mul_(list(gradients.values()), (limit / (self.gradient_norm + 1e-6)).clamp(max=1))
        self._set_rate(learning_rate)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._backend.mark_step()
        return mean.of(loss)

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> Tensor:
        held, layout = [self._backend.upload(batch) for batch in batches], self._mesh.layout
        row_losses = self._run(held, scale=None).to(self._backend.widest_float)
        for module in (module for model in self.models for module in model.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()
        counted = torch.cat([batch["real"] & self._benchmark.labelled(batch) for batch in held])
        total, rows = self._world.all_reduce(
            torch.stack([row_losses.where(counted, 0).sum(), counted.sum().to(row_losses)])
        )
        return total / (rows / (layout.world_size // layout.dp))  # Every rank of a replica has counted its rows.

    def _run(self, batches: Sequence[Batch], scale: float | Tensor | None) -> Tensor:
        """What this rank's tokens add to each row's loss; zeros unless it holds the last stage.

        Training has a `scale`, for the loss's gradient.
        """
        layout, backend, training = self._mesh.layout, self._backend, scale is not None
        row_losses = [torch.zeros(len(batch["tokens"]), device=backend.device) for batch in batches]
        in_flight: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        for model in self.models:
            if model.training != training:
                model.train(training)

        def compute(action: Action, received: Tensor | None) -> Tensor | None:
            model, index = self.models[action.stage // layout.pp], action.micro_batch
            if action.backward:
                assert scale is not None
                x, output = in_flight.pop((action.stage, index))
                self._before_backward(model, last=index == len(batches) - 1)
                (output * scale if model.is_last else output).backward(received)
                return None if x is None else x.grad
            x = None if received is None else received.requires_grad_(training)
            with backend.autocast():
                output, losses = model(batches[index]["tokens"], batches[index]["labels"], x)
            if training:
                in_flight[action.stage, index] = x, output
            if model.is_last:
                row_losses[index] = losses
            return output.detach()

        def new_buffer(index: int) -> Tensor:
            size = batches[index]["tokens"].numel() // (layout.tp * layout.cp), self._benchmark.spec.shape.hidden
            return torch.empty(size, dtype=backend.compute_dtype, device=backend.device)

        run_pipeline(self._mesh.pipeline, layout.chunks, len(batches), training, compute, new_buffer)
        return torch.cat(row_losses)

    def _shard(self, model: Llama) -> None:
        if self._mesh.shards is None:
            return
        dtype = self._backend.compute_dtype
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # A pipeline has many micro-batches, so there the weights are gathered only once in a step.
        for block in model.blocks:
            fully_shard(
                block, mesh=self._mesh.shards, mp_policy=policy, reshard_after_forward=self._mesh.layout.pp == 1
            )
        fully_shard(model, mesh=self._mesh.shards, mp_policy=policy, reshard_after_forward=False)
        for module in model.modules():
            if isinstance(module, FSDPModule) and not self._backend.averages:
                module.set_force_sum_reduction_for_comms(True)

    def _before_backward(self, model: Llama, last: bool) -> None:
        self._sums.last_pass = last
        if isinstance(model, FSDPModule):
            reduces = last or self._mesh.layout.pp == 1
            model.set_is_last_backward(reduces)
            model.set_reshard_after_backward(reduces)
            model.set_requires_gradient_sync(reduces)
            model.set_requires_all_reduce(last)  # Between HSDP's copies.

    def _whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        parts = defaultdict(list)
        for part in (part for each in self._owned for part in each.parts()):
            parts[part.name].append(part)
        for name, size in self._benchmark.spec.trained_shapes().items():
            whole = torch.zeros(size, device=self._backend.device)
            for part in parts[name]:
                whole[part.where] = part.destination
            yield name, self._world.all_reduce(whole)


def _sum(tensors: list[Tensor], axis: Axis) -> None:
    if axis.size > 1:
        for work in [dist.all_reduce(tensor, group=axis.group, async_op=True) for tensor in tensors]:
            work.wait()
