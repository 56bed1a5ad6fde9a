"""What one rank computes and sends in a training step. test_step_counts.py compares the counts with traced steps."""

from typing import NamedTuple

from mlperf_train.interface.memory import FP32
from mlperf_train.parallel.layout import Layout


class StepCounts(NamedTuple):
    """A collective's bytes are those of its whole tensor, twice for an all-reduce."""

    matmul_flops: float  # In the blocks' matmuls, which FP8 and FP4 apply to. Recomputation counts.
    other_flops: float
    hidden_values: float  # Tokens x width x layers, which measures the work that is bound by memory.
    updated_weights: float
    shard_bytes: float  # Weights and gradients, among the ranks that shard one copy of them.
    copy_bytes: float  # Gradients, between the copies.
    activation_bytes: float = 0  # For TP and CP.
    activation_collectives: int = 0


def weight_bytes(layout: Layout, trained: float, gathered: float, summed: int, passes: int) -> tuple[float, float]:
    """Return `shard_bytes` and `copy_bytes` for a rank with `trained` weights in its part of the model.

    A gather of them takes `gathered` bytes, each gradient has `summed` bytes, and a step has `passes` micro-batches.
    """
    if layout.uses_fsdp or layout.zero_stage:
        summed = FP32
    passes = passes if layout.pp == 1 else 1
    gathers = 2 * passes if (layout.uses_fsdp and layout.pp == 1) or layout.zero_stage == 3 else 1
    has_copies = layout.shard_size < layout.dp * layout.cp
    among_shards = (gathers * gathered + passes * summed * trained) * (layout.shard_size > 1)
    return among_shards, 2 * summed * trained / layout.shard_size * has_copies
