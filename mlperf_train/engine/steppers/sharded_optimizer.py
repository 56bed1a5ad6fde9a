"""SHARDING=optimizer: shard the fp32 weights and the optimizer's state, and keep whole copies to compute with.

A step casts each shard once, and all-gathers it beside the forward pass: in FP8 if torch's FP8 multiplies by it, and
otherwise in the compute precision. Gradients are reduce-scattered beside the backward pass. FSDP needs less memory,
but gathers twice for each micro-batch and never in FP8.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.engine.steppers.shard_gradients import ShardGradients
from mlperf_train.interface.splittable import Stage
from mlperf_train.ops.fp8 import E4M3, TorchMatmul, cast, scale_for
from mlperf_train.ops.matmuls import Matmul
from mlperf_train.ops.shard_optim import ShardAdamW
from mlperf_train.parallel import row_shards
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.row_shards import Wait
from mlperf_train.weights.slices import ParameterSlices


@dataclass
class _Weight:
    master: ParameterSlices  # This rank's rows, in fp32.
    whole: Tensor  # All ranks' rows, in the precision that the model computes with.
    matmul: Matmul | None
    replicas: Axis  # The other ranks with the same master.
    stage: Stage
    unreduced: Tensor | None = None  # A pipeline's own sum of the whole gradient, over the micro-batches so far.
    total: Tensor | None = None  # It replaces `unreduced` if the matmul itself adds to it.

    @property
    def fp8(self) -> TorchMatmul | None:
        return self.matmul if isinstance(self.matmul, TorchMatmul) else None


class _CastToFp8(nn.Module):
    """This is a module so that it gets compiled, into one kernel."""

    def forward(self, shard: Tensor, scale: Tensor) -> Tensor:
        return cast(shard, scale, E4M3)


class ShardedOptimizerStepper(MeshStepper):
    optimizer: ShardAdamW

    def _load(self) -> list[ParameterSlices]:
        self._axis, self._weights = self._mesh.optimizer_shards, list[_Weight]()  # They are in the order of use.
        in_a_block = sum(each.requires_grad for each in self.stages[0].blocks[0].parameters())
        self._gradients = ShardGradients(self._axis, self._reduction_dtype(self._backend.compute_dtype), in_a_block)
        self._gathers, self._cast = row_shards.Gathers(), _CastToFp8()
        self._finishing: Stage | None = None  # The stage whose last backward pass began most recently.
        for stage in self.stages:
            self._load_stage(stage)
        self._largest = self._find_largest()  # From now on the optimizer finds these.
        return [weight.master for weight in self._weights]

    def loaded(self, step: int) -> None:
        super().loaded(step)
        self._largest.copy_(self._find_largest())

    def _find_largest(self) -> Tensor:
        return torch.stack(torch._foreach_norm([weight.master.parameter.detach() for weight in self._weights], inf))

    def _build_optimizer(self, held: Iterable[ParameterSlices]) -> None:
        super()._build_optimizer(held)
        self.optimizer = ShardAdamW(self.optimizer)
        self._compile_passes([self._cast, *self.optimizer.passes])

    def _load_stage(self, stage: Stage) -> None:
        blocks, awaiting = stage.blocks, self._gathers.hook_that_awaits
        for module in stage.load_order():
            if module is blocks[0]:
                stage.register_forward_pre_hook(awaiting(len(self._weights)))
            stage.load(module.to_empty(device=self._backend.device), compact=True)
            trained, matmuls = {each for each in module.parameters() if each.requires_grad}, stage.matmuls()
            for each in stage.parameter_slices():
                if each.parameter in trained:
                    self._shard(each, matmuls.get(each.parameter), stage)
            if module in blocks:
                module.register_forward_pre_hook(awaiting(len(self._weights)))
        # A stage may use a later weight without calling its module, as a language model does with its head.
        blocks[-1].register_forward_hook(awaiting(len(self._weights)))

    def _shard(self, loaded: ParameterSlices, matmul: Matmul | None, stage: Stage) -> None:
        """Keep this rank's rows as the master, and turn the model's parameter into the copy that is computed with."""
        parameter, axis, dtype = loaded.parameter, self._axis, self._backend.compute_dtype
        all_rows = row_shards.padded(parameter.detach(), axis)
        own = all_rows.chunk(axis.size)[axis.index].clone()
        master = loaded._replace(parameter=nn.Parameter(own), first_row=axis.index * len(own))
        whole = torch.empty_like(all_rows, dtype=E4M3 if isinstance(matmul, TorchMatmul) else dtype)
        self._weights.append(weight := _Weight(master, whole, matmul, self._replicas_of(loaded), stage))
        if weight.fp8:
            weight.fp8.values, weight.fp8.scale = whole[: len(parameter)], own.new_ones(())
            parameter.data = own.new_full((), torch.nan, dtype=dtype).expand(parameter.shape)
        else:
            parameter.data = whole[: len(parameter)]
        if matmul and matmul.accumulates and self._mesh.layout.pp > 1:
            weight.total = own.new_zeros(parameter.shape)
        # The collector cannot see through this kind of hook, so a strong reference would keep every run's model.
        reduce = partial(ShardedOptimizerStepper._reduce, weakref.proxy(self), len(self._weights) - 1)
        parameter.register_post_accumulate_grad_hook(reduce)

    # Weights

    def _run_pipeline(self, batches: Sequence[Batch], loss_scale: float | Tensor | None) -> dict[int, list[Tensor]]:
        training = loss_scale is not None
        self._set_scales()
        self._gathers.restart([self._start_gather(weight, training) for weight in self._weights])
        for weight in self._weights:
            if weight.matmul:
                total = weight.total.zero_() if training and weight.total is not None else None
                weight.matmul.begin_step(len(batches), total)
        return super()._run_pipeline(batches, loss_scale)

    def _set_scales(self) -> None:
        if not any(weight.fp8 for weight in self._weights):
            return
        if self._axis.size > 1:
            dist.all_reduce(self._largest, dist.ReduceOp.MAX, self._axis.group)
        pairs = zip(self._weights, scale_for(self._largest, E4M3).unbind(), strict=True)
        kept, new = zip(*((weight.fp8.scale, scale) for weight, scale in pairs if weight.fp8), strict=True)
        torch._foreach_copy_(kept, new)

    @torch.no_grad()
    def _start_gather(self, weight: _Weight, training: bool) -> Wait:
        master, fp8 = weight.master.parameter.detach(), weight.fp8
        own = self._cast(master, fp8.scale) if fp8 else master.to(weight.whole.dtype)
        gathered = row_shards.start_gather(weight.whole, own, self._axis)

        def wait() -> None:
            gathered()
            if fp8 and fp8.values is not None and training:
                fp8.update_transpose(fp8.values)

        return wait

    def _update(self, gradients: dict[Tensor, Tensor], factor: Tensor) -> None:
        with torch.profiler.record_function("Optimizer.update"):
            largest = self.optimizer.update(gradients, factor)
        torch.stack([largest[weight.master.parameter] for weight in self._weights], out=self._largest)

    # Gradients

    def _before_backward(self, stage: Stage, last: bool) -> None:
        self._reduce_totals()
        self._last_pass, self._finishing = last, stage if last else None

    def _reduce(self, index: int, parameter: Tensor) -> None:
        weight, gradient, parameter.grad = self._weights[index], parameter.grad, None
        if weight.total is not None:
            if gradient is not None:
                weight.total.add_(gradient)
            return
        assert gradient is not None
        if weight.unreduced is not None:
            gradient, weight.unreduced = weight.unreduced.add_(gradient), None
        if self._mesh.layout.pp > 1 and not self._last_pass:  # A pipeline has too many micro-batches to reduce each.
            weight.unreduced = gradient.float()
        else:
            self._gradients.add(weight.master.parameter, gradient, weight.replicas, self._last_pass)

    def _reduce_totals(self) -> None:
        """Autograd does not report the gradients that matmuls add up, so they are reduced after their stage's."""
        for weight in self._weights:
            if weight.total is not None and weight.stage is self._finishing:
                self._gradients.add(weight.master.parameter, weight.total, weight.replicas, last=True)
        self._finishing = None

    def _finish_reduction(self) -> dict[Tensor, Tensor]:
        self._reduce_totals()
        return self._gradients.finish()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, torch.float32)))
