"""The tensors that a Llama step holds on one rank. tests/test_full_size.py holds this against traces of the step."""

from dataclasses import dataclass
from typing import NamedTuple

from mlperf_train.models.chunked_loss import CHUNK_TOKENS
from mlperf_train.models.llama import LlamaShape
from mlperf_train.parallel.layout import Layout

FP32 = 4


class Memory(NamedTuple):
    """Bytes at the peak of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    working: float  # Gathered weights, communication buffers, logits, and the block being computed.

    @property
    def gib(self) -> float:
        return sum(self) / 2**30


@dataclass(frozen=True)
class LlamaStep:
    shape: LlamaShape
    length: int
    lora_rank: int  # 0 when every weight is trained.
    rows: int  # In a micro-batch.
    micro_batches: int
    recompute: bool
    width: int  # Bytes of a value in the compute precision.


def llama_memory(step: LlamaStep, layout: Layout) -> Memory:
    return max((_on_rank(step, layout, rank) for rank in range(layout.pp)), key=sum)


def _on_rank(step: LlamaStep, layout: Layout, rank: int) -> Memory:
    shape, width = step.shape, step.width
    stages = layout.stages(shape.layers)[rank :: layout.pp]
    layers = sum(map(len, stages))
    h, q, qkv, mlp = shape.hidden, shape.qkv_sizes[0], sum(shape.qkv_sizes), shape.intermediate
    block = h * (qkv + q + 3 * mlp) / layout.tp + 2 * h
    tables = (rank == 0) + (rank == layout.pp - 1 and not (shape.tied_head and rank == 0))
    base = layers * block + tables * shape.vocabulary * h
    frozen, trained = (base, layers * step.lora_rank * (2 * h + (qkv + q) / layout.tp)) if step.lora_rank else (0, base)
    shards = layout.shard_size
    weight_shards = 1 if layout.sharding in ("zero1", "zero2") else shards
    tokens = step.rows * step.length / layout.cp
    kept = tokens * width * (4 * h + qkv + 2 * q + 3 * mlp) / layout.tp
    held = tokens * width * h / layout.tp if step.recompute else kept
    in_flight = min(step.micro_batches, layout.pp - rank)
    working = kept + CHUNK_TOKENS * shape.vocabulary * 8 + (2 * block * width if weight_shards > 1 else 0)
    if layout.pp > 1 and shards > 1:
        working += base * width + trained * FP32
    weights = frozen * width / weight_shards + trained * FP32 / shards
    return Memory(weights, trained * FP32 / shards, 2 * trained * FP32 / shards, held * layers * in_flight, working)
