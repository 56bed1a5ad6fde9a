"""Llama with fused QKV and gate/up matrices, and LoRA adapters on the attention projections.

An instance may hold only one rank's part: some of the layers, and a `ModelShard` of each. TP splits a trained
embedding and head by words. Otherwise they process only the rank's own tokens, as the norms do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlperf_train.ops.chunked_loss import chunked_cross_entropy
from mlperf_train.ops.fp8 import SwigluFromFp8, swiglu
from mlperf_train.ops.fp8_head import new_token_losses
from mlperf_train.ops.kernels import Kernels
from mlperf_train.ops.matmuls import Product
from mlperf_train.parallel.awaited import awaited
from mlperf_train.parallel.model_shard import ModelShard

IGNORED_LABEL = -100
WHOLE = ModelShard()


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's RoPE scaling, which stretches long wavelengths and keeps short ones."""

    factor: float = 8.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 8192


@dataclass(frozen=True)
class LlamaShape:
    layers: int = 80
    hidden: int = 8192
    heads: int = 64
    kv_heads: int = 8
    head_size: int = 128
    intermediate: int = 28672
    vocabulary: int = 32000
    rope_theta: float = 10000.0
    norm_epsilon: float = 1e-5
    tied_head: bool = False
    rope_scaling: RopeScaling | None = None

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]


class Linear(nn.Module):
    """A tensor-parallel layer. Split by outputs, it all-gathers its input; by inputs, it reduce-scatters its output."""

    def __init__(
        self, inputs: int, outputs: int, split: Literal["inputs", "outputs"], kernels: Kernels, shard: ModelShard
    ) -> None:
        super().__init__()
        self.kernels, self.shard, self.gathers = kernels, shard, split == "outputs"
        size = (outputs // shard.tp.size, inputs) if self.gathers else (outputs, inputs // shard.tp.size)
        self.weight = nn.Parameter(torch.empty(size))
        self.matmul = kernels.matmuls.new(size[1], size[0])
        self.lora_a: nn.Parameter | None = None
        self.lora_b: nn.Parameter | None = None

    def add_adapter(self, rank: int, alpha: float, dropout: float, saves_memory: bool) -> None:
        """Add uninitialized LoRA matrices."""
        outputs, inputs = self.weight.shape
        self.scale, self.dropout, self.saves_memory = alpha / rank, dropout, saves_memory
        self.lora_a = nn.Parameter(torch.empty(rank, inputs, device=self.weight.device))
        self.lora_b = nn.Parameter(torch.empty(outputs, rank, device=self.weight.device))

    def forward(self, x: Tensor) -> Tensor:
        if not self.gathers:
            return self.shard.then_scatter(x, self)
        return self._adapted(self.shard.gather_then(x, self), x)

    def product(self, rows: Tensor) -> Tensor:
        base = self.matmul(rows, self.weight)
        return base if self.gathers else self._adapted(base, rows)

    def product_in_pieces(self) -> tuple[Product, Product | None]:
        return self.matmul.in_pieces(self.weight) if self.lora_a is None else (self.product, None)

    def _adapted(self, y: Tensor, x: Tensor) -> Tensor:
        if self.lora_a is None or self.lora_b is None:
            return y
        rate = self.dropout if self.training else 0.0
        if rate and self.saves_memory:
            kept = self.kernels.dropout(torch.ones_like(x), rate) != 0
            low_rank = _recomputed(lambda x, kept, a: F.linear(x * kept, a), x, kept, self.lora_a) / (1 - rate)
        else:
            low_rank = F.linear(self.kernels.dropout(x, rate), self.lora_a)
        low_rank = self.shard.gather_tokens(low_rank) if self.gathers else low_rank
        return torch.addmm(y, low_rank, self.lora_b.T, alpha=self.scale)


class RmsNorm(nn.Module):
    def __init__(self, shape: LlamaShape, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.epsilon = kernels, shape.norm_epsilon
        self.weight = nn.Parameter(torch.ones(shape.hidden))

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.epsilon)


class Block(nn.Module):
    def __init__(
        self, shape: LlamaShape, kernels: Kernels, recompute: bool, shard: ModelShard, fp8_activations: bool
    ) -> None:
        super().__init__()
        self.shape, self.kernels, self.shard = shape, kernels, shard
        self.recompute, self.fp8_activations = recompute, fp8_activations
        # To save memory, backward recomputes cheap activations. RECOMPUTE already covers them.
        self.saves_memory = fp8_activations and not recompute and kernels.matmuls.traceable
        self.attention_norm = RmsNorm(shape, kernels)
        self.qkv = Linear(shape.hidden, sum(shape.qkv_sizes), "outputs", kernels, shard)
        self.fp8_attention = kernels.matmuls.new_attention(shape.head_size)
        self.attention_output = Linear(shape.qkv_sizes[0], shape.hidden, "inputs", kernels, shard)
        self.mlp_norm = RmsNorm(shape, kernels)
        self.gate_up = Linear(shape.hidden, 2 * shape.intermediate, "outputs", kernels, shard)
        self.down = Linear(shape.intermediate, shape.hidden, "inputs", kernels, shard)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [this rank's tokens, hidden]."""
        if self.recompute and self.training:
            # With the checkpoint inside the block, the compiler skips the down projection when it recomputes.
            return self.kernels.matmuls.checkpoint(self._compute, x, cos, sin)
        return self._compute(x, cos, sin)

    def _compute(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shape, shard, kernels = self.shape, self.shard, self.kernels
        heads = [count // shard.tp.size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
        qkv = self.qkv(self.attention_norm(x)).view(-1, len(cos) // shard.cp.size, sum(heads), shape.head_size)

        def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            rotate = partial(_recomputed, kernels.rotate) if self.saves_memory else kernels.rotate
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
            if self.fp8_attention is not None:
                return self.fp8_attention(query, key, value)
            return kernels.causal_attention(*(part.transpose(1, 2) for part in (query, key, value))).transpose(1, 2)

        query, key, value = qkv.split(heads, dim=2)
        x = x + self.attention_output(shard.attend(query, key, value, attention).reshape(len(x) * shard.tp.size, -1))
        gate_up = self.gate_up(self.mlp_norm(x))
        return x + self.down(SwigluFromFp8.apply(gate_up) if self.fp8_activations else swiglu(gate_up))


class Llama(nn.Module):
    activation_dtype: torch.dtype | None = None  # The dtype between blocks. None keeps the embedding's.

    def __init__(
        self,
        shape: LlamaShape,
        kernels: Kernels,
        recompute: bool,
        shard: ModelShard = WHOLE,
        layers: range | None = None,
        fp8_activations: bool = False,
        splits_words: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.kernels, self.shard = shape, kernels, shard
        self.layers = range(shape.layers) if layers is None else layers
        self.is_first, self.is_last = self.layers.start == 0, self.layers.stop == shape.layers
        self.splits_words = splits_words
        self.words = shard.tp.part(shape.vocabulary) if splits_words else range(shape.vocabulary)
        embeds = self.is_first or (self.is_last and shape.tied_head)
        self.embedding = nn.Embedding(len(self.words), shape.hidden) if embeds else None
        self.blocks = nn.ModuleList(Block(shape, kernels, recompute, shard, fp8_activations) for _ in self.layers)
        self.norm = RmsNorm(shape, kernels) if self.is_last else None
        has_head = self.is_last and not shape.tied_head
        self.head = nn.Linear(shape.hidden, len(self.words), bias=False) if has_head else None
        gather = shard.gather_tokens if splits_words else None
        self.token_losses = new_token_losses(kernels, len(self.words), shape.hidden, gather)

    def add_adapters(self, rank: int, alpha: float, dropout: float) -> None:
        """Freeze the model, and adapt the fused QKV matrix and the attention output of every block."""
        self.requires_grad_(False)
        for block in self.blocks:
            assert isinstance(block, Block)
            block.qkv.add_adapter(rank, alpha, dropout, block.saves_memory)
            block.attention_output.add_adapter(rank, alpha, dropout, block.saves_memory)

    def hidden_states(self, tokens: Tensor, x: Tensor | None = None) -> Tensor:
        """`x` is the previous pipeline stage's output."""
        cos, sin = _rotations(self.shape, tokens.shape[1], tokens.device)
        x = self._embedded(tokens) if x is None else x
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x) if self.norm else x

    def _embedded(self, tokens: Tensor) -> Tensor:
        assert self.embedding is not None
        if not self.splits_words:
            return self.embedding(self.shard.own_tokens(tokens)).to(self.activation_dtype)
        tokens, count = self.shard.context_tokens(tokens), len(self.words)
        held = tokens // count == self.shard.tp.index
        terms = self.embedding(tokens % count).to(self.activation_dtype) * held[:, None]
        return awaited(self.shard.scatter_tokens(terms))

    def forward(self, tokens: Tensor, labels: Tensor, x: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the sum of the rows' losses, and each row's detached loss. Both are only this rank's terms.

        A row's loss is the mean over its labels, or 0 if it has none. `labels` are not shifted, and may have one more
        column than `tokens`. A stage other than the last returns its hidden states and None.
        """
        hidden = self.hidden_states(tokens, x)
        if not self.is_last:
            return hidden, None
        targets = F.pad(labels[:, 1:], (0, tokens.shape[1] + 1 - labels.shape[1]), value=IGNORED_LABEL)
        counted = targets != IGNORED_LABEL
        weights = counted / counted.sum(1, keepdim=True).clamp(min=1)
        head, shard = self.head or self.embedding, self.shard
        assert head is not None
        own = shard.context_tokens if self.splits_words else shard.own_tokens
        hidden = awaited(shard.gather_tokens(hidden)) if self.splits_words else hidden
        targets = own(targets).clamp(min=0) - self.words.start
        total, losses = chunked_cross_entropy(
            hidden, head.weight, targets, own(weights), self.kernels, self.token_losses
        )
        return total, losses.view(len(tokens), -1).sum(1) if self.splits_words else shard.row_sums(losses, len(tokens))


def has_labels(labels: Any) -> Any:
    """Return whether each row of a tensor or an array has a label to predict. No position predicts a row's first."""
    return (labels[..., 1:] != IGNORED_LABEL).any(-1)


def _recomputed(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


def _rotations(shape: LlamaShape, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_size, 2, device=device) / shape.head_size)
    if scaling := shape.rope_scaling:
        low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
        turns = frequencies * (scaling.original_length / (2 * math.pi))
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    return angles.cos(), angles.sin()
