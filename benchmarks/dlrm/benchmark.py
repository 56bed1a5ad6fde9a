"""DLRM's batches, loss, schedule, metric and log keys."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.dlrm import mini
from mlperf_train.benchmarks.dlrm.auc import Auc
from mlperf_train.benchmarks.dlrm.data import find_clicks, is_prepared
from mlperf_train.benchmarks.dlrm.layout import CRITEO, MAX_INDEX, RowLayout
from mlperf_train.benchmarks.dlrm.model import Dlrm, DlrmShape, torchrec_names
from mlperf_train.benchmarks.dlrm.own_logs import conversion_of, converted_rows
from mlperf_train.benchmarks.dlrm.settings import DlrmSettings
from mlperf_train.benchmarks.dlrm.sharding import shard
from mlperf_train.benchmarks.dlrm.shards import check_rows
from mlperf_train.data.conversion import Conversion
from mlperf_train.data.loader import Batch
from mlperf_train.data.order import Sequential
from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.split import Sample, read_through
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.ops.adagrad import Adagrad
from mlperf_train.parallel.layout import Layout
from mlperf_train.weights.save import save_weights

EPSILON = 1e-8


@dataclass(frozen=True)
class DlrmInputs(Inputs):
    layout: RowLayout
    is_verified: bool = False


class DlrmBenchmark(Benchmark[DlrmSettings, DlrmInputs]):
    useful_workers = 8
    loads_in_threads = True
    has_local_modules = True
    official_traits: ClassVar[dict[str, Any]] = {
        "model": DlrmShape(),
        "training samples": 4_195_197_692,
        "evaluation samples": 89_137_319,
        "NUMEPOCHS": 1,
        "EVALS_PER_EPOCH": 20,
    }
    mini_traits: ClassVar[dict[str, Any]] = {"model": DlrmShape(rows=mini.LAYOUT.rows, width=16), "EVALS_PER_EPOCH": 10}

    def __init__(self, settings: DlrmSettings, inputs: DlrmInputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        layout = inputs.layout
        rows = tuple(min(each, settings.max_table_rows or each) for each in layout.rows)
        self.shape, self._limits = (
            DlrmShape(layout.dense, rows, layout.lookups, settings.embedding_dim),
            layout.limits(),
        )
        self._steps_per_epoch = max(1, len(inputs.train) // self.batching.global_size)

    @staticmethod
    def find_conversion(settings: DlrmSettings, datadir: Path) -> Conversion | None:
        return None if is_prepared(datadir) else conversion_of(datadir, settings.evaldir)

    @staticmethod
    def find_inputs(settings: DlrmSettings, datadir: Path | None) -> DlrmInputs:
        folder = datadir and converted_rows(datadir)  # A conversion takes in EVALDIR's logs too.
        train, evaluation, layout = find_clicks(folder, settings.evaldir if folder == datadir else None)
        return DlrmInputs(train, evaluation, None, layout)

    @staticmethod
    def build_mini_data(settings: DlrmSettings, folder: Path) -> None:
        mini.write_mini_data(folder)

    def has_published_form(self) -> bool:
        """The mini's rows and a user's have the official files' names, and other tables."""
        layout = self.inputs.layout
        return (layout.dense, layout.rows, layout.lookups) == (CRITEO.dense, CRITEO.rows, CRITEO.lookups)

    def verify_evaluation(self) -> None:
        shards, labels = self.inputs.evaluation.shards, set()
        for block in read_through(shards):
            labels |= {*self.collate([block], None)["labels"].unique().tolist()}
            if len(labels) > 1:
                return
        raise InputError(f"the evaluation set in {shards[0].path} needs rows with a click and without one, for an AUC")

    def on_verified_data(self) -> "DlrmBenchmark":
        """The checks cost as much as the read. Without them no index can stray, since it counts modulo the rows."""
        return self.variant(is_verified=True)

    def order(self, count: int, seed: int) -> Sequential:
        return Sequential(count, seed)  # The rules forbid any shuffling beyond that of the prepared files.

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        for block in () if self.inputs.is_verified else samples:
            check_rows(block, self.inputs.layout, self._limits)
        blocks = [block["rows"] for block in samples]
        return self._batch(blocks[0] if len(blocks) == 1 else torch.cat(blocks))

    def _batch(self, rows: Tensor) -> Batch:
        """The indices stay in the rows as they were read, which saves the host a copy of nearly all the data."""
        values = rows.numpy()
        labels, dense = values[:, 0].astype(np.float32), values[:, 1 : 1 + self.shape.dense].view(np.float32).copy()
        return {"labels": torch.from_numpy(labels), "dense": torch.from_numpy(dense), "rows": rows}

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        """The indices are uniform. Real ones repeat more, so they touch less memory."""
        shape = self.shape
        labels = (torch.arange(size)[:, None] + torch.randint(2, (), generator=generator)) % 2
        dense = 1 + 3 * torch.rand(size, shape.dense, generator=generator)
        sizes = zip(shape.rows, shape.lookups, strict=True)
        bags = [torch.randint(rows, (size, lookups), generator=generator) for rows, lookups in sizes]
        return self._batch(torch.cat([labels, dense.view(torch.int32), *bags], dim=1).int())

    def build_model(self, backend: Backend) -> nn.Module:
        if errors := self.layout_errors(Layout(self.batching.replicas)):
            raise InputError("; ".join(errors))
        return Dlrm(self.shape, backend)

    def layout_errors(self, layout: Layout) -> list[str]:
        """The kernels count a rank's rows and its lookups in 32 bits, and everything else in 64."""
        shape = self.shape
        sharding = shard(shape.rows, shape.lookups, shape.width, layout.dp)
        counts = {
            "rows of tables; set MAX_TABLE_ROWS": max(sharding.totals(shape.rows)),
            "lookups in a step; lower BATCHSIZE": max(sharding.totals(shape.lookups)) * self.batching.global_size,
        }
        return [f"a rank would have more than {MAX_INDEX:,} {what}" for what, n in counts.items() if n > MAX_INDEX]

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, Dlrm)
        return [model.network]

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return Adagrad(parameters, EPSILON)

    @property
    def last_step(self) -> int:
        """The official data may be read only once, so its last partial batch is dropped. A user's rows are all used."""
        if has_official_counts(self.inputs.train, self.inputs.evaluation, self.official_traits):
            return self.settings.numepochs * self._steps_per_epoch
        return self.steps_for(self.settings.numepochs)

    def learning_rate(self, step: int) -> float:
        return self.settings.lr

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(self._logits(model, batch), batch["labels"], reduction="sum")

    def _logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch["dense"], batch["rows"][:, 1 + self.shape.dense :])

    def evaluation_steps(self) -> Iterator[int]:
        interval = max(1, self._steps_per_epoch // self.settings.evals_per_epoch)
        return count(interval, interval)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._logits(model, batch).sigmoid(), batch["labels"]

    def build_metric(self, backend: Backend) -> Auc:
        return Auc(self.settings.facts.metric)

    def epoch_num(self, step: int) -> float:
        return step / self._steps_per_epoch

    def hyperparameters(self) -> dict[str, Any]:
        return {
            "opt_name": "adagrad",
            "opt_base_learning_rate": self.settings.lr,
            "opt_adagrad_epsilon": EPSILON,
            "opt_adagrad_learning_rate_decay": 0,
            "opt_adagrad_initial_accumulator_value": 0,
            "opt_weight_decay": 0,
            "opt_learning_rate_warmup_steps": 0,
            "opt_learning_rate_decay_start_step": 0,
            "opt_learning_rate_decay_steps": 0,
        }

    def save(self, model: nn.Module, folder: Path) -> None:
        """The tables save themselves."""
        assert isinstance(model, Dlrm)
        save_weights(folder, torchrec_names(model.network), asdict(self.inputs.layout) | asdict(self.shape))


BENCHMARK = DlrmBenchmark
