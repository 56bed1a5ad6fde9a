"""Tensor, context and pipeline parallelism, in any combination. Subclasses add ways to shard the replicas' state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.base import clip_factor
from mlperf_train.engine.steppers.held import Held, sliced
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.sharded import ShardedStepper
from mlperf_train.engine.steppers.statistics import Statistics
from mlperf_train.interface.splittable import Splittable, Stage
from mlperf_train.parallel.gradient_all_reduce import GradientAllReduce
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.pipeline import run_pipeline
from mlperf_train.parallel.schedule import Action
from mlperf_train.parallel.world import World
from mlperf_train.weights.slices import ParameterSlices, local


class MeshStepper(ShardedStepper):
    """Each data-parallel and context-parallel rank holds all weights of its part of the model, and their state."""

    _averaged_over = 1  # The number that the gradient reduction divides its sums by.

    def __init__(self, benchmark: Splittable[Any, Any], backend: Backend, world: World, mesh: Mesh) -> None:
        super().__init__(benchmark, backend, world)
        self._mesh, self.stages = mesh, benchmark.stages(mesh, backend)
        self._compile(self.stages)
        self._build_optimizer(self._load())
        self._statistics = Statistics(*self.stages)
        self._wait_for_loading()
        # Where several ranks hold the same values, only the first counts them in the norm and saves them.
        held = self._trained if mesh.weight_replicas.index == 0 else []
        self._owned = [each for each in held if each.split or mesh.model_shard.tp.index == 0]
        # A process group's first call must include all its ranks, which a pipeline's send does not.
        if mesh.pipeline.size > 1:
            dist.all_reduce(torch.zeros((), device=backend.device), group=mesh.pipeline.group)
        self._replayed_step = backend.capture_step(self._step) if benchmark.settings.cuda_graphs else self._step

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        batches = [self._backend.upload(batch) for batch in micro_batches]
        loss, self.gradient_norm = self._replayed_step(batches, self._rate(learning_rate))
        return loss

    def _step(self, batches: list[Batch], learning_rate: float | Tensor) -> list[Tensor]:
        """Return the loss and the gradient's norm."""
        mean = StepMean(batches, self._benchmark.batching, self._world)
        results = self._run_pipeline(batches, loss_scale=self._averaged_over / mean.samples)
        zero = torch.zeros((), device=self._backend.device)
        own_loss = torch.stack([zero, *(loss for loss, *_ in results.values())]).sum()
        gradients = self._finish_reduction()
        # torch returns the norm of an empty list on the host, and copying it would wait for the device.
        owned = [gradients[each.parameter] for each in self._owned if each.parameter in gradients]
        own_norm = self._norm(owned) if owned else zero
        loss, squares = self._world.all_reduce(torch.stack([own_loss, own_norm.to(own_loss).square()]))
        norm = squares.sqrt()
        self._set_rate(learning_rate)
        self._update(gradients, clip_factor(norm, self._benchmark.clip_norm))
        self._backend.mark_step()
        return [mean.of(loss), norm]

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        uploaded = [self._backend.upload(batch) for batch in batches]
        self._statistics.all_reduce(self._world)
        metric = self._benchmark.build_metric(self._backend)
        for index, (_, *outputs) in self._run_pipeline(uploaded, loss_scale=None).items():
            metric.update(outputs, uploaded[index]["real"])
        return metric.compute(self._world)

    def held(self) -> list[Held]:
        replicas, tp = self._mesh.weight_replicas, self._mesh.model_shard.tp
        unsplit = Axis(replicas.size * tp.size, replicas.index * tp.size + tp.index)
        return [sliced(each, replicas if each.split else unsplit) for each in self._trained]

    def loaded(self, step: int) -> None:
        # Our own optimizers keep a group's count with its first weight, which another pipeline layout changes.
        if set_updates := getattr(self.optimizer, "set_updates", None):
            set_updates(step)

    def _load(self) -> list[ParameterSlices]:
        """Load the starting weights, prepare the reduction of gradients, and return what the optimizer updates."""
        for stage in self.stages:
            stage.materialize(self._backend.device, compact=True)
        trained = [each for each in self._parameter_slices() if each.parameter.requires_grad]
        replicas = ((each.parameter, self._replicas_of(each)) for each in trained)
        self._gradient_all_reduce = GradientAllReduce(replicas, self._reduction_dtype(torch.float32))
        return trained

    def _before_backward(self, stage: Stage, last: bool) -> None:
        self._gradient_all_reduce.last_pass = last

    def _finish_reduction(self) -> dict[Tensor, Tensor]:
        """Return this rank's part of the global batch's gradient, for each parameter of the optimizer."""
        self._gradient_all_reduce.wait()
        return self._gradients_of_parameters()

    def _gradients_of_parameters(self) -> dict[Tensor, Tensor]:
        parameters = (each.parameter for each in self._trained)
        return {parameter: local(parameter.grad) for parameter in parameters if parameter.grad is not None}

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def _update(self, gradients: dict[Tensor, Tensor], factor: Tensor) -> None:
        torch._foreach_mul_(list(gradients.values()), factor)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _parameter_slices(self) -> list[ParameterSlices]:
        return [each for stage in self.stages for each in stage.parameter_slices()]

    def _replicas_of(self, held: ParameterSlices) -> Axis:
        return self._mesh.weight_replicas if held.split else self._mesh.unsplit_replicas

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

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        parts = defaultdict(list)
        for part in (part for each in self._owned for part in each.parts()):
            parts[part.name].append(part)
        for name, size in self._benchmark.trained_shapes().items():
            whole = torch.zeros(size, device=self._backend.device)
            for part in parts[name]:
                whole[part.where] = part.destination
            yield name, self._world.all_reduce(whole)
