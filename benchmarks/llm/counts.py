"""Count what the first rank of a Llama computes and sends in a step."""

import math

from mlperf_train.benchmarks.llm.weights import LlamaSpec
from mlperf_train.data.order import Batching
from mlperf_train.interface.memory import Precision
from mlperf_train.interface.step_counts import StepCounts, weight_bytes
from mlperf_train.ops.fp8 import TorchMatmuls
from mlperf_train.parallel.layout import Layout


def llama_counts(spec: LlamaSpec, batching: Batching, precision: Precision, layout: Layout, summed: int) -> StepCounts:
    shape, width, tp, passes = spec.shape, precision.width, layout.tp, batching.accumulation
    layers, tokens = shape.layers / layout.pp, batching.per_replica * spec.length / layout.cp
    query, key, _ = shape.qkv_sizes
    blocks = layers * shape.hidden * (2 * query + 2 * key + 3 * shape.intermediate) / tp
    table = shape.vocabulary * shape.hidden
    tables = table * (2 if layout.pp == 1 and not shape.tied_head else 1) / (tp if spec.splits_words(tp) else 1)

    products = 2 if spec.adapters else 3  # A frozen matrix needs no gradient of its own.
    attention = (3 + spec.recompute) * 2 * layers * query / tp * spec.length
    work = (
        tokens * 2 * (products + spec.recompute) * blocks,
        tokens * (attention + 2 * products * table / tp / layout.pp),
        tokens / tp * shape.hidden * layers * (1 + spec.recompute / 3),
    )

    if spec.adapters:
        trained = layers * spec.adapters.rank * (2 * shape.hidden + (2 * query + 2 * key) / tp)
        frozen = blocks + tables if layout.uses_fsdp or layout.zero_stage == 3 else 0
        gathered = (trained + frozen) * width
    else:
        in_fp8 = layout.sharding == "optimizer" and isinstance(precision.kernels.matmuls, TorchMatmuls)
        trained, gathered = blocks + tables, blocks * (1 if in_fp8 else width) + tables * width

    runs = 2 + spec.recompute  # Each pass over a block has the same collectives.
    for_tp = (4 * runs * layers + 4 * spec.splits_words(tp) / layout.pp) * (tp > 1)
    for_cp, key_copies = 2 * runs * layers * (layout.cp > 1), layout.cp // math.gcd(shape.kv_heads // tp, layout.cp)
    sent = tokens * width * (for_tp * shape.hidden + for_cp * (query + key * key_copies) / tp)
    exchanged = weight_bytes(layout, trained, gathered, summed, passes)
    return StepCounts(*work, trained / layout.shard_size, *exchanged, sent, round(passes * (for_tp + for_cp)))
