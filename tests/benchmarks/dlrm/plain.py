"""DLRM-DCNv2 as its paper states it, on torch's own embedding bags, with weights under TorchRec's names."""

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file


def load_saved(folder):
    tables = sorted((folder / "tables").iterdir(), key=lambda path: int(path.stem))
    return load_file(folder / "model.safetensors"), [torch.from_numpy(np.load(path)) for path in tables]


def logits(weights, tables, dense, bags):
    def layer(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    for number in range(3):
        dense = layer(dense, f"dense_arch.model._mlp.{number}._linear").relu()
    sums = [F.embedding_bag(bag, table, mode="sum") for bag, table in zip(bags, tables, strict=True)]
    x = first = torch.cat([dense, *sums], 1)
    for number in range(3):
        v, w, bias = (weights[f"inter_arch.crossnet.{name}.{number}"] for name in ("V_kernels", "W_kernels", "bias"))
        x = first * (x @ v.T @ w.T + bias) + x
    for number in range(4):
        x = layer(x, f"over_arch.model.0._mlp.{number}._linear").relu()
    return layer(x, "over_arch.model.1")[:, 0]


def logits_of(weights, tables, arrays, rows=slice(None)):
    _, dense, bags = arrays
    return logits(weights, tables, torch.from_numpy(dense[rows]), [torch.from_numpy(bag[rows]) for bag in bags])


def train(weights, tables, arrays, batch, rate):
    """Take dense Adagrad steps over the arrays in their order, in place, and return each step's loss."""
    parameters = [each.requires_grad_() for each in (*weights.values(), *tables)]
    optimizer, losses = torch.optim.Adagrad(parameters, rate, eps=1e-8), []
    for first in range(0, len(arrays[0]), batch):
        rows = slice(first, first + batch)
        labels = torch.from_numpy(arrays[0][rows, 0]).float()
        loss = F.binary_cross_entropy_with_logits(logits_of(weights, tables, arrays, rows), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
