"""Collect all that one rank has changed since the run began, and put it back.

Weights, and optimizer state of their shape, are pieces of whole tensors, which any layout can load. The rest is each
rank's own: buffers, generators, FP8 scales, and the optimizer's counters. The step decides the rate and the samples.
"""

import math
import random
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mlperf_train.backends.base import Backend
from mlperf_train.engine.checkpoints.sketch import StartingModel
from mlperf_train.engine.checkpoints.store import Saved
from mlperf_train.engine.checkpoints.values import DTYPES, Decoder, encode
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.held import Held, Piece
from mlperf_train.engine.steppers.statistics import Statistics
from mlperf_train.errors import InputError
from mlperf_train.ops.matmuls import Matmul
from mlperf_train.parallel.world import World
from mlperf_train.weights.extra_state import has_extra_state
from mlperf_train.weights.slices import local


@dataclass
class State:
    """What one rank writes. The tensors are those that training uses, and not copies."""

    names: list[str] = field(default_factory=list)
    weights: list[Piece] = field(default_factory=list)
    moments: list[Piece] = field(default_factory=list)
    own: dict[str, Any] = field(default_factory=dict)
    own_tensors: list[Tensor] = field(default_factory=list)

    def encode(self, value: Any, what: str) -> Any:
        return encode(value, self.own_tensors, what)


@torch.no_grad()
def collect(stepper: Stepper, backend: Backend, model: StartingModel) -> State:
    state, optimizers = State(), stepper.optimizers()
    owners = _owners(optimizers)
    state.own["weights"] = {each.name: _collect_weight(each, owners, state) for each in stepper.held()}
    state.own["optimizers"] = [_collect_optimizer(each, state) for each in optimizers]
    state.own["buffers"] = {name: state.encode(getattr(*place), name) for name, place in _buffers(stepper)}
    state.own["frozen"] = {name: state.encode(each, name) for name, each in model.changed_frozen().items()}
    state.own["extra"] = {name: state.encode(each.get_extra_state(), name) for name, each in _with_extra(stepper)}
    state.own["scales"] = state.encode(backend.kernels.matmuls.scales(dict(_modules(stepper))), "the FP8 scales")
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state(), backend.random_state()
    state.own["generators"] = state.encode(generators, "the generators")
    return state


def _collect_weight(held: Held, owners: dict[Tensor, torch.optim.Optimizer], state: State) -> dict[str, Any]:
    writes = zlib.crc32(held.name.encode()) % held.copies.size == held.copies.index  # Copies share the work.
    if writes:
        state.names.append(held.name)
        state.weights += _pieces(held, held.tensor)
    entries = {}
    for key, value in owners[held.tensor].state.get(held.tensor, {}).items():
        if _is_like(value, held.tensor):
            is_local = isinstance(held.tensor, DTensor) and not isinstance(value, DTensor)
            entries[key] = {"like_weight": str(value.dtype), "is_local": is_local}
            state.moments += _pieces(held, value, key) if writes else []
        else:
            entries[key] = state.encode(value, f"the optimizer's state {key!r}")
    return {"shape": local(held.tensor).shape, "state": entries}


def _collect_optimizer(optimizer: torch.optim.Optimizer, state: State) -> dict[str, Any]:
    """Some optimizers keep what they learn in their groups, or in state that belongs to no weight."""
    groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
    for entries, group in zip(groups, optimizer.param_groups, strict=True):
        for key in sorted(group.keys() - {"params", "lr"}):
            with suppress(InputError):  # An option such as a function is no state.
                entries[key] = state.encode(group[key], key)
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return {"groups": groups, "shared": state.encode(shared, "the optimizer's state")}


class Restorer:
    def __init__(self, saved: Saved, stepper: Stepper, backend: Backend, world: World, same_layout: bool) -> None:
        self._saved, self._stepper, self._backend, self._world = saved, stepper, backend, world
        self._same_layout, self._own_of = same_layout, cache(saved.own)
        self._rank = world.rank % len(saved.manifest.ranks)

    @torch.no_grad()
    def restore(self, model: StartingModel) -> None:
        """On another layout, the generators and the FP8 scales stay as they are, since no saved rank matches."""
        stepper, own, decoder = self._stepper, self._own_of(self._rank), self._decoder(self._rank)
        optimizers = stepper.optimizers()
        writers = {name: rank for rank, each in enumerate(self._saved.manifest.ranks) for name in each.weights}
        owners = _owners(optimizers)
        for held in stepper.held():
            for piece in _pieces(held, held.tensor):
                self._saved.fill(piece)
            self._restore_state(held, owners[held.tensor], self._rank if self._same_layout else writers[held.name])
        for optimizer, saved in zip(optimizers, own["optimizers"], strict=True):
            optimizer.state.update(decoder.decode(saved["shared"]))
            for group, entries in zip(optimizer.param_groups, saved["groups"], strict=True):
                group.update({key: decoder.decode(entry, group.get(key)) for key, entry in entries.items()})
        for name, (module, attribute) in _buffers(stepper):
            if name in own["buffers"]:  # A model may add a cache in its first pass.
                setattr(module, attribute, decoder.decode(own["buffers"][name], getattr(module, attribute)))
        for name, entry in own["frozen"].items():
            decoder.decode(entry, model.frozen[name])
        for name, module in _with_extra(stepper):
            module.set_extra_state(decoder.decode(own["extra"][name]))
        stepper.loaded(self._saved.manifest.step)
        if self._same_layout:
            self._backend.kernels.matmuls.set_scales(dict(_modules(stepper)), decoder.decode(own["scales"]))
            self._restore_generators(*decoder.decode(own["generators"]))
        else:
            self._average_statistics()

    def _restore_state(self, held: Held, optimizer: torch.optim.Optimizer, rank: int) -> None:
        saved, weight = self._own_of(rank)["weights"][held.name], held.tensor
        is_divided_alike = not isinstance(weight, DTensor) and tuple(saved["shape"]) == weight.shape
        for key, entry in saved["state"].items():
            state, details = optimizer.state[weight], entry if isinstance(entry, dict) else {}
            if "like_weight" in details:
                if not _is_like(state.get(key), weight):
                    like = local(weight) if entry["is_local"] else weight
                    state[key] = torch.zeros_like(like, dtype=DTYPES[entry["like_weight"]])
                for piece in _pieces(held, state[key], key):
                    self._saved.fill(piece)
            elif self._same_layout or is_divided_alike or _suits_any_shard(details):
                state[key] = self._decoder(rank).decode(entry, state.get(key), getattr(weight, "device_mesh", None))
            else:
                raise InputError(
                    f"the optimizer's state {key!r} cannot be divided anew, since it lacks the shape of its weight. "
                    f"Resume on {len(self._saved.manifest.ranks)} rank(s)."
                )

    def _restore_generators(self, python: Any, numpy: Any, host: Tensor, device: Tensor | None) -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if device is not None:
            self._backend.set_random_state(device)

    def _average_statistics(self) -> None:
        """Give each rank the saved ranks' mean, which is what the next evaluation would have taken."""
        statistics, world, count = Statistics(*self._stepper.models()), self._world, len(self._saved.manifest.ranks)
        averaged = set(statistics.buffers)
        for name, place in _buffers(self._stepper):
            if (buffer := getattr(*place)) in averaged:
                buffer.zero_()
                for rank in range(world.rank, count, world.size):
                    saved = self._decoder(rank).decode(self._own_of(rank)["buffers"][name])
                    buffer.add_(saved, alpha=world.size / count)
        statistics.all_reduce(world)

    def _decoder(self, rank: int) -> Decoder:
        return Decoder(partial(self._saved.fill_own, rank), self._backend.device)


def _suits_any_shard(entry: dict[str, Any]) -> bool:
    if "tensor" in entry:
        return math.prod(entry["shape"]) == 1 and "sharded" not in entry
    return not entry or "scalar" in entry


def _is_like(value: Any, weight: Tensor) -> bool:
    if not (isinstance(value, Tensor) and value.layout == torch.strided and weight.ndim):
        return False
    if isinstance(value, DTensor):
        return isinstance(weight, DTensor) and (value.shape, value.placements) == (weight.shape, weight.placements)
    return value.shape == local(weight).shape


def _pieces(held: Held, tensor: Tensor, key: str | None = None) -> list[Piece]:
    pieces = (each for each in held.pieces(local(tensor.detach())) if each.values.numel())
    return [each._replace(name=f"{key} of {each.name}") if key else each for each in pieces]


def _owners(optimizers: list[torch.optim.Optimizer]) -> dict[Tensor, torch.optim.Optimizer]:
    """ZeRO-3 empties the groups between steps, so a tensor that is in no group counts as the first optimizer's."""
    listed = {weight: each for each in optimizers for group in each.param_groups for weight in group["params"]}
    return defaultdict(lambda: optimizers[0], listed)


def _modules(stepper: Stepper) -> Iterator[tuple[str, nn.Module]]:
    for index, model in enumerate(stepper.models()):
        yield from model.named_modules(prefix=str(index))


def _buffers(stepper: Stepper) -> Iterator[tuple[str, tuple[nn.Module, str]]]:
    """A `Matmul`'s buffers are left out, since they are casts of a weight."""
    for prefix, module in _modules(stepper):
        for name in () if isinstance(module, Matmul) else list(module._buffers):
            yield f"{prefix}.{name}", (module, name)


def _with_extra(stepper: Stepper) -> Iterator[tuple[str, nn.Module]]:
    return (each for each in _modules(stepper) if has_extra_state(each[1]))
