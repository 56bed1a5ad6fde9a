"""A Llama under DeepSpeed's ZeRO-1, 2 or 3."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.backends.deepspeed import LARGEST_BUCKET, import_deepspeed
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.benchmarks.llm.slices import place
from mlperf_train.benchmarks.llm.weights import StartingWeights, trained_tensors
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.sharded import ShardedStepper
from mlperf_train.parallel.world import World


class DeepSpeedStepper(ShardedStepper):
    def __init__(self, benchmark: LlamaBenchmark[Any, Any], backend: Backend, world: World, stage: int) -> None:
        super().__init__(benchmark, backend, world)
        self._deepspeed = import_deepspeed(backend.name, backend.collectives, world.placement)
        # Older ZeRO-3, Intel's too, empties a frozen weight after recomputing, and gathers it again for its backward.
        backend.kernels.matmuls.checks_recomputed_shapes = stage < 3
        self.model = benchmark.spec.skeleton(backend.kernels, backend.compute_dtype).to(backend.compute_dtype)
        # Before ZeRO-3 takes the parameters' shapes away.
        self._trained = [each for each in place(self.model) if each.parameter.requires_grad]
        self.optimizer = backend.fused(benchmark.build_optimizer([each.parameter for each in self._trained]))  # type: ignore[misc]
        config = self._config(stage)
        with redirect_stdout(sys.stderr):  # Standard output is for results.
            self._load(config if stage == 3 else None)
            self._engine = self._deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)[0]
        if stage < 3:  # ZeRO-3's hooks inside a block would break its graph.
            self._compile([self.model])

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        self._engine.train()
        self._set_rate(learning_rate)
        micro_batches = [self._backend.upload(batch) for batch in micro_batches]
        mean = StepMean(micro_batches, self._benchmark.batching, self._world)
        per_replica = mean.samples / self._benchmark.batching.replicas  # DeepSpeed divides by the replicas.
        losses = []
        for index, batch in enumerate(micro_batches, start=1):
            self._engine.set_gradient_accumulation_boundary(index == len(micro_batches))
            with self._backend.autocast():
                loss = self._benchmark.loss(self._engine, batch)
            self._engine.backward(loss / per_replica)
            losses.append(loss.detach())
            self._backend.mark_step()
        self._engine.step()
        self._backend.mark_step()
        self.gradient_norm = torch.as_tensor(self._engine.get_global_grad_norm())
        return mean.of(self._world.all_reduce(torch.stack(losses).sum()))

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> Tensor:
        self._engine.eval()
        return self._metric(self._engine, batches)

    def _config(self, stage: int) -> dict[str, Any]:
        bucket = min(LARGEST_BUCKET, sum(each.parameter.numel() for each in self._trained))
        zero = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        return {
            "train_micro_batch_size_per_gpu": self._benchmark.batching.micro,
            "gradient_accumulation_steps": 1,  # We mark each step's end ourselves, since warm-up steps are shorter.
            "gradient_clipping": self._benchmark.clip_norm or 0,
            "bf16": {"enabled": self._backend.compute_dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | self._backend.zero_options,
            "steps_per_print": 10**9,
        }

    def _load(self, partitioning: dict[str, Any] | None) -> None:
        """A block at a time, so that ZeRO-3 can share each out before the next exists."""
        spec, model = self._benchmark.spec, self.model
        weights, placed = StartingWeights(spec), {each.parameter: each for each in spec.place(model)}
        for module in filter(None, (model.embedding, *model.blocks, model.norm, model.head)):
            for parameter in module.parameters():  # In place, since the optimizer already knows it.
                values = torch.empty_like(parameter, device=self._backend.device)
                torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
            weights.fill(placed[parameter] for parameter in module.parameters())
            self._world.barrier()  # Ranks may load for very different times, and only the host's group waits that long.
            if partitioning:
                self._deepspeed.zero.Init(module=module, config_dict_or_path=partitioning)
            self._backend.mark_step()  # Or a lazy device would hold every whole block until the first step.

    def _whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for each in self._trained:
            with self._deepspeed.zero.GatheredParameters(each.parameter):
                tensors = [(name, tensor.to(torch.float32, copy=True)) for name, tensor in trained_tensors([each])]
            yield from tensors
