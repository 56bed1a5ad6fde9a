"""LoRA's batches, loss, schedule, metric and log keys."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mlperf_train.benchmarks.llama_lora import weights
from mlperf_train.benchmarks.llama_lora.data import find_rows
from mlperf_train.benchmarks.llama_lora.mini import write_docstring_summaries
from mlperf_train.benchmarks.llama_lora.settings import LlamaLoraSettings
from mlperf_train.benchmarks.llama_lora.shard import ParquetShard
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.benchmarks.llm.model import IGNORED_LABEL, LlamaShape
from mlperf_train.benchmarks.llm.stage import has_labels
from mlperf_train.benchmarks.llm.weights import Adapters, LlamaSpec
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample, Split
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.weights.checkpoint import Checkpoint

_RANK = 16
_ALPHA = 32
_WEIGHT_DECAY = 1e-4
_RULES_INTERVAL = 384


@dataclass(frozen=True)
class LlamaLoraInputs(Inputs):
    checkpoint: Checkpoint
    shape: LlamaShape
    length: int


class LlamaLoraBenchmark(LlamaBenchmark[LlamaLoraSettings, LlamaLoraInputs]):
    clip_norm = 0.3
    official_traits: ClassVar[dict[str, Any]] = {
        "model": LlamaShape(),
        "training samples": 3901,
        "evaluation samples": 173,
        "row length": 8192,
        "LORA_DROPOUT": 0.1,
        "cadence": "the rules'",
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "checkpoint": "HuggingFaceTB/SmolLM2-135M",
        "layers cut off": 0,
        "LORA_DROPOUT": 0.1,
        "cadence": "every 4 samples, skipping 0",
    }

    def __init__(self, settings: LlamaLoraSettings, inputs: LlamaLoraInputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        self.shape = replace(inputs.shape, layers=settings.overwritten_num_layers or inputs.shape.layers)
        if self.shape.layers > inputs.shape.layers:
            raise InputError(
                f"OVERWRITTEN_NUM_LAYERS={self.shape.layers} is more than the model's {inputs.shape.layers} layers"
            )

    @staticmethod
    def find_inputs(settings: LlamaLoraSettings, datadir: Path | None) -> LlamaLoraInputs:
        train, evaluation, length = find_rows(datadir)
        checkpoint, shape = weights.find_weights(settings.model)
        for shard in train + evaluation:
            if shard.largest_token >= shape.vocabulary:
                raise InputError(f"{shard.path} holds token {shard.largest_token}; the model knows {shape.vocabulary}")
        return LlamaLoraInputs(Split(train), Split(evaluation), checkpoint, shape, length)

    @staticmethod
    def build_mini_data(settings: LlamaLoraSettings, folder: Path) -> None:
        write_docstring_summaries(weights.find_weights(settings.model)[0].folder, folder)

    @property
    def spec(self) -> LlamaSpec:
        inputs, adapters = self.inputs, Adapters(_RANK, _ALPHA, self.settings.lora_dropout)
        recompute, fp8_activations = self.settings.recompute, self.settings.fp8_activations
        return LlamaSpec(self.shape, inputs.length, recompute, inputs.checkpoint, adapters, fp8_activations)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        vocabulary = self.inputs.shape.vocabulary
        for sample in samples:
            tokens, labels, counted = sample["tokens"], sample["labels"], sample["labels"] != IGNORED_LABEL
            if (labels != tokens)[counted].sum() > counted.sum() / 2:
                raise InputError(f"{sample['origin']} has labels that are not its input_ids: they must not be shifted")
            ids = np.concatenate([tokens, labels[counted]])
            if not 0 <= ids.min() <= ids.max() < vocabulary:
                found = f"tokens from {ids.min()} to {ids.max()}"
                raise InputError(f"{sample['origin']} has {found}, and only 0 to {vocabulary - 1} fit")
        columns = {name: np.stack([row[name] for row in samples]) for name in ("tokens", "labels")}
        return self._with_counted({name: torch.from_numpy(column).long() for name, column in columns.items()})

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        return self._with_counted(super().synthetic_batch(size, generator))

    def _with_counted(self, batch: Batch) -> Batch:
        return batch | {"counted": has_labels(batch)} if self._masks_training else batch

    @cached_property
    def _masks_training(self) -> bool:
        """Whether a training row may lack labels. The ranks must then count the labelled rows of each step."""
        return any(isinstance(shard, ParquetShard) and not shard.fully_labelled for shard in self.inputs.train.shards)

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, betas=(0.9, 0.999), eps=1e-8, weight_decay=_WEIGHT_DECAY, fused=True)

    @property
    def last_step(self) -> int:
        return self.settings.max_steps

    def learning_rate(self, step: int) -> float:
        base, warmup = self.settings.lr, self.settings.warmup_steps
        if step < warmup:
            return base * step / warmup
        return base * 0.5 * (1 + math.cos(math.pi * (step - warmup) / (self.last_step - warmup)))

    @property
    def _rules_cadence(self) -> tuple[int, int]:
        return _RULES_INTERVAL, self.batching.global_size // 8 + 2

    @property
    def _cadence(self) -> tuple[int, int]:
        """Return the samples between evaluations, and the number of early evaluations that are skipped."""
        skipped = self.settings.skip_evals
        return self.settings.val_check_interval, self._rules_cadence[1] if skipped is None else skipped

    def evaluation_steps(self) -> Iterator[int]:
        samples, skipped = self._cadence
        interval = math.ceil(samples / self.batching.global_size)
        return count((skipped + 1) * interval, interval)

    def hyperparameters(self) -> dict[str, Any]:
        return {
            "opt_base_learning_rate": self.settings.lr,
            "opt_learning_rate_training_steps": self.last_step,
            "opt_learning_rate_warmup_factor": self.settings.warmup_steps / self.last_step,
            "opt_gradient_clip_norm": self.clip_norm,
            "opt_adamw_weight_decay": _WEIGHT_DECAY,
            "lora_alpha": _ALPHA,
            "lora_rank": _RANK,
        }

    def traits(self) -> dict[str, Any]:
        by_rules = self._cadence == self._rules_cadence
        return {
            "model": self.shape,
            "layers cut off": self.inputs.shape.layers - self.shape.layers,
            "checkpoint": self.settings.model,
            "row length": self.inputs.length,
            "LORA_DROPOUT": self.settings.lora_dropout,
            "cadence": "the rules'" if by_rules else "every {} samples, skipping {}".format(*self._cadence),
        }

    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        config = {"r": _RANK, "lora_alpha": _ALPHA, "lora_dropout": self.settings.lora_dropout}
        weights.save_adapters(tensors, config | {"base_model_name_or_path": self.settings.model}, folder)


BENCHMARK = LlamaLoraBenchmark
