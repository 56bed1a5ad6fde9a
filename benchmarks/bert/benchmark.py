"""BERT's batches, loss, schedule, metric and log keys."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmark import Benchmark, Inputs
from mlperf_train.benchmarks.bert import weights
from mlperf_train.benchmarks.bert.data import RUN_LENGTH, Hdf5Shard, find_samples
from mlperf_train.benchmarks.bert.mini import write_python_reference
from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample
from mlperf_train.errors import InputError
from mlperf_train.models.bert import Bert, BertShape
from mlperf_train.optim import Lamb
from mlperf_train.weights.checkpoint import Checkpoint

_EPSILON = 1e-6
_OFFICIAL_CHECKPOINT = "model.ckpt-28252"


@dataclass(frozen=True)
class BertInputs(Inputs):
    checkpoint: Checkpoint
    shape: BertShape


class BertBenchmark(Benchmark[BertSettings, BertInputs]):
    shuffle_run = RUN_LENGTH
    useful_workers = 4
    static_shapes = False
    clip_norm = 1.0
    official_traits: ClassVar[dict[str, Any]] = {
        "model": BertShape(),
        "checkpoint": _OFFICIAL_CHECKPOINT,
        "training samples": range(155_000_000, 158_000_000),  # Each preparation of the text gives its own count.
        "evaluation samples": 10_000,
        "padded length": 512,
        "DROPOUT": 0.1,
        "cadence": "the rules'",
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "model": BertShape(layers=2, hidden=128, heads=2, intermediate=512),
        "checkpoint": "google/bert_uncased_L-2_H-128_A-2",
        "DROPOUT": 0.1,
        "cadence": "every 512 samples",
    }

    @staticmethod
    def find_inputs(settings: BertSettings, datadir: Path | None) -> BertInputs:
        train, evaluation = find_samples(datadir, settings.evaldir)
        checkpoint, shape = weights.find_weights(settings.model)
        for shard in train.shards + evaluation.shards:
            if isinstance(shard, Hdf5Shard) and (shard.length or 0) > shape.positions:
                raise InputError(f"{shard.path} has rows of {shard.length}, and the model {shape.positions} positions")
        return BertInputs(train, evaluation, checkpoint, shape)

    @staticmethod
    def build_mini_data(settings: BertSettings, folder: Path) -> None:
        write_python_reference(weights.find_weights(settings.model)[0].folder / "vocab.txt", folder)

    def verify_weights(self) -> None:
        self._load(weights.skeleton(self.inputs.shape))

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        for sample in samples:
            _check(sample, self.inputs.shape)
        return pack(samples)

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        shape, rng = self.inputs.shape, np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))
        samples = []
        for length in rng.integers(shape.positions // 8, shape.positions * 7 // 8, size, endpoint=True) + 2:
            masked = rng.choice(length, max(2, round(0.15 * length)), replace=False)
            tokens, segments = rng.integers(shape.vocabulary, size=length), rng.integers(shape.segments, size=length)
            samples.append(
                {"tokens": tokens, "segments": segments, "masked": masked, "labels": tokens[masked], "next_sentence": 0}
            )
        return pack(samples)

    def batch_sizes(self) -> tuple[int, int, int]:
        micro = self.settings.batchsize // self.settings.gradient_steps
        return self.settings.batchsize, micro, micro

    def build_model(self, backend: Backend) -> nn.Module:
        model = weights.skeleton(self.inputs.shape, self.settings.dropout, backend.kernels)
        return self._load(model.to_empty(device=backend.device))

    def _load(self, model: Bert) -> Bert:
        self.inputs.checkpoint.load(weights.destinations(model, self.inputs.checkpoint))
        return model

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, Bert)
        return list(model.layers)

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        settings = self.settings
        return Lamb(
            parameters, (settings.opt_lamb_beta_1, settings.opt_lamb_beta_2), _EPSILON, settings.weight_decay_rate
        )

    @property
    def last_step(self) -> int:
        return self.settings.max_steps

    def learning_rate(self, step: int) -> float:
        """The decay runs from step 0, so the rate jumps down where the warm-up ends."""
        settings = self.settings
        if step - settings.start_warmup_step < settings.warmup_steps:
            return settings.lr * (step - settings.start_warmup_step) / settings.warmup_steps
        return settings.lr * max(0, 1 - step / settings.max_steps)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """As in the reference, masked words are averaged within the micro-batch, and micro-batches weigh the same."""
        word_logits, next_logits = _forward(model, batch)
        words = F.cross_entropy(word_logits.float(), batch["labels"], reduction="sum") / (len(word_logits) + 1e-5)
        return words * len(next_logits) + F.cross_entropy(next_logits.float(), batch["next_sentence"], reduction="sum")

    @property
    def _rules_interval(self) -> int:
        return math.floor(0.05 * (230.23 * self.batching.global_size + 3_000_000) / 25_000) * 25_000

    @property
    def _interval(self) -> int:
        return self.settings.eval_iter_samples or self._rules_interval

    def evaluation_steps(self) -> Iterator[int]:
        interval = max(self._interval, self.batching.global_size)
        return (-(-samples // self.batching.global_size) for samples in count(interval, interval))

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        correct = (_forward(model, batch)[0].argmax(1) == batch["labels"]).long()
        zeros, owners = torch.zeros_like(batch["next_sentence"]), batch["masked_sample"]
        return zeros.index_add(0, owners, correct), zeros.index_add(0, owners, torch.ones_like(correct))

    def hyperparameters(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "opt_base_learning_rate": settings.lr,
            "opt_lamb_epsilon": _EPSILON,
            "opt_learning_rate_training_steps": settings.max_steps,
            "opt_learning_rate_warmup_steps": settings.warmup_steps,
            "num_warmup_steps": settings.warmup_steps,
            "start_warmup_step": settings.start_warmup_step,
            "opt_lamb_beta_1": settings.opt_lamb_beta_1,
            "opt_lamb_beta_2": settings.opt_lamb_beta_2,
            "opt_lamb_weight_decay_rate": settings.weight_decay_rate,
        }

    def traits(self) -> dict[str, Any]:
        # Public BERT-large weights have the official shapes, so only the name tells the two apart.
        paths = [self.inputs.checkpoint.location, *(file.path for file in self.inputs.checkpoint.files)]
        official = any(path.name.startswith(_OFFICIAL_CHECKPOINT) for path in paths)
        shards = self.inputs.train.shards + self.inputs.evaluation.shards
        lengths = [shard.length for shard in shards if isinstance(shard, Hdf5Shard) and shard.length]
        return {
            "model": self.inputs.shape,
            "checkpoint": _OFFICIAL_CHECKPOINT if official else self.settings.model,
            "padded length": min(lengths, default=self.inputs.shape.positions),
            "DROPOUT": self.settings.dropout,
            "cadence": "the rules'" if self._interval == self._rules_interval else f"every {self._interval} samples",
        }

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Bert)
        weights.save(model, self.inputs.shape, folder)


def pack(samples: list[Sample]) -> Batch:
    """Lay samples end to end."""
    lengths = [len(sample["tokens"]) for sample in samples]
    boundaries = np.cumsum([0, *lengths])
    masked_sample = np.repeat(np.arange(len(samples)), [len(sample["masked"]) for sample in samples])
    joined = {name: np.concatenate([sample[name] for sample in samples]) for name in ("tokens", "segments", "labels")}
    joined |= {
        "positions": np.arange(boundaries[-1]) - np.repeat(boundaries[:-1], lengths),
        "masked": np.concatenate([sample["masked"] for sample in samples]) + boundaries[masked_sample],
        "masked_sample": masked_sample,
        "next_sentence": np.array([sample["next_sentence"] for sample in samples]),
    }
    batch = {name: torch.from_numpy(array.astype(np.int64)) for name, array in joined.items()}
    return batch | {"boundaries": torch.from_numpy(boundaries.astype(np.int32))}


def _forward(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    return model(batch["tokens"], batch["positions"], batch["segments"], batch["boundaries"], batch["masked"])


def _check(sample: Sample, shape: BertShape) -> None:
    length = len(sample["tokens"])
    if not 0 < length <= shape.positions or len(sample["segments"]) != length:
        found = f"{length} tokens and {len(sample['segments'])} segment ids"
        raise InputError(f"{sample['origin']} has {found}, and the model takes 1 to {shape.positions} of each")
    limits = {"tokens": shape.vocabulary, "labels": shape.vocabulary, "segments": shape.segments, "masked": length}
    for name, limit in (limits | {"next_sentence": 2}).items():
        values = np.asarray(sample[name])
        if values.size and not 0 <= values.min() <= values.max() < limit:
            found = f"{name} from {values.min()} to {values.max()}"
            raise InputError(f"{sample['origin']} has {found}, and only 0 to {limit - 1} fit")


BENCHMARK = BertBenchmark
