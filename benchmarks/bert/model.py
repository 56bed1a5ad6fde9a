"""BERT for pretraining. The sequences of a batch are concatenated, so that little work goes into padding."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.ops.kernels import Kernels

_MATMUL_ALIGNMENT = 64


@dataclass(frozen=True)
class BertShape:
    layers: int = 24
    hidden: int = 1024
    heads: int = 16
    intermediate: int = 4096
    vocabulary: int = 30522
    positions: int = 512
    segments: int = 2
    norm_epsilon: float = 1e-12
    tied_decoder: bool = True


class Layer(nn.Module):
    def __init__(self, shape: BertShape, dropout: float, kernels: Kernels) -> None:
        super().__init__()
        self.shape, self.dropout, self.kernels = shape, dropout, kernels
        self.query, self.key, self.value = (nn.Linear(shape.hidden, shape.hidden) for _ in range(3))
        self.attention_output = nn.Linear(shape.hidden, shape.hidden)
        self.attention_norm = nn.LayerNorm(shape.hidden, shape.norm_epsilon)
        self.expand = nn.Linear(shape.hidden, shape.intermediate)
        self.contract = nn.Linear(shape.intermediate, shape.hidden)
        self.output_norm = nn.LayerNorm(shape.hidden, shape.norm_epsilon)
        hidden, wide = shape.hidden, shape.intermediate
        sizes = (hidden, 3 * hidden), (hidden, hidden), (hidden, wide), (wide, hidden)
        self.matmuls = nn.ModuleList(kernels.matmuls.new(*size) for size in sizes)

    def forward(self, x: Tensor, boundaries: Tensor) -> Tensor:
        rate, dropout = self.dropout if self.training else 0.0, self.kernels.dropout
        to_qkv, to_output, expand, contract = self.matmuls
        # Q, K and V share one matmul, but stay separate parameters, since LAMB computes a trust ratio for each.
        weight = torch.cat([self.query.weight, self.key.weight, self.value.weight])
        bias = torch.cat([self.query.bias, self.key.bias, self.value.bias])
        qkv = to_qkv(x, weight, bias).unflatten(1, (3, self.shape.heads, -1))
        attended = self.kernels.packed_attention(qkv, boundaries, self.shape.positions, rate).flatten(1)
        update = to_output(attended, self.attention_output.weight, self.attention_output.bias)
        x = self.attention_norm(x + dropout(update, rate)).to(x.dtype)
        expanded = F.gelu(expand(x, self.expand.weight, self.expand.bias), approximate="tanh")
        update = contract(expanded, self.contract.weight, self.contract.bias)
        return self.output_norm(x + dropout(update, rate)).to(x.dtype)


class MaskedWordHead(nn.Module):
    def __init__(self, shape: BertShape) -> None:
        super().__init__()
        self.transform = nn.Linear(shape.hidden, shape.hidden)
        self.norm = nn.LayerNorm(shape.hidden, shape.norm_epsilon)
        self.bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def forward(self, x: Tensor, words: Tensor, labels: Tensor | None) -> Tensor:
        """Return the logits, or with `labels` their summed cross-entropy, which is then compiled with the head."""
        x = self.norm(F.gelu(self.transform(x), approximate="tanh"))
        # A width of 30,522 misses the fast matmul kernels, so pad the vocabulary and slice the result.
        vocabulary = len(self.bias)
        extra = -vocabulary % _MATMUL_ALIGNMENT
        logits = F.linear(x, F.pad(words, (0, 0, 0, extra)), F.pad(self.bias, (0, extra)))[:, :vocabulary]
        return logits if labels is None else F.cross_entropy(logits.float(), labels, reduction="sum")


class Bert(nn.Module):
    def __init__(self, shape: BertShape, dropout: float, kernels: Kernels) -> None:
        super().__init__()
        self.dropout, self.kernels = dropout, kernels
        self.words = nn.Embedding(shape.vocabulary, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden)
        self.segments = nn.Embedding(shape.segments, shape.hidden)
        self.embedding_norm = nn.LayerNorm(shape.hidden, shape.norm_epsilon)
        self.layers = nn.ModuleList(Layer(shape, dropout, kernels) for _ in range(shape.layers))
        self.masked_word = MaskedWordHead(shape)
        self.decoder = None if shape.tied_decoder else nn.Embedding(shape.vocabulary, shape.hidden)
        self.pooler = nn.Linear(shape.hidden, shape.hidden)
        self.next_sentence = nn.Linear(shape.hidden, 2)

    def forward(self, batch: Mapping[str, Tensor], labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return word logits at the token indices "masked", and next-sentence logits at the token indices "firsts".

        With `labels`, the summed word loss replaces the word logits.
        """
        # A sharded optimizer holds the tables in bf16. The sum, and the gradients of the small ones, stay in fp32.
        x = self.words(batch["tokens"]) + F.embedding(batch["positions"], self.positions.weight.float())
        x = x + F.embedding(batch["segments"], self.segments.weight.float())
        x = self.kernels.dropout(self.embedding_norm(x), self.dropout if self.training else 0.0)
        if torch.is_autocast_enabled(x.device.type):  # Autocast alone would pass fp32 from layer to layer.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        for layer in self.layers:
            x = layer(x, batch["boundaries"])
        word_logits = self.masked_word(x.index_select(0, batch["masked"]), (self.decoder or self.words).weight, labels)
        return word_logits, self.next_sentence(self.pooler(x.index_select(0, batch["firsts"])).tanh())
