"""Data parallelism under DeepSpeed's ZeRO-1, 2 or 3."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.backends.deepspeed import LARGEST_BUCKET, import_deepspeed
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.held import Held, whole
from mlperf_train.engine.steppers.mean import StepMean
from mlperf_train.engine.steppers.sharded import ShardedStepper
from mlperf_train.engine.steppers.statistics import Statistics
from mlperf_train.interface.splittable import Splittable
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World
from mlperf_train.weights.slices import trained_tensors


class DeepSpeedStepper(ShardedStepper):
    def __init__(self, benchmark: Splittable[Any, Any], backend: Backend, world: World, mesh: Mesh) -> None:
        super().__init__(benchmark, backend, world)
        self._zero_stage = zero_stage = mesh.layout.zero_stage
        self._deepspeed = import_deepspeed(backend.name, backend.collectives, world.placement)
        # Older ZeRO-3, Intel's too, frees a frozen weight after recomputation and gathers it again for backward.
        backend.kernels.matmuls.checks_recomputed_shapes = zero_stage < 3
        self.stages = benchmark.stages(mesh, backend)
        self._dtype = torch.float32 if self.stages[0].needs_fp32_weights else backend.compute_dtype
        self.model = self.stages[0].to(self._dtype)
        self._build_optimizer(self.model.parameter_slices())  # ZeRO-3 will remove the shapes that this needs.
        config = self._config(zero_stage)
        with redirect_stdout(sys.stderr):  # Standard output is for results.
            self._load(config if zero_stage == 3 else None)
            self._engine = self._deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)[0]
        self.optimizer = self._engine.optimizer.optimizer  # ZeRO replaces an Adagrad with a new one.
        self._statistics = Statistics(self.model)
        if zero_stage < 3:  # ZeRO-3's hooks inside a block would break its graph.
            self._compile([self.model])

    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        self._engine.train()
        self._set_rate(self._rate(learning_rate))
        micro_batches = [self._backend.upload(batch) for batch in micro_batches]
        mean = StepMean(micro_batches, self._benchmark.batching, self._world)
        per_replica = mean.samples / self._benchmark.batching.replicas  # DeepSpeed divides by the replicas.
        losses = []
        for index, batch in enumerate(self._statistics.averaged_over(micro_batches), start=1):
            self._engine.set_gradient_accumulation_boundary(index == len(micro_batches))
            with self._backend.autocast():
                loss = self._benchmark.loss(self._engine, batch)
            self._engine.backward(loss / per_replica)
            losses.append(loss.detach())
            self._backend.mark_step()
        self._engine.step()
        self._backend.mark_step()
        if self._benchmark.clip_norm:
            self.gradient_norm = torch.as_tensor(self._engine.get_global_grad_norm())
        return mean.of(self._world.all_reduce(torch.stack(losses).sum()))

    @torch.no_grad()
    def evaluate(self, batches: Iterator[Batch]) -> dict[str, float]:
        self._engine.eval()
        self._statistics.all_reduce(self._world)
        return self._evaluate_whole_model(self._engine, batches)

    def held(self) -> list[Held]:
        """These are DeepSpeed's flat fp32 partitions. Its own checkpoints block training, and load by unpickling."""
        if self._zero_stage == 3:
            partitions = self._engine.optimizer.fp32_partitioned_groups_flat
        else:
            partitions = [each for group in self.optimizer.param_groups for each in group["params"]]
        return [whole(f"partition {index} of rank {self._world.rank}", each) for index, each in enumerate(partitions)]

    @torch.no_grad()
    def loaded(self, step: int) -> None:
        zero = self._engine.optimizer
        if self._zero_stage < 3:
            zero.update_lp_params()
            return
        zero.checkpoint_event_prologue()  # It drops the gathered weights, and the epilogue gathers the small ones.
        for computed, master in zip(zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True):
            computed.copy_(master)
        zero.checkpoint_event_epilogue()

    def _reset_optimizer(self) -> None:
        self.optimizer.state.clear()

    def _config(self, zero_stage: int) -> dict[str, Any]:
        bucket = min(LARGEST_BUCKET, sum(each.parameter.numel() for each in self._trained))
        bucket += bucket % 2  # ZeRO-1 and 2 refuse an odd size.
        zero = {"stage": zero_stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
        return {
            "train_micro_batch_size_per_gpu": self._benchmark.batching.micro,
            "gradient_accumulation_steps": 1,  # We mark each step's end ourselves, since warm-up steps are shorter.
            "gradient_clipping": self._benchmark.clip_norm or 0,
            "bf16": {"enabled": self._dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | self._backend.zero_options,
            "steps_per_print": 10**9,
        }

    def _load(self, partitioning: dict[str, Any] | None) -> None:
        """Load one module at a time, so that ZeRO-3 can partition each before the next is allocated."""
        for module in self.model.load_order():
            # Allocate in place, since the optimizer holds these objects.
            for parameter in (each for each in module.parameters() if each.is_meta):
                values = torch.empty_like(parameter, device=self._backend.device)
                torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
            self.model.load(module, compact=False)
            self._wait_for_loading()
            if partitioning:
                self._deepspeed.zero.Init(module=module, config_dict_or_path=partitioning)
            self._backend.mark_step()  # A lazy device would otherwise keep every unpartitioned block.

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for each in self._trained:
            with self._deepspeed.zero.GatheredParameters(each.parameter):
                tensors = [(name, tensor.to(torch.float32, copy=True)) for name, tensor in trained_tensors([each])]
            yield from tensors
