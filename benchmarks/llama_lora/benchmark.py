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
from torch import Tensor

from mlperf_train.benchmarks.llama_lora.conversion import find_conversion
from mlperf_train.benchmarks.llama_lora.data import find_rows
from mlperf_train.benchmarks.llama_lora.mini import write_docstring_summaries
from mlperf_train.benchmarks.llama_lora.settings import LlamaLoraSettings
from mlperf_train.benchmarks.llama_lora.shard import ParquetShard
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark, check_tokens
from mlperf_train.benchmarks.llm.chat_model import BASE_MODEL, kind_of_model
from mlperf_train.benchmarks.llm.checkpoint import find_llama, model_folder
from mlperf_train.benchmarks.llm.model import IGNORED_LABEL, LlamaShape, has_labels
from mlperf_train.benchmarks.llm.raw_text import AS_GIVEN, provenance
from mlperf_train.benchmarks.llm.slices import QKV
from mlperf_train.benchmarks.llm.weights import Adapters, LlamaSpec
from mlperf_train.data.conversion import Conversion
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample, Split
from mlperf_train.errors import InputError, note
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.ops.optim import AdamWOptions
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.save import save_weights

ADVICE = (
    "Llama 2 70B is gated: accept its licence at https://huggingface.co/meta-llama/Llama-2-70b-hf and log in with "
    "`hf auth login`; MLCommons members get Llama2-70b-fused-qkv-mlperf at https://llama2.mlcommons.org. MODEL must be "
    "a hub name, a folder with config.json and safetensors, or a NeMo folder with context/ and weights/."
)

_RANK = 16
_ALPHA = 32
_RULES_INTERVAL = 384


@dataclass(frozen=True)
class LlamaLoraInputs(Inputs):
    checkpoint: Checkpoint
    shape: LlamaShape
    length: int


class LlamaLoraBenchmark(LlamaBenchmark[LlamaLoraSettings, LlamaLoraInputs]):
    clip_norm = 0.3
    adamw = AdamWOptions(weight_decay=1e-4)
    official_traits: ClassVar[dict[str, Any]] = {
        "model": LlamaShape(),
        "MODEL": BASE_MODEL,
        "samples": AS_GIVEN,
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
        self._rules_skipped = self.batching.global_size // 8 + 2  # The rules skip this many early evaluations.
        self._skipped = self._rules_skipped if settings.skip_evals is None else settings.skip_evals
        self.shape = replace(inputs.shape, layers=settings.overwritten_num_layers or inputs.shape.layers)
        if self.shape.layers > inputs.shape.layers:
            raise InputError(
                f"OVERWRITTEN_NUM_LAYERS={self.shape.layers} is more than the model's {inputs.shape.layers} layers"
            )

    @staticmethod
    def find_conversion(settings: LlamaLoraSettings, datadir: Path) -> Conversion | None:
        return find_conversion(settings, datadir, ADVICE)

    @staticmethod
    def find_inputs(settings: LlamaLoraSettings, datadir: Path | None) -> LlamaLoraInputs:
        train, evaluation, length = find_rows(datadir)
        if settings.seq_length not in (None, length):
            note(f"SEQ_LENGTH={settings.seq_length} applies only to text; the rows of {datadir} have {length} tokens")
        checkpoint, shape = find_llama(settings.model, ADVICE)
        for shard in train + evaluation:
            if shard.largest_token >= shape.vocabulary:
                raise InputError(f"{shard.path} holds token {shard.largest_token}; the model knows {shape.vocabulary}")
        return LlamaLoraInputs(Split(train), Split(evaluation), checkpoint, shape, length)

    @staticmethod
    def build_mini_data(settings: LlamaLoraSettings, folder: Path) -> None:
        write_docstring_summaries(model_folder(settings.model, ADVICE), folder)

    @property
    def spec(self) -> LlamaSpec:
        inputs, adapters = self.inputs, Adapters(_RANK, _ALPHA, self.settings.lora_dropout)
        recompute, fp8_activations = self.settings.recompute, self.settings.fp8_activations
        return LlamaSpec(self.shape, inputs.length, recompute, inputs.checkpoint, adapters, fp8_activations)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        for sample in samples:
            tokens, labels, counted = sample["tokens"], sample["labels"], sample["labels"] != IGNORED_LABEL
            if (labels != tokens)[counted].sum() > counted.sum() / 2:
                raise InputError(f"{sample['origin']} has labels that are not its input_ids: they must not be shifted")
            check_tokens(np.concatenate([tokens, labels[counted]]), self.inputs.shape.vocabulary, sample["origin"])
        columns = {name: np.stack([row[name] for row in samples]) for name in ("tokens", "labels")}
        return self._with_counted({name: torch.from_numpy(column).long() for name, column in columns.items()})

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        return self._with_counted(super().synthetic_batch(size, generator))

    def _with_counted(self, batch: Batch) -> Batch:
        return batch | {"counted": has_labels(batch["labels"])} if self._masks_training else batch

    @cached_property
    def _masks_training(self) -> bool:
        """Whether a training row may lack labels. The ranks must then count the labelled rows of each step."""
        return any(isinstance(shard, ParquetShard) and not shard.fully_labelled for shard in self.inputs.train.shards)

    def learning_rate(self, step: int) -> float:
        base, warmup = self.settings.lr, self.settings.warmup_steps
        if step < warmup:
            return base * step / warmup
        return base * 0.5 * (1 + math.cos(math.pi * (step - warmup) / (self.last_step - warmup)))

    def evaluation_steps(self) -> Iterator[int]:
        interval = math.ceil(self.settings.val_check_interval / self.batching.global_size)
        return count((self._skipped + 1) * interval, interval)

    def hyperparameters(self) -> dict[str, Any]:
        return {
            "opt_base_learning_rate": self.settings.lr,
            "opt_learning_rate_training_steps": self.last_step,
            "opt_learning_rate_warmup_factor": self.settings.warmup_steps / self.last_step,
            "opt_gradient_clip_norm": self.clip_norm,
            "opt_adamw_weight_decay": self.adamw.weight_decay,
            "lora_alpha": _ALPHA,
            "lora_rank": _RANK,
        }

    def traits(self) -> dict[str, Any]:
        interval = self.settings.val_check_interval
        by_rules = (interval, self._skipped) == (_RULES_INTERVAL, self._rules_skipped)
        return super().traits() | {
            "MODEL": kind_of_model(self.settings.model, self.inputs.checkpoint),
            "samples": provenance(self.inputs.train.shards),
            "layers cut off": self.inputs.shape.layers - self.shape.layers,
            "checkpoint": self.settings.model,
            "row length": self.inputs.length,
            "cadence": "the rules'" if by_rules else f"every {interval} samples, skipping {self._skipped}",
        }

    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """Save adapters that peft can load on a stock Llama. The fused QKV adapter becomes three that share A."""
        saved = {f"base_model.model.{name.replace('qkv_proj', part)}": each for name, each in tensors for part in QKV}
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": [*QKV, "o_proj"]}
        sizes = {"r": _RANK, "lora_alpha": _ALPHA, "lora_dropout": self.settings.lora_dropout}
        save_weights(folder, saved, config | sizes | {"base_model_name_or_path": self.settings.model}, "adapter_")


BENCHMARK = LlamaLoraBenchmark
