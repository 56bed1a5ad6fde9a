"""Train a small model in each layout on the real ranks, and compare it with training on one device."""

from collections.abc import Iterator
from functools import partial

from mlperf_train.commands.doctor.checks import Check, Machine, NotOffered, Texts
from mlperf_train.commands.doctor.compare import Measured
from mlperf_train.commands.layout_check import compare_with_one_device
from mlperf_train.config.registry import estimator_class, families, settings_class
from mlperf_train.parallel.mesh import build_mesh
from mlperf_train.parallel.world import World
from mlperf_train.settings import Settings

_OPTIMIZER: Texts = {"SHARDING": "optimizer"}
_GRAPHS: Texts = {"CUDA_GRAPHS": 1}
_ON_ANY_RANKS: dict[str, Texts] = {
    "sharded optimizer": _OPTIMIZER,
    "sharded optimizer in FP8": {**_OPTIMIZER, "FP8": 1, "FP8_KEEP_TRANSPOSE": 1},
    "CUDA graph: sharded optimizer": {**_OPTIMIZER, **_GRAPHS},
}
_ON_PAIRS_OF_RANKS: dict[str, Texts] = {
    "bf16 gradients": {"GRADIENT_REDUCTION": "bf16"},
    "FSDP": {"SHARDING": "fsdp"},
    "PP": {"PP": 2},
    "CP": {"CP": 2},
    "TP with overlap": {"TP": 2, "TP_COMM_OVERLAP": 1},
    "CUDA graph: CP": {"CP": 2, **_GRAPHS},
    "CUDA graph: TP with overlap": {"TP": 2, "TP_COMM_OVERLAP": 1, **_GRAPHS},
    "CUDA graph: FSDP": {"SHARDING": "fsdp", **_GRAPHS},
}


def layout_checks(machine: Machine, world: World) -> Iterator[Check]:
    """Those with graphs come last, since a failed capture breaks the device."""
    layouts = _ON_ANY_RANKS | _ON_PAIRS_OF_RANKS
    checks = {name: partial(_check, machine, world, layouts[name], name in _ON_PAIRS_OF_RANKS) for name in layouts}
    for kind in (kind for kind in map(settings_class, families()) if kind.trains_with_lamb):
        asked = {**_OPTIMIZER, "PACKED_ROWS": 1}
        checks["sharded LAMB"] = partial(_compare, machine, world, kind, asked)
        checks["CUDA graph: sharded LAMB"] = partial(_compare, machine, world, kind, {**asked, **_GRAPHS})
    for name in sorted(checks, key=lambda name: name.startswith("CUDA graph")):
        yield Check("layout", name, checks[name])


def _check(machine: Machine, world: World, asked: Texts, needs_pairs: bool) -> Measured:
    if needs_pairs and world.size % 2:
        raise NotOffered("it needs an even number of ranks; use --devices N or a launcher")
    stepped = (settings_class(family) for family in families() if estimator_class(family).small_model.checks_steps)
    return _compare(machine, world, next(each for each in stepped if each.splits_model), asked)


def _compare(machine: Machine, world: World, kind: type[Settings], asked: Texts) -> Measured:
    asked = {**asked, "COMPILE": 0, "DGXNGPU": world.placement.local_size}
    settings, backend = machine.settings(kind, asked), machine.backend(asked, kind)
    mesh = build_mesh(settings.layout(world.size), world.rank, backend.device.type)
    return compare_with_one_device(settings, backend, world, mesh)
