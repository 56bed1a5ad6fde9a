"""The relational graph attention network, on the tables that sizes.py describes.

It equals PyTorch Geometric's HeteroConv of one GATConv for each relation, and computes only what reaches the seeds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.benchmarks.rgat.schema import RELATIONS, SEED_TYPE, Relation, types_by_level
from mlperf_train.data.loader import Batch
from mlperf_train.ops.kernels import Kernels

_ATTENTION_SLOPE, _ACTIVATION_SLOPE = 0.2, 0.01


@dataclass(frozen=True)
class RgatShape:
    features: int = 1024
    hidden: int = 512
    heads: int = 4
    layers: int = 3
    classes: int = 2983
    relations: int = len(RELATIONS)


def projects_first(sources: float, destinations: float) -> bool:
    """The projection is linear, so it may come before or after the weighted sum, wherever there are fewer rows."""
    return sources <= destinations


class Attention(nn.Module):
    """One relation of one layer."""

    def __init__(self, inputs: int, shape: RgatShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape.hidden, inputs)))
        self.source, self.destination = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape.heads, shape.hidden // shape.heads)).flatten())
            for _ in range(2)
        )
        self.bias = nn.Parameter(torch.zeros(shape.hidden))

    def scorer(self, vector: Tensor) -> Tensor:
        """Return [heads, inputs], whose product with a node is that of `vector` with the node's projection."""
        return (self.weight * vector[:, None]).unflatten(0, (self.heads, -1)).sum(1)

    def forward(self, x: Tensor, of_sources: Tensor, of_destinations: Tensor, tables: list[Tensor]) -> list[Tensor]:
        """Return the messages to each table's rows, without the bias. The scores are [rows, heads]."""
        sizes, messages = [len(table) for table in tables], []
        if projected := projects_first(len(x), sum(sizes)):
            x = F.linear(x, self.weight).float()  # Many edges add to one row's gradient, which bf16 would round away.
        for table, own_scores in zip(tables, of_destinations[: sum(sizes)].split(sizes), strict=True):
            present = table >= 0
            # Empty slots get no weight. They read different rows, or the backward pass would queue up on one.
            rows = table.long().where(present, torch.arange(len(table), device=table.device)[:, None] % len(x))
            scores = F.leaky_relu(_take(of_sources, rows) + own_scores[:, None], _ATTENTION_SLOPE)
            weights = scores.masked_fill(~present[..., None], -1e30).softmax(1) * present[..., None]
            if projected:
                sums = (weights[..., None] * _take(x, rows).unflatten(2, (self.heads, -1))).sum(1)
            else:
                by_head = self.weight.unflatten(0, (self.heads, -1))
                sums = (_sums_by_head(weights, _take(x, rows)).transpose(0, 1) @ by_head.mT).transpose(0, 1)
            messages.append(sums.flatten(1))
        return messages


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _sums_by_head(weights: Tensor, values: Tensor) -> Tensor:
    """Turn [rows, slots, heads] and [rows, slots, inputs] into [rows, heads, inputs]."""
    if torch.compiler.is_compiling():  # The compiler fuses this form with the gather, so `values` is never stored.
        return (weights[..., None] * values[:, :, None]).sum(1)
    return weights.mT @ values


class Layer(nn.Module):
    def __init__(self, relations: Sequence[Relation], inputs: int, shape: RgatShape, hops: int) -> None:
        """The layer updates the nodes that are fewer than `hops` edges from a seed."""
        super().__init__()
        self.relations = nn.ModuleDict({relation.name: Attention(inputs, shape) for relation in relations})
        levels, self._heads = types_by_level(relations, hops - 1), shape.heads
        self.used = [relation for relation in relations if relation.destination in levels[-1]]
        self._tables = {
            each.name: [f"{each.name}/{hop}" for hop, kinds in enumerate(levels) if each.destination in kinds]
            for each in self.used
        }
        for name, attention in self.relations.items():  # The reference has the others too, and never trains them.
            attention.requires_grad_(name in self._tables)

    def attention(self, name: str) -> Attention:
        return cast(Attention, self.relations[name])

    def forward(self, x: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        scorers: dict[str, dict[str, Tensor]] = {}
        for source, name, destination in self.used:
            attention = self.attention(name)
            scorers.setdefault(source, {})[f"from {name}"] = attention.scorer(attention.source)
            scorers.setdefault(destination, {})[f"to {name}"] = attention.scorer(attention.destination)
        scores: dict[str, Tensor] = {}
        for kind, named in scorers.items():  # One matmul reads a type's nodes once for all relations.
            joined = F.linear(x[kind], torch.cat(list(named.values()))).float()
            scores.update(dict(zip(named, joined.split(self._heads, 1), strict=True)))
        messages: dict[str, list[list[Tensor]]] = {}
        biases: dict[str, Tensor] = {}
        for source, name, destination in self.used:
            attention, tables = self.attention(name), [batch[key] for key in self._tables[name]]
            by_hop = attention(x[source], scores[f"from {name}"], scores[f"to {name}"], tables)
            messages.setdefault(destination, []).append(by_hop)
            # The sum of a stack would give all biases one gradient tensor, and spoil its accumulation.
            biases[destination] = attention.bias + biases.get(destination, 0)
        return {
            kind: torch.cat([sum(of_hop, biases[kind]) for of_hop in zip(*each, strict=True)])
            for kind, each in messages.items()
        }


class Network(nn.Module):
    def __init__(self, shape: RgatShape, relations: Sequence[Relation], kernels: Kernels, dropout: float) -> None:
        super().__init__()
        widths = [shape.features] + [shape.hidden] * (shape.layers - 1)
        self.layers = nn.ModuleList(Layer(relations, each, shape, shape.layers - n) for n, each in enumerate(widths))
        self.head = nn.Linear(shape.hidden, shape.classes)
        self._kernels, self._dropout = kernels, dropout

    def forward(self, x: dict[str, Tensor], batch: Batch) -> Tensor:
        rate = self._dropout if self.training else 0.0
        for number, layer in enumerate(self.layers):
            if number:
                x = {
                    kind: self._kernels.dropout(F.leaky_relu(each, _ACTIVATION_SLOPE), rate) for kind, each in x.items()
                }
            x = layer(x, batch)
        return self.head(x[SEED_TYPE].index_select(0, batch["seeds"]))


class Rgat(nn.Module):
    """The features are cast outside the compiled network, since Triton reads FP8 only on recent GPUs."""

    def __init__(self, network: Network, kinds: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self._kinds, self._dtype = network, kinds, dtype

    def forward(self, batch: Batch) -> Tensor:
        tables = {name: each for name, each in batch.items() if "/" in name or name == "seeds"}
        return self.network({kind: batch[kind].to(self._dtype) for kind in self._kinds}, tables)


def geometric_names(network: Network, relations: Sequence[Relation]) -> dict[str, Tensor]:
    """Return the state dict of the reference's model under PyTorch Geometric 2.5 or later."""
    tensors: dict[str, Tensor] = {"lin.weight": network.head.weight, "lin.bias": network.head.bias}
    for number, layer in enumerate(network.layers):
        for relation in relations:
            attention = cast(Layer, layer).attention(relation.name)
            own = {"lin.weight": attention.weight, "bias": attention.bias}
            vectors = {"att_src": attention.source, "att_dst": attention.destination}
            stem = f"convs.{number}.convs.<{'___'.join(relation)}>"
            tensors |= {f"{stem}.{name}": each for name, each in own.items()}
            tensors |= {f"{stem}.{name}": each.view(1, attention.heads, -1) for name, each in vectors.items()}
    return tensors
