"""BERT's batches, loss, schedule, metric and log keys."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.bert import mini, weights
from mlperf_train.benchmarks.bert.batches import IGNORED, batch_of_rows, batch_of_samples, check_sample
from mlperf_train.benchmarks.bert.data import RUN_LENGTH, find_samples, require_masked_words
from mlperf_train.benchmarks.bert.fast_path import Obstacle, find_rows, needs_one_shape
from mlperf_train.benchmarks.bert.flat import checksum_of
from mlperf_train.benchmarks.bert.model import Bert, BertShape
from mlperf_train.benchmarks.bert.packed import PackedFile
from mlperf_train.benchmarks.bert.raw import next_conversion
from mlperf_train.benchmarks.bert.rows import Rows, make_rows
from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.benchmarks.bert.shapes import Grid, shapes_for_samples
from mlperf_train.benchmarks.bert.synthetic import Synthetic
from mlperf_train.benchmarks.bert.wikipedia import EVALUATION_CHECKSUM
from mlperf_train.data.loader import Batch
from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.split import Sample, Split, read_through
from mlperf_train.errors import InputError, note
from mlperf_train.host.cache import read_record, record_entries, write_record
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.optim import Lamb
from mlperf_train.weights.checkpoint import Checkpoint

_EPSILON = 1e-6
_OFFICIAL_CHECKPOINT = "model.ckpt-28252"


@dataclass(frozen=True)
class BertInputs(Inputs):
    checkpoint: Checkpoint
    shape: BertShape
    longest: int | None = None  # The longest sample's length, if it is known without reading the data.
    rows: Rows | None = None  # The packed training samples, if the run uses packed rows.
    obstacle: Obstacle | None = None


class BertBenchmark(Benchmark[BertSettings, BertInputs]):
    shuffle_run = RUN_LENGTH
    useful_workers = 4
    one_shape = False
    clip_norm = 1.0
    official_traits: ClassVar[dict[str, Any]] = {
        "model": BertShape(),
        "checkpoint": _OFFICIAL_CHECKPOINT,
        "training samples": range(155_000_000, 158_000_000),  # Each preparation of the text gives its own count.
        "evaluation samples": 10_000,
        "evaluation checksum": EVALUATION_CHECKSUM,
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

    find_conversion = staticmethod(next_conversion)

    @staticmethod
    def find_inputs(settings: BertSettings, datadir: Path | None) -> BertInputs:
        train, evaluation = find_samples(datadir, settings.evaldir)
        checkpoint, shape = weights.find_weights(settings.model)
        lengths = _stated_lengths(train, evaluation)
        for shard, length in zip(train.shards + evaluation.shards, lengths, strict=True):
            if length and length > shape.positions:
                raise InputError(f"{shard.path} has rows of {length}, and the model {shape.positions} positions")
        # Official data must not be read before the clock.
        if not has_official_counts(train, evaluation, BertBenchmark.official_traits):
            require_masked_words(evaluation)
        built_in = settings.mini and not settings.datadir and not settings.evaldir
        longest = mini.LONGEST if built_in else max(length or shape.positions for length in lengths)
        rows, obstacle = _find_rows(settings, train, shape)
        return BertInputs(train, evaluation, checkpoint, shape, min(longest, shape.positions), rows, obstacle)

    @staticmethod
    def build_mini_data(settings: BertSettings, folder: Path) -> None:
        mini.write_python_reference(weights.find_weights(settings.model)[0].folder / "vocab.txt", folder)

    def verify_weights(self) -> None:
        weights.load(weights.skeleton(self.inputs.shape), self.inputs.checkpoint)

    def verify_evaluation(self) -> None:
        train, evaluation = self.inputs.train, self.inputs.evaluation
        require_masked_words(evaluation)
        if has_official_counts(train, evaluation, self.official_traits):
            entries, published = _checksum_entries(evaluation), self.official_traits["evaluation checksum"]
            write_record(entries, found := checksum_of(sample["tokens"] for sample in read_through(evaluation.shards)))
            if found != published and not (self.settings.target or self.settings.mini):  # Verifying takes hours.
                raise InputError(
                    f"{evaluation.shards[0].path} is not the official evaluation set: its checksum is {found}, and the "
                    f"published one {published}. Build it from the official text and vocab.txt, or set TARGET."
                )

    @property
    def _has_official_target(self) -> bool:
        return self.settings.quality_target == self.settings.facts.target

    def with_derived_data(self) -> "BertBenchmark":
        settings, train, shape = self.settings, self.inputs.train, self.inputs.shape
        if not settings.packed_rows or self.inputs.rows:
            return self
        make_rows(train, shape.positions)
        rows, obstacle = _find_rows(settings, train, shape)
        if rows:
            note(f"packed {len(train):,} samples, {rows.samples_in_a_row:.3f} in a row")
        return self.variant(rows=rows, obstacle=obstacle)

    def without_unusable_speedups(self) -> "BertBenchmark":
        settings, replicas = self.settings, self.batching.replicas
        if not self.inputs.obstacle:
            return self
        note(f"warning: {self.inputs.obstacle.explained(settings, replicas)}")
        graphs = settings.cuda_graphs and not needs_one_shape(settings, replicas)
        return self.variant(replace(settings, packed_rows=False, cuda_graphs=graphs))

    def training_split(self, seed: int) -> Split:
        return self.inputs.rows.split if self.inputs.rows else self.inputs.train

    def cached_files(self) -> list[Path]:
        own = {shard.path for shard in self.inputs.train.shards}
        return [shard.path for shard in self.training_split(0).shards if shard.path not in own]

    @cached_property
    def _grid(self) -> Grid:
        return Grid(self.inputs.shape.positions)

    @property
    def _longest(self) -> int:
        return self.inputs.longest or self.inputs.shape.positions

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        settings, replicas = self.settings, self.batching.replicas
        if needs_one_shape(settings, replicas) and not (self.inputs.rows or self.inputs.obstacle):
            several = f"on {replicas} devices" if replicas > 1 else f"with GRADIENT_STEPS={settings.gradient_steps}"
            raise InputError(
                f"CUDA_GRAPHS=1 {several} needs packed rows, since all micro-batches of a step must have one shape. "
                "Set PACKED_ROWS=1 and run `mlperf-train prepare`, or set CUDA_GRAPHS=0."
            )
        self._grid = Grid(self.inputs.shape.positions, kernels.whole_rows, kernels.matmuls.alignment)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        if "packed" in samples[0]:
            rows = [entry["packed"] for entry in samples if entry["packed"] is not None]
            for sample in chain.from_iterable(rows):
                check_sample(sample, self.inputs.shape)
            return batch_of_rows(rows, self._grid, self.inputs.rows.max_masked if self.inputs.rows else 0)
        for sample in samples:
            check_sample(sample, self.inputs.shape)
        return batch_of_samples(samples, self._grid, self._longest)

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        rows = Synthetic(self.inputs.shape, generator).rows(size, self._longest)
        if self.inputs.rows:
            return batch_of_rows(rows, self._grid, self.inputs.rows.max_masked)
        return batch_of_samples([sample for row in rows for sample in row], self._grid, self._longest)

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        if training and self.inputs.rows:
            yield self.synthetic_batch(size, generator)
            return
        synthetic, grid, longest = Synthetic(self.inputs.shape, generator), self._grid, self._longest
        for shape in reversed(shapes_for_samples(grid, size, longest)):
            # Samples that fill only half of the rows are sure to fit in them. A shape without rows must be nearly
            # full, since it has few spare sequences to hold the padding.
            tokens = min(shape.tokens, size * longest) // (2 if grid.whole_rows else 1)
            yield batch_of_samples(synthetic.evenly(size, tokens), grid, longest, shape)

    def build_model(self, backend: Backend) -> nn.Module:
        model = weights.skeleton(self.inputs.shape, self.settings.dropout, backend.kernels)
        weights.load(model.to_empty(device=backend.device), self.inputs.checkpoint)
        return model

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, Bert)
        return [*model.layers, model.masked_word]

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        betas = self.settings.opt_lamb_beta_1, self.settings.opt_lamb_beta_2
        return Lamb(parameters, betas, _EPSILON, self.settings.weight_decay_rate)

    @property
    def last_step(self) -> int:
        """A run by the rules may evaluate only on their cadence, so it goes on to the evaluation after MAX_STEPS.

        The rate is 0 by then. Without those steps, what the last part of the schedule learned would never count.
        """
        steps, by_the_rules = self.settings.max_steps, self._has_official_target and self._has_rules_cadence
        if not by_the_rules or steps < next(self.evaluation_steps()) or self.learning_rate(steps):
            return steps
        return next(step for step in self.evaluation_steps() if step >= steps)

    def learning_rate(self, step: int) -> float:
        """The decay counts from step 0, so the rate drops where the warm-up ends."""
        settings = self.settings
        if step - settings.start_warmup_step < settings.warmup_steps:
            return settings.lr * (step - settings.start_warmup_step) / settings.warmup_steps
        return settings.lr * max(0, 1 - step / settings.max_steps)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """As in the reference, average over the masked tokens of each micro-batch, and weight micro-batches equally."""
        words, next_logits = model(batch, batch["labels"])
        pairs = F.cross_entropy(next_logits.float(), batch["next_sentence"], ignore_index=IGNORED, reduction="sum")
        return words * batch["loss_weights"][0] + pairs * batch["loss_weights"][1]

    @property
    def _rules_interval(self) -> int:
        return math.floor(0.05 * (230.23 * self.batching.global_size + 3_000_000) / 25_000) * 25_000

    @property
    def _has_rules_cadence(self) -> bool:
        return self.settings.eval_iter_samples in (None, self._rules_interval)

    def evaluation_steps(self) -> Iterator[int]:
        interval = max(self.settings.eval_iter_samples or self._rules_interval, self.batching.global_size)
        return (-(-samples // self.batching.global_size) for samples in count(interval, interval))

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        correct = (model(batch)[0].argmax(1) == batch["labels"]).long()
        zeros, owners = torch.zeros_like(batch["next_sentence"]), batch["masked_sample"]
        return zeros.index_add(0, owners, correct), zeros.index_add(0, owners, (batch["labels"] != IGNORED).long())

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
            **({"samples_in_a_row": round(self.inputs.rows.samples_in_a_row, 4)} if self.inputs.rows else {}),
        }

    def traits(self) -> dict[str, Any]:
        # Public BERT-large weights have the official shapes, so only the name tells the two apart.
        paths = [self.inputs.checkpoint.location, *(file.path for file in self.inputs.checkpoint.files)]
        official = any(path.name.startswith(_OFFICIAL_CHECKPOINT) for path in paths)
        lengths = filter(None, _stated_lengths(self.inputs.train, self.inputs.evaluation))
        return super().traits() | {
            "checkpoint": _OFFICIAL_CHECKPOINT if official else self.settings.model,
            "evaluation checksum": _known_checksum(self.inputs.evaluation)
            or self.official_traits["evaluation checksum"],
            "padded length": min(lengths, default=self.inputs.shape.positions),
            "cadence": "the rules'" if self._has_rules_cadence else f"every {self.settings.eval_iter_samples} samples",
        }

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Bert)
        weights.save(model, self.inputs.shape, folder)


def _find_rows(settings: BertSettings, train: Split, shape: BertShape) -> tuple[Rows | None, Obstacle | None]:
    packed = [shard for shard in train.shards if isinstance(shard, PackedFile)]
    return find_rows(settings, [shard.path for shard in train.shards], packed, shape.positions)


def _known_checksum(evaluation: Split) -> str | None:
    """An evaluation set that we built states its checksum. `verify_evaluation` stores that of any other."""
    if not evaluation.shards:
        return None
    return getattr(evaluation.shards[0], "checksum", None) or read_record(_checksum_entries(evaluation))


def _checksum_entries(evaluation: Split) -> list[Path]:
    return record_entries("bert-evaluation", [shard.path for shard in evaluation.shards])


def _stated_lengths(*splits: Split) -> list[int | None]:
    """Return each shard's row length, or None if its header has none."""
    return [getattr(shard, "length", None) for split in splits for shard in split.shards]


BENCHMARK = BertBenchmark
