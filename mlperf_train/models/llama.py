"""Llama with fused QKV and gate/up matrices, and LoRA adapters on the attention projections."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlperf_train.kernels import Kernels
from mlperf_train.models.chunked_loss import chunked_cross_entropy

IGNORED_LABEL = -100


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

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, kernels: Kernels) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight)


class LoraLinear(nn.Module):
    """A frozen matrix plus a trainable low-rank update, which starts at zero."""

    def __init__(self, weight: Tensor, rank: int, alpha: float, dropout: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight, self.scale, self.dropout, self.kernels = weight, alpha / rank, dropout, kernels
        outputs, inputs = weight.shape
        # Drawn on the host, so that a seed gives the same adapters on every kind of device.
        self.lora_a = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5).to(weight.device))
        self.lora_b = nn.Parameter(torch.zeros(outputs, rank, device=weight.device))

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(self.kernels.dropout(x, self.dropout if self.training else 0.0), self.lora_a)
        return torch.addmm(self.kernels.linear(x, self.weight), low_rank, self.lora_b.T, alpha=self.scale)


class Block(nn.Module):
    def __init__(self, shape: LlamaShape, kernels: Kernels, recompute: bool) -> None:
        super().__init__()
        self.shape, self.recompute = shape, recompute
        self.attention_norm = nn.RMSNorm(shape.hidden, shape.norm_epsilon)
        self.qkv: Linear | LoraLinear = Linear(shape.hidden, sum(shape.qkv_sizes), kernels)
        self.attention_output: Linear | LoraLinear = Linear(shape.qkv_sizes[0], shape.hidden, kernels)
        self.mlp_norm = nn.RMSNorm(shape.hidden, shape.norm_epsilon)
        self.gate_up = Linear(shape.hidden, 2 * shape.intermediate, kernels)
        self.down = Linear(shape.intermediate, shape.hidden, kernels)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [rows * length, hidden]."""
        if self.recompute and self.training:
            # Inside the block, the compiler sees that backward does not need the down projection again.
            # The reentrant form would give the first adapters no gradient, since their input is frozen.
            return checkpoint(self._compute, x, cos, sin, use_reentrant=False)
        return self._compute(x, cos, sin)

    def _compute(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shape = self.shape
        qkv = self.qkv(self.attention_norm(x)).view(-1, len(cos), shape.heads + 2 * shape.kv_heads, shape.head_size)
        query, key, value = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=2)
        query, key, value = (part.transpose(1, 2) for part in (_rotate(query, cos, sin), _rotate(key, cos, sin), value))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.attention_output(attended.transpose(1, 2).reshape(len(x), -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: LlamaShape, kernels: Kernels, recompute: bool) -> None:
        super().__init__()
        self.shape, self.kernels = shape, kernels
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden)
        self.blocks = nn.ModuleList(Block(shape, kernels, recompute) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, shape.norm_epsilon)
        self.head = None if shape.tied_head else nn.Linear(shape.hidden, shape.vocabulary, bias=False)

    def add_adapters(self, rank: int, alpha: float, dropout: float) -> None:
        """Freeze the model, and adapt the fused QKV matrix and the attention output of every block."""
        self.requires_grad_(False)
        for block in self.blocks:
            assert isinstance(block, Block)
            block.qkv = LoraLinear(block.qkv.weight, rank, alpha, dropout, self.kernels)
            block.attention_output = LoraLinear(block.attention_output.weight, rank, alpha, dropout, self.kernels)

    def hidden_states(self, tokens: Tensor) -> Tensor:
        cos, sin = _rotations(self.shape, tokens.shape[1], tokens.device)
        x = self.embedding(tokens.flatten())
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x)

    def forward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the rows' losses, and each row's loss without a gradient. `labels` are not shifted.

        A row's loss is the mean over its labels, and 0 if it has none.
        """
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        counted = targets != IGNORED_LABEL
        weights = counted / counted.sum(1, keepdim=True).clamp(min=1)
        head = (self.head or self.embedding).weight
        hidden = self.hidden_states(tokens)
        total, losses = chunked_cross_entropy(hidden, head, targets.clamp(min=0), weights, self.kernels)
        return total, losses.sum(1)


def _rotations(shape: LlamaShape, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_size, 2, device=device) / shape.head_size)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Dimension i pairs with i + size/2, as in Hugging Face weights. `sin` carries the sign."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)
