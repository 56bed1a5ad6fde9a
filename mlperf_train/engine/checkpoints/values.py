"""Describe nested values in JSON, with their tensors set aside. Unlike a pickle, the result can name no code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from mlperf_train.errors import InputError
from mlperf_train.weights.slices import local

DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def encode(value: Any, tensors: list[Tensor], what: str) -> Any:
    """Return the description of `value`, and append its tensors to `tensors`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array" if isinstance(value, np.ndarray) else "scalar": value.tolist(), "dtype": value.dtype.name}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided:
        tensors.append((own := local(value.detach())).reshape(-1))
        entry = {"tensor": len(tensors) - 1, "shape": own.shape, "dtype": str(own.dtype), "on_host": own.is_cpu}
        if isinstance(value, DTensor):
            axes = [each.dim if isinstance(each, Shard) else None for each in value.placements]
            entry["sharded"] = {"axes": axes, "shape": value.shape, "stride": value.stride()}
        return entry
    if type(value) in (list, tuple):
        return {type(value).__name__: [encode(each, tensors, what) for each in value]}
    if isinstance(value, dict):
        return {"dict": [[encode(part, tensors, what) for part in item] for item in value.items()]}
    raise InputError(
        f"a checkpoint cannot hold {what}, which has a {type(value).__name__}. It holds dense tensors, arrays, "
        "numbers and text, and lists, tuples and dicts of these."
    )


@dataclass(frozen=True)
class Decoder:
    fill: Callable[[int, Tensor], None]  # It copies the tensor with this number into a flat one.
    device: torch.device

    def decode(self, entry: Any, live: Any = None, mesh: Any = None) -> Any:
        """Return the value. If `live` is a tensor of its shape, fill and return that: a graph may hold its address."""
        if not isinstance(entry, dict):
            return entry
        if "tensor" in entry:
            return self._tensor(entry, live, mesh)
        if "dict" in entry:
            return {self.decode(key): self.decode(value, mesh=mesh) for key, value in entry["dict"]}
        if "array" in entry:
            return np.array(entry["array"], entry["dtype"])
        if "scalar" in entry:
            return np.dtype(entry["dtype"]).type(entry["scalar"])
        [(kind, items)] = entry.items()
        return (list if kind == "list" else tuple)(self.decode(each, mesh=mesh) for each in items)

    def _tensor(self, entry: dict[str, Any], live: Any, mesh: Any) -> Tensor:
        values = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]])
        self.fill(entry["tensor"], values.view(-1))
        if isinstance(live, Tensor) and (local(live).shape, live.dtype) == (values.shape, values.dtype):
            local(live).copy_(values)
            return live
        values = values if entry["on_host"] else values.to(self.device)
        if not (sharded := entry.get("sharded")):
            return values
        placements = [Replicate() if axis is None else Shard(axis) for axis in sharded["axes"]]
        shape, stride = torch.Size(sharded["shape"]), tuple(sharded["stride"])
        return DTensor.from_local(values, mesh, placements, shape=shape, stride=stride)
