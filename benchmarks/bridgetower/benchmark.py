"""BridgeTower's batches, loss, schedule, metric and log keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.bridgetower import mini, text, weights
from mlperf_train.benchmarks.bridgetower.model import BridgeTower, BridgeTowerShape
from mlperf_train.benchmarks.bridgetower.retrieval import image_key, require_wrong_answers, retrieval_accuracy
from mlperf_train.benchmarks.bridgetower.settings import BridgeTowerSettings
from mlperf_train.benchmarks.bridgetower.splits import find_pairs
from mlperf_train.benchmarks.pairs.table_base import Columns
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.views import CenterCrop
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample, Split, read_through
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.interface.images import ImageBenchmark
from mlperf_train.interface.metric import Metric, WholeSetMetric
from mlperf_train.ops.optim import AdamWOptions


@dataclass(frozen=True)
class BridgeTowerInputs(Inputs):
    shape: BridgeTowerShape
    tokenizer: Tokenizer


class BridgeTowerBenchmark(ImageBenchmark[BridgeTowerSettings, BridgeTowerInputs]):
    useful_workers = 8
    clip_norm = 1.0
    official_traits: ClassVar[dict[str, Any]] = {
        "model": BridgeTowerShape(),
        "training samples": 9792,
        "evaluation samples": 531,
        "MAX_SEQ_LENGTH": 128,
        "DROPOUT": 0.1,
        "NUMEPOCHS": 5,
        "micro-batch": 48,
    }
    mini_traits: ClassVar[dict[str, Any]] = {"model": mini.SHAPE, "MAX_SEQ_LENGTH": 16, "DROPOUT": 0.1}

    def __init__(self, settings: BridgeTowerSettings, inputs: BridgeTowerInputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        if settings.max_seq_length > (longest := inputs.shape.longest_text):
            raise InputError(f"MAX_SEQ_LENGTH={settings.max_seq_length} is more than the model's {longest} positions")

    @staticmethod
    def find_inputs(settings: BridgeTowerSettings, datadir: Path | None) -> BridgeTowerInputs:
        splits = find_splits(settings, datadir)
        if settings.mini and not settings.model:
            return BridgeTowerInputs(*splits, None, mini.SHAPE, text.byte_tokenizer())
        checkpoint, shape = weights.find_weights(settings.model)
        return BridgeTowerInputs(*splits, checkpoint, shape, text.read_tokenizer(checkpoint.folder, shape))

    @staticmethod
    def build_mini_data(settings: BridgeTowerSettings, folder: Path) -> None:
        mini.write_digits(folder)

    def verify_weights(self) -> None:
        if self.inputs.checkpoint:
            weights.load(weights.skeleton(self.inputs.shape), self.inputs.checkpoint)

    def verify_evaluation(self) -> None:
        samples = read_through(self.inputs.evaluation.shards)
        require_wrong_answers({(self._tokens(each["text"]), tuple(image_key(each["image"]))) for each in samples})

    @property
    def images(self) -> ImagePipeline:
        view = CenterCrop(self.inputs.shape.image_size, "bicubic", self.inputs.shape.image_size, as_displayed=True)
        return ImagePipeline(self.settings.decoder, view, view)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return text.truncating(self.inputs.tokenizer, self.settings.max_seq_length)

    def _tokens(self, caption: str) -> tuple[int, ...]:
        """Drop any padding token that a caption spells out, since the model would treat it as padding."""
        return tuple(token for token in self._tokenizer.encode(caption).ids if token != self.inputs.shape.pad_token)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        pad, length = self.inputs.shape.pad_token, self.settings.max_seq_length
        rows = (list(self._tokens(sample["text"])) for sample in samples)
        return self.images.collate(samples, seeds) | {
            "tokens": torch.tensor([row + [pad] * (length - len(row)) for row in rows]),
            "image_keys": torch.tensor([image_key(sample["image"]) for sample in samples]),
        }

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        shape, length = self.inputs.shape, self.settings.max_seq_length
        tokens = torch.randint(shape.pad_token + 1, shape.vocabulary, (size, length), generator=generator)
        padding = torch.arange(length) > torch.randint(length, (size, 1), generator=generator)
        pixels = (size, shape.image_size, shape.image_size, 3)
        return {
            "pixels": torch.randint(256, pixels, dtype=torch.uint8, generator=generator),
            "tokens": tokens.masked_fill(padding, shape.pad_token),
            "image_keys": torch.tensor([image_key(str(row).encode()) for row in range(size)]),
        }

    def build_model(self, backend: Backend) -> nn.Module:
        model = weights.skeleton(self.inputs.shape, self.settings.dropout, backend.kernels)
        model.to_empty(device=backend.device)
        if self.inputs.checkpoint:
            weights.load(model, self.inputs.checkpoint)
        else:
            model.randomize()
        return model

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        """The last cross-modal layer computes only one token, so compiling it gains nothing."""
        assert isinstance(model, BridgeTower)
        crossing = [*model.cross_text_layers[:-1], *model.cross_image_layers[:-1]]
        return [*model.text_layers, *model.vision_layers, model.projection, *model.bridges, *crossing]

    @property
    def adamw(self) -> AdamWOptions:
        return AdamWOptions(self.settings.wd, epsilon=self.settings.adam_epsilon)

    def learning_rate(self, step: int) -> float:
        warm_up = self.settings.warmup_steps
        fraction = step / warm_up if step < warm_up else (self.last_step - step) / max(1, self.last_step - warm_up)
        return self.settings.lr * max(0, fraction)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch["pixels"], batch["tokens"])

    def evaluation_steps(self) -> Iterator[int]:
        period = self.settings.eval_period or self.settings.numepochs
        return map(self.steps_for, count(period, period))

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, ...]:
        assert isinstance(model, BridgeTower)
        return *model.embed(batch["pixels"], batch["tokens"]), batch["tokens"], batch["image_keys"]

    def build_metric(self, backend: Backend) -> Metric:
        return WholeSetMetric(self.settings.facts.metric, backend, retrieval_accuracy)

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {"max_sequence_length": self.settings.max_seq_length}

    def traits(self) -> dict[str, Any]:
        return super().traits() | {"micro-batch": self.batching.micro}

    def save(self, model: nn.Module, folder: Path) -> None:
        weights.save(model.state_dict(), self.inputs.shape, self.settings.dropout, folder)
        text.save_tokenizer(self.inputs.tokenizer, folder)


def find_splits(settings: BridgeTowerSettings, datadir: Path | None) -> tuple[Split, Split]:
    return find_pairs(datadir, Columns(settings.image_column, settings.text_column), settings.held_out)


BENCHMARK = BridgeTowerBenchmark
