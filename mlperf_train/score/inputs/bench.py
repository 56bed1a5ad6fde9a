"""Read what `mlperf-train bench --json` printed, also from among other output."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlperf_train.errors import reading
from mlperf_train.host.accelerators import accelerator_model
from mlperf_train.host.text import encoding_of
from mlperf_train.mllog.records import is_number
from mlperf_train.rules.findings import shown

_MAX_BYTES = 8 * 10**6  # The result for 50,000 ranks is smaller.
_MAX_FALSE_STARTS = 200
_OF_A_STEP, _OF_A_LOADER = ("provider", "world_size"), ("loaders", "world_size")
_RANK_LABEL = re.compile(r"^ *\d+: ?", re.MULTILINE)  # From srun --label.
_OBJECT = re.compile(r'\{\s*"')
_SAME_WORK = 0.05  # The lengths of synthetic samples, and so their FLOPs, vary with the batch and the ranks.


@dataclass(frozen=True)
class Projected:
    layers: int
    devices: int
    global_batch_size: int
    samples_per_second: float


@dataclass(frozen=True)
class BenchResult:
    path: str
    family: str
    benchmark: str  # The name under which the whole model's runs are logged. It is custom if the file lacks it.
    accelerator: str
    accelerators: int
    global_batch_size: int
    precision: str
    layers: int | None
    is_slice: bool
    flops_per_sample: float
    samples_per_second: float
    tflops_per_device: float
    projection: Projected | None
    slow_ranks: tuple[str, ...]  # Such as "rank 3 on node07".
    loss_is_finite: bool

    @property
    def label(self) -> str:
        """Say what the rate is, since it is not that of a run."""
        return "bench's synthetic rate" + f" for a slice of {self.layers} layer(s)" * self.is_slice

    def same_work(self, other: "BenchResult") -> bool:
        alike = (self.family, self.layers) == (other.family, other.layers)
        return alike and math.isclose(self.flops_per_sample, other.flops_per_sample, rel_tol=_SAME_WORK)


def read_bench(path: Path) -> BenchResult | None:
    """Return None for a folder, a run's log or any other file. Raise InputError if it is `bench`'s but unusable."""
    with reading(path):
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return None
        content = path.read_bytes()
        text = content.decode(encoding_of(content), errors="replace")
        if ":::MLLOG" in text or '"world_size"' not in text:
            return None
        objects = list(_objects(_RANK_LABEL.sub("", text.replace("\r", "\n"))))
        found = [each for each in objects if each.keys() >= {*_OF_A_STEP}]
        if len(found) > 1:
            raise ValueError(f"it holds {len(found)} results of `bench`; save each to a file of its own")
        if not found and any(each.keys() >= {*_OF_A_LOADER} for each in objects):
            raise ValueError("it is from `bench --part input`, which times the loader and not training")
        return _result(path, found[0]) if found else None


def _objects(text: str) -> Iterator[dict[str, Any]]:
    at, false_starts = 0, 0
    while (start := _OBJECT.search(text, at)) and false_starts < _MAX_FALSE_STARTS:
        try:
            value, at = json.JSONDecoder().raw_decode(text, start.start())
        except json.JSONDecodeError as fault:
            if f'"{_OF_A_STEP[0]}"' in text[start.start() : fault.pos]:
                raise ValueError("the JSON of `bench` in it is cut short, or has other output inside it") from None
            at, false_starts = start.end(), false_starts + 1
        else:
            yield value


def _result(path: Path, stored: dict[str, Any]) -> BenchResult:
    family, projection = _field(stored, "benchmark", str), _field(stored, "projection", dict, optional=True)
    projected = None
    if projection:
        counts = (_positive(projection, name, int) for name in ("layers", "devices", "global_batch_size"))
        layers, devices, batch = counts
        projected = Projected(layers, devices, batch, _positive(projection, "samples_per_second", float))
    slow = [rank for rank in _field(stored, "ranks", list, optional=True) or [] if _field(rank, "slow", bool)]
    return BenchResult(
        path=str(path),
        family=family,
        benchmark=_field(stored, "logged_as", str, optional=True) or f"{family}_custom",
        accelerator=accelerator_model(_field(stored, "device", str)),
        accelerators=_positive(stored, "world_size", int),
        global_batch_size=_positive(stored, "global_batch_size", int),
        precision=_field(stored, "precision", str),
        layers=_field(stored, "layers", int, optional=True),
        is_slice=bool(_field(stored, "is_slice", bool, optional=True) or projection),
        flops_per_sample=_positive(stored, "flops_per_sample", float),
        samples_per_second=_positive(stored, "samples_per_second", float),
        tflops_per_device=_positive(stored, "tflops_per_device", float),
        projection=projected,
        slow_ranks=tuple(f"rank {_field(rank, 'rank', int)} on {_field(rank, 'host', str)}" for rank in slow),
        loss_is_finite=_field(stored, "loss_is_finite", bool),
    )


def _field(stored: object, name: str, kind: type, optional: bool = False) -> Any:
    value = stored.get(name) if isinstance(stored, dict) else None
    if not (isinstance(value, kind) or (optional and value is None)):
        raise ValueError(f"{name} is {'missing' if value is None else shown(value)}, which `bench` never writes")
    return value


def _positive(stored: dict[str, Any], name: str, kind: type) -> Any:
    value = _field(stored, name, object if kind is float else int)
    if not (is_number(value) and 1e-30 < value < 1e30):
        raise ValueError(f"{name} is {shown(value)}; expected a number above 0")
    return value
