"""DLRM with a low-rank cross network (DCNv2)."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.dlrm.layout import CRITEO
from mlperf_train.benchmarks.dlrm.tables import Tables

_CROSS_LAYERS = 3


@dataclass(frozen=True)
class DlrmShape:
    """All layers scale with the width of the tables."""

    dense: int = CRITEO.dense
    rows: tuple[int, ...] = CRITEO.rows
    lookups: tuple[int, ...] = CRITEO.lookups
    width: int = 128

    @property
    def features(self) -> int:
        return (1 + len(self.rows)) * self.width


class Cross(nn.Module):
    def __init__(self, features: int, rank: int) -> None:
        super().__init__()
        self.v = nn.Parameter(nn.init.xavier_normal_(torch.empty(rank, features)))
        self.w = nn.Parameter(nn.init.xavier_normal_(torch.empty(features, rank)))
        self.bias = nn.Parameter(torch.zeros(features))

    def forward(self, first: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(x, first, F.linear(F.linear(x, self.v), self.w, self.bias))


class Network(nn.Module):
    """The layers that every rank holds."""

    def __init__(self, shape: DlrmShape) -> None:
        super().__init__()
        width = shape.width
        self.bottom = _layers(shape.dense, 4 * width, 2 * width, width)
        self.cross = nn.ModuleList(Cross(shape.features, 4 * width) for _ in range(_CROSS_LAYERS))
        self.top = _layers(shape.features, 8 * width, 8 * width, 4 * width, 2 * width)
        self.head = nn.Linear(2 * width, 1)

    def forward(self, dense: Tensor, sums: Tensor) -> Tensor:
        """Return fp32 logits. In bf16 they would take so few values that the ties would lower the AUC."""
        for layer in self.bottom:
            dense = layer(dense).relu_()
        x = first = torch.cat([dense, sums], dim=1)
        for layer in self.cross:
            x = layer(first, x)
        for layer in self.top:
            x = layer(x).relu_()
        return (x.float() * self.head.weight).sum(1) + self.head.bias


class Dlrm(nn.Module):
    def __init__(self, shape: DlrmShape, backend: Backend) -> None:
        super().__init__()
        self.network = Network(shape).to(backend.device)
        self.tables = Tables(shape.rows, shape.lookups, shape.width, backend)

    def forward(self, dense: Tensor, indices: Tensor) -> Tensor:
        return self.network(dense, self.tables(indices))


def _layers(*sizes: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))


def torchrec_names(network: Network) -> dict[str, Tensor]:
    """Return the weights under the names that they have in TorchRec's DLRM_DCN."""
    layers = {f"dense_arch.model._mlp.{number}._linear": layer for number, layer in enumerate(network.bottom)}
    layers |= {f"over_arch.model.0._mlp.{number}._linear": layer for number, layer in enumerate(network.top)}
    layers["over_arch.model.1"] = network.head
    tensors = {
        f"{prefix}.{name}": each for prefix, layer in layers.items() for name, each in layer.state_dict().items()
    }
    theirs = {"v": "V_kernels", "w": "W_kernels", "bias": "bias"}
    for number, layer in enumerate(network.cross):
        tensors |= {f"inter_arch.crossnet.{theirs[name]}.{number}": each for name, each in layer.state_dict().items()}
    return tensors
