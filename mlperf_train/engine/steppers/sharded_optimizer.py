"""SHARDING=optimizer: shard the fp32 weights and the optimizer's state, and keep whole copies to compute with.

A step casts each shard once, and all-gathers it beside the forward pass: in FP8 if torch's FP8 multiplies by it, and
otherwise in the compute precision. Gradients are reduce-scattered beside the backward pass. FSDP needs less memory,
but gathers twice for each micro-batch and never in FP8.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.mesh import MeshStepper
from mlperf_train.interface.splittable import Stage
from mlperf_train.ops.fp8 import E4M3, TorchMatmul, cast, scale_for
from mlperf_train.ops.matmuls import Matmul
from mlperf_train.parallel import row_shards
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.row_shards import Wait
from mlperf_train.weights.slices import ParameterSlices

# A compiled block yields all its gradients at once. They stay in flight during the next block's backward pass.
_GRADIENTS_IN_FLIGHT = 6


@dataclass
class _Weight:
    master: ParameterSlices  # This rank's rows, in fp32.
    whole: Tensor  # All ranks' rows, in the precision that the model computes with.
    fp8: TorchMatmul | None
    replicas: Axis  # The other ranks with the same master.
    unreduced: Tensor | None = None  # A pipeline's own sum of the whole gradient, over the micro-batches so far.
    gradient: Tensor | None = None  # The master's gradient, over the micro-batches so far.


class _CastToFp8(nn.Module):
    """This is a module so that it gets compiled, into one kernel."""

    def forward(self, shard: Tensor, scale: Tensor) -> Tensor:
        return cast(shard, scale, E4M3)


class ShardedOptimizerStepper(MeshStepper):
    def _load(self) -> list[ParameterSlices]:
        self._axis, self._dtype = self._mesh.optimizer_shards, self._reduction_dtype(self._backend.compute_dtype)
        self._weights: list[_Weight] = []  # In the order of use.
        self._gathering: deque[tuple[_Weight, Wait]] = deque()
        self._scattering: deque[tuple[_Weight, Tensor, Wait, bool]] = deque()
        self._summing: list[Wait] = []
        self._cast = _CastToFp8()
        if self._backend.compiles:
            self._backend.compile(self._cast, one_shape=True)
        for stage in self.stages:
            self._load_stage(stage)
        return [weight.master for weight in self._weights]

    def _load_stage(self, stage: Stage) -> None:
        blocks = stage.blocks
        for module in stage.load_order():
            if module is blocks[0]:
                stage.register_forward_pre_hook(self._hook_that_awaits_weights())
            stage.load(module.to_empty(device=self._backend.device), compact=True)
            trained, matmuls = {each for each in module.parameters() if each.requires_grad}, stage.matmuls()
            for each in stage.parameter_slices():
                if each.parameter in trained:
                    self._shard(each, matmuls.get(each.parameter))
            if module in blocks:
                module.register_forward_pre_hook(self._hook_that_awaits_weights())
        # A stage may use a later weight without calling its module, as a language model does with its head.
        blocks[-1].register_forward_hook(self._hook_that_awaits_weights())

    def _shard(self, loaded: ParameterSlices, matmul: Matmul | None) -> None:
        """Keep this rank's rows as the master, and turn the model's parameter into the copy that is computed with."""
        parameter, axis, dtype = loaded.parameter, self._axis, self._backend.compute_dtype
        all_rows = row_shards.padded(parameter.detach(), axis)
        own = all_rows.chunk(axis.size)[axis.index].clone()
        master = loaded._replace(parameter=nn.Parameter(own), first_row=axis.index * len(own))
        fp8 = matmul if isinstance(matmul, TorchMatmul) else None
        whole = torch.empty_like(all_rows, dtype=E4M3 if fp8 else dtype)
        if fp8:
            fp8.values, fp8.scale = whole[: len(parameter)], own.new_ones(())
            parameter.data = own.new_full((), torch.nan, dtype=dtype).expand(parameter.shape)
        else:
            parameter.data = whole[: len(parameter)]
        self._weights.append(_Weight(master, whole, fp8, self._replicas_of(loaded)))
        # The collector cannot see through this kind of hook, so a strong reference would keep every run's model.
        reduce = partial(ShardedOptimizerStepper._reduce, weakref.proxy(self), self._weights[-1])
        parameter.register_post_accumulate_grad_hook(reduce)

    # Weights

    def _run_pipeline(self, batches: Sequence[Batch], loss_scale: float | Tensor | None) -> dict[int, list[Tensor]]:
        self._training = loss_scale is not None
        self._start_gathering()
        return super()._run_pipeline(batches, loss_scale)

    @torch.no_grad()
    def _start_gathering(self) -> None:
        if in_fp8 := [weight for weight in self._weights if weight.fp8]:
            largest = torch.stack(torch._foreach_norm([weight.master.parameter for weight in in_fp8], inf))
            if self._axis.size > 1:
                dist.all_reduce(largest, dist.ReduceOp.MAX, self._axis.group)
            scales: list[Any] = [weight.fp8.scale for weight in in_fp8 if weight.fp8]
            torch._foreach_copy_(scales, scale_for(largest, E4M3).unbind())
        for weight in self._weights:
            master = weight.master.parameter.detach()
            own = self._cast(master, weight.fp8.scale) if weight.fp8 else master.to(weight.whole.dtype)
            self._gathering.append((weight, row_shards.start_gather(weight.whole, own, self._axis)))

    def _hook_that_awaits_weights(self) -> Any:
        """Return a module hook that waits for all weights that have been loaded so far."""
        # The compiler may keep a block after the run, and its hook must not keep the stepper's CUDA graph.
        needed, stepper = len(self._weights), weakref.proxy(self)
        return torch.compiler.disable(lambda *_: stepper._await_weights(needed))

    def _await_weights(self, count: int) -> None:
        while len(self._weights) - len(self._gathering) < count:
            weight, wait = self._gathering.popleft()
            wait()
            if weight.fp8 and weight.fp8.values is not None and self._training:
                weight.fp8.update_transpose(weight.fp8.values)

    # Gradients

    def _before_backward(self, stage: Stage, last: bool) -> None:
        self._last_pass = last

    def _reduce(self, weight: _Weight, parameter: Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if weight.unreduced is not None:
            gradient, weight.unreduced = weight.unreduced.add_(gradient), None
        if self._mesh.layout.pp > 1 and not self._last_pass:  # A pipeline has too many micro-batches to reduce each.
            weight.unreduced = gradient.float()
            return
        shard, wait = row_shards.start_reduce_scatter(gradient.to(self._dtype), self._axis)
        self._scattering.append((weight, shard, wait, self._last_pass))
        if len(self._scattering) > (_GRADIENTS_IN_FLIGHT if self._axis.size > 1 else 0):
            self._receive_oldest()

    def _receive_oldest(self) -> None:
        weight, shard, wait, last = self._scattering.popleft()
        wait()
        weight.gradient = shard if weight.gradient is None else weight.gradient.float().add_(shard)
        if last and weight.replicas.size > 1:
            weight.gradient = weight.gradient.to(self._dtype)
            self._summing.append(row_shards.start_all_reduce(weight.gradient, weight.replicas))

    def _finish_reduction(self) -> None:
        while self._scattering:
            self._receive_oldest()
        while self._summing:
            self._summing.pop(0)()
        for weight in self._weights:
            assert weight.gradient is not None
            weight.master.parameter.grad, weight.gradient = weight.gradient.float(), None
