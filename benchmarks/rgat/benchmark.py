"""R-GAT's batches, loss, schedule, metric and log keys."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.rgat import mini
from mlperf_train.benchmarks.rgat.conversion import find_conversion
from mlperf_train.benchmarks.rgat.data import DTYPES, Prepared
from mlperf_train.benchmarks.rgat.model import Network, Rgat, RgatShape, geometric_names
from mlperf_train.benchmarks.rgat.order import ComputedShuffle
from mlperf_train.benchmarks.rgat.schema import FULL, SEED_TYPE, GraphCounts, types_by_level
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.benchmarks.rgat.sizes import Sizes
from mlperf_train.benchmarks.rgat.stage import NeighbourStage
from mlperf_train.benchmarks.rgat.synthetic import synthetic_subgraph
from mlperf_train.data.conversion import Conversion
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample
from mlperf_train.errors import InputError, reading
from mlperf_train.interface.benchmark import Benchmark, Inputs
from mlperf_train.weights.save import save_weights


@dataclass(frozen=True)
class RgatInputs(Inputs):
    counts: GraphCounts
    folder: Path | None = None
    measured: dict[str, Any] | None = None  # The fields of `Sizes` that `prepare` has measured.


class RgatBenchmark(Benchmark[RgatSettings, RgatInputs]):
    useful_workers = 12
    evaluates_with_seeds = True
    official_traits: ClassVar[dict[str, Any]] = {
        "model": RgatShape(),
        "papers": FULL.nodes[SEED_TYPE],
        "training samples": 94_605_581,
        "evaluation samples": 788_379,
        "NEIGHBOURS": "15,10,5",
        "DROPOUT": 0.2,
        "EVAL_FREQUENCY": 0.05,
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "model": RgatShape(mini.COUNTS.features, hidden=64, classes=mini.GROUPS**2),
        "NEIGHBOURS": "5,3,2",
        "DROPOUT": 0.2,
        "EVAL_FREQUENCY": 0.05,
        "VALIDATION_FRAC": 0.025,
    }

    def __init__(self, settings: RgatSettings, inputs: RgatInputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        counts, hops = inputs.counts, len(settings.fan_out)
        self.sizes = Sizes(counts, settings.fan_out, **inputs.measured or {})
        self.shape = RgatShape(
            counts.features, settings.hidden_size, settings.num_heads, hops, settings.num_classes, len(counts.relations)
        )
        self._steps_per_epoch = self.steps_for(1)

    @staticmethod
    def find_conversion(settings: RgatSettings, datadir: Path) -> Conversion | None:
        return find_conversion(settings, datadir)

    @staticmethod
    def find_inputs(settings: RgatSettings, datadir: Path | None) -> RgatInputs:
        if not (datadir and datadir.is_dir()):
            state = f"={datadir} is not a folder" if datadir else " is not set"
            raise InputError(f"DATADIR{state}: it must hold IGBH, which `mlperf-train prepare --download` fetches")
        while conversion := find_conversion(settings, datadir):
            if conversion.missing():
                raise InputError(f"{datadir} is not prepared: `mlperf-train prepare` will {conversion.description}")
            datadir = conversion.folder
        prepared = Prepared(datadir, settings)
        with reading(prepared.sizes):
            measured, counts = json.loads(prepared.sizes.read_text()), prepared.counts()
        return RgatInputs(*prepared.splits(counts), None, counts, datadir, measured)

    @staticmethod
    def build_mini_data(settings: RgatSettings, folder: Path) -> None:
        mini.write_mini_data(folder)

    def order(self, count: int, seed: int) -> ComputedShuffle:
        return ComputedShuffle(count, seed)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        """The device stage adds the neighbours."""
        papers, classes = self.inputs.counts.nodes[SEED_TYPE], self.shape.classes
        for sample in samples:
            if not (0 <= sample["paper"] < papers and 0 <= sample["label"] < classes):
                raise InputError(f"{sample['origin']} is damaged: delete its folder, and run `mlperf-train prepare`")
        return {f"{name}s": torch.tensor([sample[name] for sample in samples]) for name in ("paper", "label")}

    def open_device_stage(self, backend: Backend, batch_size: int, training: bool) -> NeighbourStage:
        assert self.inputs.folder
        prepared = Prepared(self.inputs.folder, self.settings)
        return NeighbourStage(prepared, self.sizes, backend, batch_size, self.batching.replicas)

    def synthetic_batch(self, size: int, generator: torch.Generator, growth: int = 0) -> Batch:
        batch = synthetic_subgraph(self.sizes, size, growth, DTYPES[self.settings.feature_dtype], generator)
        return batch | {"labels": torch.randint(self.shape.classes, (size,), generator=generator)}

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        """A new shape would compile on the clock, and need a second set of activations beside the CUDA graph's."""
        return (self.synthetic_batch(size, generator, growth) for growth in self.sizes.warmed_growths(size))

    def build_model(self, backend: Backend) -> nn.Module:
        relations = self.inputs.counts.relations
        network = Network(self.shape, relations, backend.kernels, self.settings.dropout).to(backend.device)
        return Rgat(network, sorted(types_by_level(relations, self.shape.layers)[-1]), backend.compute_dtype)

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        return [model.get_submodule("network")]

    @property
    def last_step(self) -> int:
        return self.settings.numepochs * self._steps_per_epoch

    def learning_rate(self, step: int) -> float:
        return self.settings.lr

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch).float(), batch["labels"], reduction="sum")

    def evaluation_steps(self) -> Iterator[int]:
        """As in the reference, the interval is rounded down, and each epoch counts anew."""
        epoch = self._steps_per_epoch
        interval = max(1, int(epoch * self.settings.eval_frequency))
        return (start + step for start in count(0, epoch) for step in range(interval, epoch + 1, interval))

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor]:
        return (model(batch).argmax(1) == batch["labels"],)

    def epoch_num(self, step: int) -> float:
        return round(step / self._steps_per_epoch, 2)

    def hyperparameters(self) -> dict[str, Any]:
        """The default optimizer has no weight decay, which makes it Adam."""
        values = {"opt_name": "adam", "opt_base_learning_rate": self.settings.lr}
        if self.batching.replicas > 1:  # The ranks exchange features.
            values["lowest_numerical_precision_in_comm"] = self.settings.feature_dtype
        return values

    def traits(self) -> dict[str, Any]:
        own = {"papers": self.inputs.counts.nodes[SEED_TYPE], "NEIGHBOURS": ",".join(map(str, self.settings.fan_out))}
        return super().traits() | own | {"model": self.shape}

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Rgat)
        relations = self.inputs.counts.relations
        config = asdict(self.shape) | {"relations": relations, "neighbours": self.settings.fan_out}
        save_weights(folder, geometric_names(model.network, relations), config)


BENCHMARK = RgatBenchmark
