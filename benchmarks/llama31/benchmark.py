"""Llama 3.1's batches, optimizer, log keys and tiers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mlperf_train.benchmarks.llama31.conversion import find_conversion
from mlperf_train.benchmarks.llama31.data import blend, find_shards
from mlperf_train.benchmarks.llama31.schedule import cadence_of, closed_division_breaches, schedule_of
from mlperf_train.benchmarks.llama31.settings import EVALUATION_SAMPLES, ROW_LENGTH, SIZES, Llama31Settings
from mlperf_train.benchmarks.llama31.shape import find_start, llama31_shape
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark, check_tokens
from mlperf_train.benchmarks.llm.chat_model import BASE_MODEL, kind_of_model
from mlperf_train.benchmarks.llm.checkpoint import save_llama
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.benchmarks.llm.raw_text import AS_GIVEN, provenance
from mlperf_train.benchmarks.llm.weights import LlamaSpec
from mlperf_train.data.formats.megatron import TokenShard, write_tokens
from mlperf_train.data.loader import Batch
from mlperf_train.data.python_prose import split_paragraphs
from mlperf_train.data.split import Sample, Split
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.ops.optim import AdamWOptions

# The tokens in each official training file. The files of 8B and 405B have the same names, but other tokenizers.
_TRAINING_TOKENS = {"8b": [20_994_193_570], "405b": [23_789_484_893, 23_988_429_506]}
_EVALUATION_TOKENS = {"8b": 41_642_091, "405b": 47_186_855}
_MINI_SIZES = {"layers": 4, "hidden": 64, "heads": 8, "kv_heads": 4, "intermediate": 128, "vocabulary": 256}


@dataclass(frozen=True)
class Llama31Inputs(Inputs):
    shape: LlamaShape
    training_shards: list[TokenShard]


class Llama31Benchmark(LlamaBenchmark[Llama31Settings, Llama31Inputs]):
    useful_workers = 4  # A sample takes about twenty reads, scattered over a file.
    clip_norm = 1.0
    adamw = AdamWOptions(weight_decay=0.1, betas=(0.9, 0.95), epsilon=1e-5)
    official_traits: ClassVar[dict[str, Any]] = {
        "row length": ROW_LENGTH,
        "cadence": "the rules'",
        "MODEL": BASE_MODEL,
        "samples": AS_GIVEN,
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "model": llama31_shape(_MINI_SIZES),
        "MODEL_SIZE": "8b",
        "starting weights": "random",
        "row length": 64,
        "evaluation samples": 64,
        "cadence": "every 20 steps, skipping 0",
    }

    def __init__(self, settings: Llama31Settings, inputs: Llama31Inputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        self.schedule = schedule_of(settings, self.batching.global_size)

    find_conversion = staticmethod(find_conversion)

    @staticmethod
    def find_inputs(settings: Llama31Settings, datadir: Path | None) -> Llama31Inputs:
        train, evaluation = find_shards(settings, datadir)
        return Llama31Inputs(Split(train), Split(evaluation), *find_start(settings), train)

    @staticmethod
    def build_mini_data(settings: Llama31Settings, folder: Path) -> None:
        """Write the prose of Python's language reference. A paragraph is a document, and a byte is a token."""
        splits = split_paragraphs()
        for name, paragraphs in (("train", splits["train"]), ("validation", splits["eval"])):
            write_tokens(folder / name, [np.frombuffer(f"{text}\n".encode(), np.uint8) for text in paragraphs])

    def training_split(self, seed: int) -> Split:
        return blend(self.inputs.training_shards, seed)

    @property
    def spec(self) -> LlamaSpec:
        shape, checkpoint, settings = self.inputs.shape, self.inputs.checkpoint, self.settings
        return LlamaSpec(shape, settings.seq_length, settings.recompute, checkpoint, None, settings.fp8_activations)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        for sample in samples:
            check_tokens(sample["tokens"], self.inputs.shape.vocabulary, sample["origin"])
        return _batch(torch.from_numpy(np.stack([sample["tokens"] for sample in samples]).astype(np.int64)))

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        width = self.settings.seq_length + 1
        return _batch(torch.randint(self.inputs.shape.vocabulary, (size, width), generator=generator))

    @property
    def last_step(self) -> int:
        return self.schedule.last_step

    def learning_rate(self, step: int) -> float:
        return self.schedule.rate(step)

    def evaluation_steps(self) -> Iterator[int]:
        return count(self.schedule.first_evaluation, self.schedule.interval)

    def hyperparameters(self) -> dict[str, Any]:
        """MLCommons' checker needs the warm-up steps before the decay steps."""
        schedule = self.schedule
        return {
            "max_sequence_length": self.settings.seq_length,
            "max_steps": schedule.last_step,
            "init_checkpoint_step": 0,
            **self.adamw.log_values(),
            "opt_base_learning_rate": schedule.base_rate,
            "opt_end_learning_rate": schedule.end_rate,
            "opt_learning_rate_warmup_steps": schedule.warmup_steps,
            "opt_learning_rate_decay_steps": schedule.horizon - schedule.warmup_steps,
            "opt_learning_rate_decay_schedule": "cosine with linear warmup",
            "opt_gradient_clip_norm": self.clip_norm,
        }

    def traits(self) -> dict[str, Any]:
        # VAL_SAMPLES decides the number of samples, so only the files' size tells another evaluation set apart.
        tokens = sum(shard.tokens for shard in self.inputs.evaluation.shards if isinstance(shard, TokenShard))
        return super().traits() | {
            "starting weights": "a checkpoint" if self.inputs.checkpoint else "random",
            "MODEL": kind_of_model(self.settings.model, self.inputs.checkpoint),
            "samples": provenance(self.inputs.training_shards),
            "evaluation tokens": tokens or _EVALUATION_TOKENS[self.settings.model_size],  # `plan` may have no files.
            "row length": self.settings.seq_length,
            "cadence": cadence_of(self.settings, self.batching.global_size),
        }

    def rules_traits(self) -> dict[str, Any]:
        size = self.settings.model_size
        files = _TRAINING_TOKENS[size]
        return self.official_traits | {
            "model": llama31_shape(SIZES[size]),
            "starting weights": "a checkpoint" if size == "405b" else "random",
            # The rules take the same number of samples from each file.
            "training samples": len(files) * ((min(files) - 1) // ROW_LENGTH),
            "evaluation samples": EVALUATION_SAMPLES[size],
            "evaluation tokens": _EVALUATION_TOKENS[size],
        }

    def closed_division_breaches(self) -> list[str]:
        return closed_division_breaches(self.settings, self.batching.global_size)

    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        save_llama(tensors, self.inputs.shape, folder)


def _batch(rows: Tensor) -> Batch:
    """A row's last token is only a label, so that every position has one."""
    return {"tokens": rows[:, :-1].contiguous(), "labels": rows}


BENCHMARK = Llama31Benchmark
