"""R-GAT's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlperf_train.benchmarks.rgat import mini
from mlperf_train.benchmarks.rgat.benchmark import RgatBenchmark, RgatInputs
from mlperf_train.benchmarks.rgat.conversion import split_counts
from mlperf_train.benchmarks.rgat.data import DTYPES
from mlperf_train.benchmarks.rgat.model import projects_first
from mlperf_train.benchmarks.rgat.schema import FULL, SEED_TYPE, Relation
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.benchmarks.rgat.sizes import WARMED_GROWTH, Shapes
from mlperf_train.data.loader import Batch
from mlperf_train.interface.estimator import Estimator, LocalInputs, SizeOnlySplit, SmallModel, size_only_splits
from mlperf_train.interface.memory import FP32, Memory, Precision
from mlperf_train.parallel.layout import Layout

_STEPS_OF_FEATURES = 3  # One is computed, one is queued, and one is being fetched.
_HIDDEN_COPIES = 3  # The sum over the relations, its activation and its gradient.
_GATHERS_KEPT = 0.35  # The compiler keeps about this share of the gathered rows, and gathers the others again.
_SHALLOW_BATCH = 256


class RgatEstimator(Estimator[RgatBenchmark]):
    small_model = SmallModel(
        {"HIDDEN_SIZE": 32, "NUM_HEADS": 4, "NUM_CLASSES": 16, "NEIGHBOURS": "4,3,2", "DROPOUT": 0, "BATCHSIZE": 16},
        {"counts": mini.COUNTS, "measured": None},
        {"fp32": 0.02, "bfloat16": 0.3},  # Rounding changes which side of the leaky ReLUs a value is on.
    )

    @staticmethod
    def assume(settings: RgatSettings, replicas: int, local_inputs: LocalInputs) -> RgatBenchmark:
        if not (inputs := local_inputs.data(lambda folder: RgatBenchmark.find_inputs(settings, folder))):
            of_mini = map(SizeOnlySplit, split_counts(mini.COUNTS.nodes[SEED_TYPE], settings.validation_frac))
            train, evaluation = of_mini if settings.mini else size_only_splits(RgatBenchmark.official_traits)
            inputs = RgatInputs(train, evaluation, None, mini.COUNTS if settings.mini else FULL)
        return RgatBenchmark(settings, inputs, replicas)

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        """Each relation projects its sources or its destinations, whichever are fewer."""
        shape, seeds = self.benchmark.shape, self.benchmark.batching.micro
        passes = self._attentions(self.benchmark.sizes.mean_levels(seeds))
        projected = sum(min(sources, destinations) * inputs for _, _, inputs, sources, destinations in passes)
        return 6 * shape.hidden * (projected / seeds + shape.classes)

    def _attentions(self, levels: Mapping[str, Sequence[float]]) -> Iterator[tuple[Relation, int, int, float, float]]:
        """Yield the relation, hops, input width, source rows and destination rows of each attention that is used."""
        shape = self.benchmark.shape
        for hops in range(shape.layers, 0, -1):
            for relation in self.benchmark.inputs.counts.relations:
                if destinations := sum(levels[relation.destination][:hops]):
                    inputs = shape.features if hops == shape.layers else shape.hidden
                    yield relation, hops, inputs, sum(levels[relation.source][: hops + 1]), destinations

    def trained_parameters(self) -> float:
        shape = self.benchmark.shape
        inputs = shape.features + (shape.layers - 1) * shape.hidden + 3 * shape.layers
        return shape.relations * shape.hidden * inputs + (shape.hidden + 1) * shape.classes

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        benchmark, settings, shape = self.benchmark, self.benchmark.settings, self.benchmark.shape
        shapes = benchmark.sizes.shapes(benchmark.batching.micro, WARMED_GROWTH)
        kept: list[float] = [sum(shapes.rows) * shape.features * precision.width]
        for relation, hops, inputs, sources, destinations in self._attentions(shapes.levels):
            slots = sum(
                each.rows * each.width for each in shapes.tables if each.relation == relation and each.hop < hops
            )
            gathered = slots * (_GATHERS_KEPT if precision.one_graph else 1)
            if projects_first(sources, destinations):
                kept.append((sources + gathered) * shape.hidden * FP32)
            else:
                kept.append((destinations * shape.heads + gathered) * inputs * precision.width)
        hidden = sum(sum(rows[:hops]) for rows in shapes.levels.values() for hops in range(1, shape.layers + 1))
        activations = sum(kept) + _HIDDEN_COPIES * hidden * shape.hidden * FP32
        usual, enlarged = self.batch_bytes(from_loader=False), self._bytes_of(shapes, self._row_bytes)
        in_flight = (_STEPS_OF_FEATURES - 1) * usual + enlarged
        in_graphs = (usual + enlarged) * settings.cuda_graphs  # Each CUDA graph has its own copy of its inputs.
        received = usual * (layout.dp > 1)
        working = (in_flight + in_graphs) * benchmark.batching.accumulation + received + max(kept[1:])
        if settings.cuda_graphs:  # Evaluation cannot use the memory that the graphs keep for their activations.
            evaluated = benchmark.sizes.shapes(benchmark.batching.evaluation, WARMED_GROWTH)
            working += (kept[0] + 2 * max(kept[1:])) * sum(evaluated.rows) / sum(shapes.rows)
        weights = self.trained_parameters() * FP32
        resident = self._feature_bytes / layout.dp if self._features_on_device else 0
        return Memory(weights, weights, 2 * weights, activations, working + resident)

    def batch_bytes(self, from_loader: bool) -> float:
        """The loader's batches have a request and a place for each node, in place of its features."""
        shapes = self.benchmark.sizes.shapes(self.benchmark.batching.micro)
        return self._bytes_of(shapes, 8 if from_loader else self._row_bytes)

    @staticmethod
    def _bytes_of(shapes: Shapes, for_each_row: int) -> int:
        return 4 * sum(shapes.slots) + sum(shapes.rows) * for_each_row

    def resident_bytes(self, layout: Layout, ranks: int) -> float:
        counts, seeds = self.benchmark.inputs.counts, len(self.benchmark.inputs.train)
        features = 0 if self._features_on_device else self._feature_bytes / layout.dp
        return sum(map(counts.relation_bytes, counts.relations)) + 8 * seeds + ranks * features

    @property
    def _features_on_device(self) -> bool:
        return self.benchmark.settings.feature_memory == "device" and self.benchmark.settings.device != "cpu"

    @property
    def _row_bytes(self) -> int:
        return self.benchmark.shape.features * DTYPES[self.benchmark.settings.feature_dtype].itemsize

    @property
    def _feature_bytes(self) -> int:
        return sum(self.benchmark.inputs.counts.nodes.values()) * self._row_bytes

    def memory_remedies(self) -> list[str]:
        return ["lower BATCHSIZE"] + ["set FEATURE_DTYPE=fp8"] * (self.benchmark.settings.feature_dtype != "fp8")

    def shallow_copy(self, settings: RgatSettings) -> RgatBenchmark:
        smaller = settings.batch_changes(min(_SHALLOW_BATCH, settings.micro_batch))
        return RgatBenchmark(replace(settings, **smaller), self.benchmark.inputs, replicas=1)  # type: ignore[arg-type]


ESTIMATOR = RgatEstimator
