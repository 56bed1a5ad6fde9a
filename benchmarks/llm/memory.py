"""Count the tensors that a Llama step holds on one rank. test_full_size.py compares the count with traced steps."""

from mlperf_train.backends.deepspeed import LARGEST_BUCKET
from mlperf_train.benchmarks.llm.weights import LlamaSpec
from mlperf_train.data.order import Batching
from mlperf_train.interface.memory import FP32, Memory, Precision
from mlperf_train.ops.chunked_loss import chunk_tokens
from mlperf_train.ops.fp8 import TorchMatmuls
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.schedule import pipeline_schedule


def llama_memory(spec: LlamaSpec, batching: Batching, precision: Precision, layout: Layout) -> Memory:
    return max((_Rank(spec, batching, precision, layout, index).peak() for index in range(layout.pp)), key=sum)


class _Rank:
    """One pipeline rank. Its attributes count tensor elements, and its methods return bytes."""

    def __init__(self, spec: LlamaSpec, batching: Batching, precision: Precision, layout: Layout, index: int) -> None:
        self.spec, self.precision, self.layout, self.index = spec, precision, layout, index
        self.micro_batches = batching.accumulation
        self.shape = shape = spec.shape
        self.width, self.low = precision.width, precision.low
        self.stages = layout.stages(shape.layers)
        self.layers = sum(map(len, self.stages[index :: layout.pp]))
        self.is_last = index == layout.pp - 1
        self.tokens = batching.micro * spec.length / (layout.tp * layout.cp)

        attention = (sum(shape.qkv_sizes) + shape.qkv_sizes[0]) / layout.tp
        self.block = shape.hidden * (attention + 3 * shape.intermediate / layout.tp + 2)
        self.word_shards = layout.tp if spec.splits_words(layout.tp) else 1
        self.table = shape.vocabulary * shape.hidden / self.word_shards
        self.tables = self.table * ((index == 0) + (self.is_last and not (shape.tied_head and index == 0)))
        self.base = self.layers * self.block + self.tables
        adapters = spec.adapters
        self.trains_base = adapters is None
        self.trained = self.layers * adapters.rank * (2 * shape.hidden + attention) if adapters else self.base

        self.fsdp, self.sharded_optimizer = layout.uses_fsdp, layout.sharding == "optimizer" and self.trains_base
        self.gathers_blocks = (self.fsdp and layout.pp == 1) or layout.zero_stage == 3
        self.data_parallel = not (layout.divides_model or layout.zero_stage)
        # Without sharding, autocast makes a bf16 copy of each trained matrix in every forward pass.
        sharded = self.fsdp or layout.zero_stage or self.sharded_optimizer
        self.cast = self.width * (self.trains_base and self.width < FP32 and not sharded)
        matmuls = precision.kernels.matmuls
        self.kept_fp8 = 1 + matmuls.keeps_transposes if isinstance(matmuls, TorchMatmuls) else 0  # Bytes of a weight.
        # Transformer Engine then quantizes each weight once in a step, and all micro-batches share that copy.
        self.shares_copies = self.sharded_optimizer and self.micro_batches > 1
        self.compact = not (self.trains_base or self.fsdp or layout.zero_stage)  # Frozen weights can be stored in FP8.

    def peak(self) -> Memory:
        """Return the most memory in use at the end of loading, of the forward pass or of the backward pass."""
        layout, gradients = self.layout, self._gradients()
        weights, moments, persistent = self._weights(), 2 * FP32 * self.trained / layout.shard_size, self._persistent()
        holds_gradients = self.micro_batches > 1 or layout.zero_stage or (self.data_parallel and layout.dp > 1)
        after_forward = persistent + max(self._loss(), self._block_backward(), self._block_forward())
        return max(
            Memory(weights, 0, 0, 0, self.compact * (self.block * self.width + self._quantizing(self.shape.hidden))),
            Memory(weights, gradients if holds_gradients else 0, moments, self._activations(), after_forward),
            Memory(weights, gradients, moments, 0, persistent + max(self._block_backward(), self._tables_backward())),
            key=sum,
        )

    def _weights(self) -> float:
        layout, width = self.layout, self.width
        stored = (self.kept_fp8 or self.low.frozen) if self.low and self.compact else width
        size = 0 if self.trains_base else self.layers * self.block * stored + self.tables * width
        size += self.trained * width if layout.zero_stage else 0  # DeepSpeed keeps these beside their fp32 masters.
        size += (self.layers * self.block * (self.kept_fp8 or width) + self.tables * width) * self.sharded_optimizer
        size += self.layers * self.block * self.low.weight_copy if self.low and self.shares_copies else 0
        whole = layout.zero_stage in (1, 2) or layout.sharding == "optimizer"
        return size / (1 if whole else layout.shard_size) + self.trained * FP32 / layout.shard_size

    def _gradients(self) -> float:
        layout, whole = self.layout, self.trained * FP32
        # A chunk's gradients stay unsharded until its last micro-batch.
        if (self.fsdp or self.sharded_optimizer) and layout.pp > 1:
            return whole if self.micro_batches > layout.pp else whole / layout.chunks
        return whole if layout.zero_stage == 1 else whole / layout.shard_size

    def _persistent(self) -> float:
        """Count the buffers that exist throughout the step."""
        width = self.width
        if self.layout.zero_stage:
            return min(self.trained, LARGEST_BUCKET) * (FP32 + width) + self.tables * width * self.gathers_blocks
        return (self.tables if self.gathers_blocks else self.base) * width * self.fsdp

    def _kept_by_block(self) -> float:
        """Count one block's saved activations for one micro-batch. Compiled blocks recompute the cheap ones."""
        shape, width, low, compiled = self.shape, self.width, self.low, self.precision.one_graph
        query, key, _ = shape.qkv_sizes
        size: float = shape.intermediate * (2 if self.spec.fp8_activations else width * (2 if compiled else 3))
        saves_memory = compiled and self.spec.fp8_activations and not self.spec.recompute
        size += width * (sum(shape.qkv_sizes) + (query + key) * (not saves_memory) + query)  # QKV, RoPE, attention.
        size += 2 * shape.hidden * (width if compiled else FP32 * (1 + self.trains_base))  # For the norms.
        if self.trains_base:  # The matrices' inputs.
            inputs = shape.intermediate + 2 * shape.hidden * self.layout.tp
            size += low.activation * (inputs + query) if low else width * (inputs + query * (self.layout.cp > 1))
        else:  # Each adapter's input, and its dropout mask.
            size += (width * (not saves_memory) + (1 if compiled else width)) * (shape.hidden + query)
        copy = low.weight_copy * (not self.compact and not self.shares_copies) if low else self.cast
        return self.tokens * size + self.block * copy

    def _activations(self) -> float:
        """Count the most activations that the pipeline schedule holds at once. It repeats after the first rounds."""
        layout, passed_on = self.layout, self.tokens * self.shape.hidden * self.width
        each = passed_on if self.spec.recompute else self._kept_by_block()
        held = most = 0.0
        for tick in pipeline_schedule(layout.pp, layout.chunks, min(self.micro_batches, 4 * layout.pp), True):
            if action := tick[self.index]:
                held += (len(self.stages[action.stage]) * each + passed_on) * (-1 if action.backward else 1)
                most = max(most, held)
        return most

    def _cached_casts(self) -> float:
        """Autocast caches its weight copies until the forward pass ends, even for recomputed blocks."""
        cached = self.spec.recompute and not self.low
        return self.layers / self.layout.chunks * self.block * self.cast * cached

    def _quantizing(self, rows: float) -> float:
        """Count the scratch space for quantizing the widest tensors: the gate/up matrix and its output's gradient."""
        return self.low.scratch * rows * 2 * self.shape.intermediate / self.layout.tp if self.low else 0

    def _block_forward(self) -> float:
        gathering = 3 * self.block * self.width * self.gathers_blocks  # Two all-gather buffers, and the weights.
        return gathering + self._cached_casts() + self._kept_by_block() * self.spec.recompute / 2

    def _loss(self) -> float:
        if not self.is_last:
            return 0
        width, tokens, words = self.width, self.tokens * self.word_shards, self.shape.vocabulary // self.word_shards
        chunk = chunk_tokens(int(tokens), words, self.precision.kernels)
        logits = chunk * words * (width + (width if self.precision.one_graph else 2 * FP32))
        # A trained head's gradient is summed over the chunks of logits.
        head = self.table * self.trains_base * (FP32 + 2 * width if self.cast else 2 * width)
        head += 2 * self.table * (self.precision.kernels.fp8_head is not None and not self.cast)  # Its two FP8 forms.
        return logits + head + tokens * self.shape.hidden * (FP32 + width) + self._cached_casts()

    def _block_backward(self) -> float:
        width, trained = self.width, self.block * self.trains_base
        size = self._kept_by_block() * self.spec.recompute + 3 * self.tokens * self.shape.intermediate * width
        size += 0 if self.precision.one_graph else self._quantizing(self.tokens * self.layout.tp)
        size += 2 * self.block * width * self.gathers_blocks  # This block's weights, and the next one's.
        if self.gathers_blocks:  # The previous block's gradients are being reduced, and the head's are pending.
            return size + trained * (FP32 + width / 2) + self.table * self.trains_base * width
        return size + trained * width * (1 + self.sharded_optimizer)  # The previous block's gradients may be in flight.

    def _tables_backward(self) -> float:
        if self.fsdp:
            return (self.tables + self.block) * FP32 * self.trains_base
        return self.table * (self.width if self.sharded_optimizer else self.cast)
