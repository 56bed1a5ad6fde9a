"""BridgeTower's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.bridgetower import mini, weights
from mlperf_train.benchmarks.bridgetower.benchmark import BridgeTowerBenchmark, BridgeTowerInputs, find_splits
from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.benchmarks.bridgetower.settings import BridgeTowerSettings
from mlperf_train.benchmarks.bridgetower.text import byte_tokenizer
from mlperf_train.benchmarks.pairs.data import Pairs, open_table
from mlperf_train.benchmarks.pairs.table_base import Columns
from mlperf_train.data.digits import DIGIT_COUNTS
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Split
from mlperf_train.interface.estimator import Estimator, LocalInputs, SizeOnlySplit, SmallModel, size_only_splits
from mlperf_train.interface.memory import FP32, Memory, Precision, count_parameters
from mlperf_train.parallel.layout import Layout

_SHALLOW_LAYERS = 2
_GROUP_ROWS = 100  # The row group size that Hugging Face uses for images.
_DESCRIPTION = "Two people stand in an office, and one of them points at a very large bird that sits on the desk."


class BridgeTowerEstimator(Estimator[BridgeTowerBenchmark]):
    small_model = SmallModel(
        {"BATCHSIZE": 8, "MAX_SEQ_LENGTH": 16, "DROPOUT": 0},
        {"shape": mini.SHAPE},
        {"fp32": 1e-3, "bfloat16": 0.2},  # The contrastive loss subtracts similar embeddings, which magnifies rounding.
    )

    @staticmethod
    def assume(settings: BridgeTowerSettings, replicas: int, local_inputs: LocalInputs) -> BridgeTowerBenchmark:
        usual = None, mini.SHAPE if settings.mini else BridgeTowerShape()
        random = settings.mini and not settings.model
        checkpoint, shape = usual if random else local_inputs.weights(weights.find_weights, weights.PUBLISHED) or usual
        found = local_inputs.data(partial(find_splits, settings)) if settings.datadir else None
        traits = BridgeTowerBenchmark.official_traits
        train, evaluation = found or (map(SizeOnlySplit, DIGIT_COUNTS) if settings.mini else size_only_splits(traits))
        inputs = BridgeTowerInputs(train, evaluation, checkpoint, shape, byte_tokenizer())
        return BridgeTowerBenchmark(settings, inputs, replicas)

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return bridgetower_flops(self.benchmark.inputs.shape, self.benchmark.settings.max_seq_length)

    @property
    def layers(self) -> int:
        return self.benchmark.inputs.shape.layers

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        """The last cross-modal layer keeps only its inputs, keys and values."""
        shape, settings, width = self.benchmark.inputs.shape, self.benchmark.settings, precision.width
        words, patches, masks = settings.max_seq_length, shape.image_tokens, bool(settings.dropout)
        # A norm keeps its input, and its output for the next matmul.
        norm = (width if precision.one_graph else FP32) + width
        # QKV, the attention output, the activation's input and output and, in eager mode, its sigmoid.
        vision = shape.vision_hidden * (2 * norm + (4 + 4 * (2 if precision.one_graph else 3)) * width)
        text = shape.hidden * (2 * (FP32 + width + masks) + 4 * width) + 2 * shape.intermediate * width
        cross = text + shape.hidden * (FP32 + width + masks + 4 * width)
        kept = shape.layers * (patches * vision + words * text)
        kept += (words + patches) * ((shape.cross_layers - 1) * cross + shape.hidden * 4 * width)
        kept += shape.cross_layers * norm * (patches * shape.vision_hidden + (words + patches) * shape.hidden)
        count = count_parameters(weights.skeleton(shape))
        return Memory(count * FP32, count * FP32, 2 * count * FP32, self.benchmark.batching.micro * kept, count * width)

    def shallow_copy(self, settings: BridgeTowerSettings) -> BridgeTowerBenchmark:
        layers = min(self.benchmark.inputs.shape.cross_layers, _SHALLOW_LAYERS)
        shape = replace(self.benchmark.inputs.shape, layers=layers, cross_layers=layers)
        return self.benchmark.variant(settings, shape=shape)

    def on_photographs(self, photographs: Iterable[bytes], folder: Path) -> BridgeTowerBenchmark:
        path, columns, stream = folder / "train.parquet", Columns("image", "text"), iter(photographs)
        schema = pa.schema(zip(columns, (pa.binary(), pa.string()), strict=True))
        with pq.ParquetWriter(path, schema) as writer:
            while group := list(islice(stream, _GROUP_ROWS)):
                writer.write_table(pa.table([group, [_DESCRIPTION] * len(group)], schema=schema))
        table = open_table(path, columns)
        shard = Pairs(path, len(table), table, range(len(table)), unpacked=folder / "unpacked")
        return self.benchmark.variant(train=Split([shard]))


def bridgetower_flops(shape: BridgeTowerShape, words: int) -> float:
    """Count the FLOPs that are executed. They include the texts' padding, as in the published runs."""
    hidden, wide, vision, patches = shape.hidden, shape.intermediate, shape.vision_hidden, shape.image_tokens

    def attention(queries: int, keys: int, width: int = hidden) -> int:
        return 2 * width * (width * (queries + keys) + queries * keys)

    def crossing(text_queries: int, image_queries: int) -> int:
        queries = text_queries + image_queries
        both = (attention(own, keys) for own in (text_queries, image_queries) for keys in (words, patches))
        return sum(both) + queries * 2 * hidden * wide

    towers = attention(words, words) + words * 2 * hidden * wide
    towers += attention(patches, patches, vision) + patches * 8 * vision**2
    projections = shape.cross_layers * hidden * (words * hidden + patches * vision)
    crossings = (shape.cross_layers - 1) * crossing(words, patches) + crossing(1, 1)
    return 6 * (shape.layers * towers + projections + crossings) + 4 * 3 * shape.image_size**2 * vision


ESTIMATOR = BridgeTowerEstimator
