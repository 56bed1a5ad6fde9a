"""Tensor, context and pipeline parallelism and FSDP, in any combination."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.sharded import ShardedStepper
from mlperf_train.interface.splittable import Splittable, Stage
from mlperf_train.parallel.gradient_all_reduce import GradientAllReduce
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.pipeline import run_pipeline
from mlperf_train.parallel.schedule import Action
from mlperf_train.parallel.world import World
from mlperf_train.weights.slices import local


class MeshStepper(ShardedStepper):
    def __init__(self, benchmark: Splittable[Any, Any], backend: Backend, world: World, mesh: Mesh) -> None:
        super().__init__(benchmark, backend, world)
        self._mesh, self.stages = mesh, benchmark.stages(mesh, backend)
        self._compile(self.stages)
        for stage in self.stages:
            self._apply_fsdp(stage)
        for stage in self.stages:
            stage.materialize(backend.device, compact=mesh.fsdp_mesh is None)
        self._wait_for_loading()
        self._build_optimizer(self.stages)
        # Where several ranks hold the same values, only the first counts them in the norm and saves them.
        held = self._trained if mesh.weight_replicas.index == 0 else []
        self._owned = [each for each in held if each.split or mesh.model_shard.tp.index == 0]
        unsharded = self._trained if mesh.fsdp_mesh is None else []  # FSDP reduces its own gradients.
        self._gradient_all_reduce = GradientAllReduce(
            (each.parameter, mesh.weight_replicas if each.split else mesh.stage) for each in unsharded
        )
        # A process group's first call must include all its ranks, which a pipeline's send does not.
        _all_reduce([torch.zeros((), device=backend.device)], mesh.pipeline)

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        batches, layout = [self._backend.upload(batch) for batch in micro_batches], self._mesh.layout
        mean = StepMean(batches, self._benchmark.batching, self._world)
        averaged_over = layout.dp * layout.cp if self._mesh.fsdp_mesh else 1  # FSDP divides by these ranks.
        results = self._run_pipeline(batches, loss_scale=averaged_over / mean.samples)
        zero = torch.zeros((), device=self._backend.device)
        own_loss = torch.stack([zero, *(loss for loss, *_ in results.values())]).sum()
        gradients = {each.parameter: local(each.parameter.grad) for each in self._trained}  # type: ignore[arg-type]
        self._gradient_all_reduce.wait()
        if self._mesh.fsdp_mesh is not None:
            replicated_by_tp = [gradients[each.parameter] for each in self._trained if not each.split]
            _all_reduce(replicated_by_tp, self._mesh.model_shard.tp)
        # torch returns the norm of an empty list on the host, and copying it would wait for the device.
        owned = [gradients[each.parameter] for each in self._owned]
        own_norm = torch.nn.utils.get_total_norm(owned) if owned else zero
        loss, squares = self._world.all_reduce(torch.stack([own_loss, own_norm.to(own_loss).square()]))
        self.gradient_norm = squares.sqrt()
        if limit := self._benchmark.clip_norm:
            torch._foreach_mul_(list(gradients.values()), (limit / (self.gradient_norm + 1e-6)).clamp(max=1))
        self._set_rate(learning_rate)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._backend.mark_step()
        return mean.of(loss)

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        uploaded = [self._backend.upload(batch) for batch in batches]
        metric = self._benchmark.build_metric(self._backend)
        for index, (_, *outputs) in self._run_pipeline(uploaded, loss_scale=None).items():
            metric.update(outputs, uploaded[index]["real"])
        for module in (module for stage in self.stages for module in stage.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()
        return metric.compute(self._world)

    def _run_pipeline(self, batches: Sequence[Batch], loss_scale: float | Tensor | None) -> dict[int, list[Tensor]]:
        """Return the last stage's detached outputs by micro-batch. Ranks without that stage return none.

        The backward passes run only if there is a `loss_scale`.
        """
        layout, backend, training = self._mesh.layout, self._backend, loss_scale is not None
        results: dict[int, list[Tensor]] = {}
        in_flight: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        for stage in self.stages:
            if stage.training != training:
                stage.train(training)

        def compute(action: Action, received: Tensor | None) -> Tensor | None:
            stage, index = self.stages[action.stage // layout.pp], action.micro_batch
            if action.backward:
                assert loss_scale is not None
                x, output = in_flight.pop((action.stage, index))
                self._before_backward(stage, last=index == len(batches) - 1)
                (output * loss_scale if stage.is_last else output).backward(received)
                return None if x is None else x.grad
            x = None if received is None else received.requires_grad_(training)
            with backend.autocast():
                output, *metric_inputs = stage(batches[index], x)
            if training:
                in_flight[action.stage, index] = x, output
            if stage.is_last:
                results[index] = [output.detach(), *metric_inputs]
            return output.detach()

        def new_buffer(index: int) -> Tensor:
            shape = self.stages[0].input_shape(batches[index])
            return torch.empty(shape, dtype=backend.compute_dtype, device=backend.device)

        run_pipeline(self._mesh.pipeline, layout.chunks, len(batches), training, compute, new_buffer)
        return results

    def _apply_fsdp(self, stage: Stage) -> None:
        shards = self._mesh.fsdp_mesh
        if shards is None:
            return
        policy = MixedPrecisionPolicy(self._backend.compute_dtype, torch.float32, cast_forward_inputs=False)
        # A pipeline has many micro-batches, so it gathers the weights only once in a step.
        for block in stage.blocks:
            fully_shard(block, mesh=shards, mp_policy=policy, reshard_after_forward=self._mesh.layout.pp == 1)
        fully_shard(stage, mesh=shards, mp_policy=policy, reshard_after_forward=False)
        for module in stage.modules():
            if isinstance(module, FSDPModule) and not self._backend.has_avg_reduce:
                module.set_force_sum_reduction_for_comms(True)

    def _before_backward(self, stage: Stage, last: bool) -> None:
        self._gradient_all_reduce.last_pass = last
        if isinstance(stage, FSDPModule):
            reduces = last or self._mesh.layout.pp == 1
            stage.set_is_last_backward(reduces)
            stage.set_reshard_after_backward(reduces)
            stage.set_requires_gradient_sync(reduces)
            stage.set_requires_all_reduce(last)  # This is the all-reduce between HSDP's replicas.

    def _whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        parts = defaultdict(list)
        for part in (part for each in self._owned for part in each.parts()):
            parts[part.name].append(part)
        for name, size in self._benchmark.trained_shapes().items():
            whole = torch.zeros(size, device=self._backend.device)
            for part in parts[name]:
                whole[part.where] = part.destination
            yield name, self._world.all_reduce(whole)


def _all_reduce(tensors: list[Tensor], axis: Axis) -> None:
    if axis.size > 1:
        for work in [dist.all_reduce(tensor, group=axis.group, async_op=True) for tensor in tensors]:
            work.wait()
