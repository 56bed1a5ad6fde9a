"""R-GAT from PyTorch Geometric's layers, arranged and named as in MLCommons' reference."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GATConv, HeteroConv


class GeometricRgat(nn.Module):
    def __init__(self, relations, features, hidden, heads, layers, classes, dropout=0.0):
        super().__init__()

        def layer(inputs):
            each = {tuple(name): GATConv(inputs, hidden // heads, heads, add_self_loops=False) for name in relations}
            return HeteroConv(each)

        self.convs = nn.ModuleList(map(layer, [features] + [hidden] * (layers - 1)))
        self.lin, self.dropout = nn.Linear(hidden, classes), nn.Dropout(dropout)

    def forward(self, x, edges, trimmed=None):
        """`trimmed` may hold each layer's rows by type and edges by relation, as `trim_to_layer` would leave them."""
        for number, conv in enumerate(self.convs):
            if number:
                x = {kind: self.dropout(F.leaky_relu(rows)) for kind, rows in x.items()}
            if trimmed:
                rows, edges = trimmed[number]
                x = {kind: x[kind][:count] for kind, count in rows.items()}
            x = conv(x, {name: pairs for name, pairs in edges.items() if name[0] in x and name[2] in x})
        return self.lin(x["paper"])


def geometric_inputs(subgraph, batch, hops):
    """Return the features and edges of the first `hops` hops without any padding, and the seeds' rows."""
    x, numbers = {}, {}
    for kind, nodes in subgraph.nodes.items():
        is_real = torch.from_numpy(nodes[: sum(subgraph.shapes.levels[kind][: hops + 1])] >= 0)
        if len(is_real):
            x[kind], numbers[kind] = batch[kind][: len(is_real)][is_real].float(), is_real.cumsum(0) - 1
    edges = {}
    for table in (table for table in subgraph.shapes.tables if table.hop < hops):
        (source, _, destination), slots = table.relation, batch[table.key]
        rows = (slots >= 0).nonzero()[:, 0] + sum(subgraph.shapes.levels[destination][: table.hop])
        pairs = torch.stack([numbers[source][slots[slots >= 0]], numbers[destination][rows]])
        edges.setdefault(tuple(table.relation), []).append(pairs)
    return x, {name: torch.cat(parts, 1) for name, parts in edges.items()}, numbers["paper"][batch["seeds"]]
