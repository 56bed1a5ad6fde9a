"""Checkpoints on disk. Shapes come from the files' headers, and tensors are read one file at a time."""

import json
import pickle
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

Shapes = dict[str, tuple[int, ...]]

_MAX_PADDING = 128
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Part(NamedTuple):
    """A slice of a stored tensor, and the tensor to copy it into."""

    name: str
    where: tuple[slice, ...]
    destination: Tensor

    def band(self, index: int, count: int) -> "Part":
        """Return one of `count` bands of the rows. It may be empty."""
        start, stop = (len(self.destination) * border // count for border in (index, index + 1))
        rows = slice(self.where[0].start + start, self.where[0].start + stop)
        return Part(self.name, (rows, *self.where[1:]), self.destination[start:stop])


class Sliceable(Protocol):
    """A stored tensor, of which only the slices that are asked for are read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, where: tuple[slice, ...], /) -> Tensor: ...


class WeightFile(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self.shapes = self._read_shapes()

    @abstractmethod
    def _read_shapes(self) -> Shapes: ...

    @abstractmethod
    def tensors(self, names: Sequence[str]) -> Iterator[Tensor]: ...

    def sliceables(self, names: Sequence[str]) -> Iterator[Sliceable]:
        """Override this if `tensors` has to read a tensor, and cannot just map it."""
        return self.tensors(names)


class SafetensorsFile(WeightFile):
    def _read_shapes(self) -> Shapes:
        with safe_open(self.path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def tensors(self, names: Sequence[str]) -> Iterator[Tensor]:
        with safe_open(self.path, "pt") as file:
            yield from map(file.get_tensor, names)


class TorchFile(WeightFile):
    """A state dict, at the top level or under "model" as NVIDIA saves it. Pickled code is rejected, never run."""

    def _read_shapes(self) -> Shapes:
        return {name: tuple(tensor.shape) for name, tensor in self._state().items()}

    def tensors(self, names: Sequence[str]) -> Iterator[Tensor]:
        return map(self._state().__getitem__, names)

    def _state(self) -> dict[str, Tensor]:
        with self.path.open("rb") as file:
            zipped = file.read(2) == b"PK"  # Files from before torch 1.6 cannot be memory-mapped.
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:
            refuse_lfs_pointer(self.path)
            raise InputError(f"{self.path} holds something other than plain tensors, and is not safe to load") from None
        state = content.get("model", content)
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}


class Checkpoint:
    """Tensors use transformers' names. If several files hold the same one, the last wins, as in transformers."""

    def __init__(self, location: Path, files: Sequence[WeightFile], standard: bool = False) -> None:
        """`standard` is true if transformers would load these files from the folder `location`."""
        self.location, self.files, self.standard = location, list(files), standard
        self._stored = {name: (file, name) for file in files for name in file.shapes}
        self.rename(lambda name: name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"))

    @property
    def folder(self) -> Path:
        return self.location if self.location.is_dir() else self.location.parent

    def rename(self, new_name: Callable[[str], str]) -> None:
        renamed: dict[str, tuple[WeightFile, str]] = {}
        for name, place in self._stored.items():
            if (other := renamed.setdefault(new_name(name), place)) != place:
                raise InputError(f"{self.location} holds both {other[1]} and {place[1]}, which name the same tensor")
        self._stored = renamed
        self.shapes: Shapes = {name: file.shapes[stored] for name, (file, stored) in renamed.items()}

    def tie(self, name: str, twin: str) -> bool:
        """Keep one tensor under `name`, as transformers does. Return False if both are stored and they differ."""
        if name in self.shapes and twin in self.shapes:
            with reading(self.location):
                if not torch.equal(self._tensor(name), self._tensor(twin)):
                    return False
            self.drop(twin)
        self.rename(lambda other: name if other == twin else other)
        return True

    def drop(self, name: str) -> None:
        self._stored.pop(name, None)
        self.shapes.pop(name, None)

    def check(
        self, destinations: Mapping[str, Tensor], unused: Callable[[str], bool], padded: Sequence[str] = ()
    ) -> None:
        """Raise InputError if a tensor is missing, has the wrong shape, or is left over and not allowed by `unused`.

        The tensors named in `padded` may have a few extra rows, which `load` drops.
        """
        for name, destination in destinations.items():
            wanted, found = tuple(destination.shape), self.shapes.get(name)
            if found is None:
                raise InputError(f"{self.location} has no tensor {name}")
            spare_rows = found[0] - wanted[0] if name in padded and found and found[1:] == wanted[1:] else 0
            if found != wanted and not 0 < spare_rows < _MAX_PADDING:
                raise InputError(f"{self.location}: {name} has shape {list(found)}, and the model needs {list(wanted)}")
        if extra := [name for name in self.shapes if name not in destinations and not unused(name)]:
            raise InputError(f"{self.location} holds {extra[0]}, which has no place in the model its config describes")

    def load(self, destinations: Mapping[str, Tensor]) -> None:
        self.load_parts(Part(name, tuple(map(slice, tensor.shape)), tensor) for name, tensor in destinations.items())

    @torch.no_grad()
    def load_parts(self, parts: Iterable[Part]) -> None:
        """Copy the parts, reading only their bytes from mapped files. Meta destinations just verify the files."""
        by_file: dict[WeightFile, dict[str, list[Part]]] = defaultdict(dict)
        for part in parts:
            file, stored = self._stored[part.name]
            by_file[file].setdefault(stored, []).append(part)
        for file in self.files:
            if not (wanted := by_file.get(file)):
                continue
            names = [name for name in file.shapes if name in wanted]
            with reading(file.path):
                for name, tensor in zip(names, file.sliceables(names), strict=True):
                    if tensor.dtype not in _FLOATS:
                        raise InputError(f"{file.path}: {name} is {tensor.dtype}; quantized weights are not supported")
                    for _, where, destination in wanted[name]:
                        loaded = tensor[where] if destination.is_meta else destination.copy_(tensor[where])
                        if not (loaded.amax() - loaded.amin()).isfinite():
                            raise InputError(f"{file.path}: {name} holds NaN or infinity")

    def _tensor(self, name: str) -> Tensor:
        file, stored = self._stored[name]
        with reading(file.path):
            return next(file.tensors([stored]))


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content
