"""FSDP, which shards weights, gradients and optimizer state, beside any other parallelism."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.interface.splittable import Stage
from mlperf_train.weights.slices import ParameterSlices


class FsdpStepper(MeshStepper):
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        metrics = super().evaluate(batches)
        for module in self._sharded_modules():
            module.reshard()
        return metrics

    def _load(self) -> list[ParameterSlices]:
        mesh, layout = self._mesh.fsdp_mesh, self._mesh.layout
        self._averaged_over = layout.dp * layout.cp
        dtype = torch.float32 if self.stages[0].needs_fp32_weights else self._backend.compute_dtype
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for stage in self.stages:
            for block in stage.blocks:  # A pipeline has many micro-batches, so it gathers only once in a step.
                fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=layout.pp == 1)
            fully_shard(stage, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
            stage.materialize(self._backend.device, compact=False)
        if not self._backend.has_avg_reduce:
            for module in self._sharded_modules():
                module.set_force_sum_reduction_for_comms(True)
        return self._parameter_slices()

    def _before_backward(self, stage: Stage, last: bool) -> None:
        assert isinstance(stage, FSDPModule)
        reduces = last or self._mesh.layout.pp == 1
        stage.set_is_last_backward(reduces)
        stage.set_reshard_after_backward(reduces)
        stage.set_requires_gradient_sync(reduces)
        stage.set_requires_all_reduce(last)  # This is the all-reduce between HSDP's replicas.

    def _finish_reduction(self) -> dict[Tensor, Tensor]:
        """FSDP has reduced over its own ranks. The weights that TP replicates still need their sum over TP."""
        gradients = self._gradients_of_parameters()
        if (tp := self._mesh.model_shard.tp).size > 1:
            unsplit = [gradients[each.parameter] for each in self._trained if not each.split]
            for work in [dist.all_reduce(gradient, group=tp.group, async_op=True) for gradient in unsplit]:
                work.wait()
        return gradients

    def _sharded_modules(self) -> list[FSDPModule]:
        return [module for stage in self.stages for module in stage.modules() if isinstance(module, FSDPModule)]
