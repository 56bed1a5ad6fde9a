"""Types and helpers that all checks use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_backend
from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings, parse_settings

Texts = Mapping[str, object]  # Settings, under their names in a config.

# Every FP8 or FP4 provider and recipe, with the settings that select it.
LOW_PRECISIONS: dict[str, Texts] = {
    "FP8 torch": {"FP8": 1, "FP8_PROVIDER": "torch"},
    "FP8 te current": {"FP8": 1, "FP8_PROVIDER": "te", "FP8_RECIPE": "current"},
    "FP8 te delayed": {"FP8": 1, "FP8_PROVIDER": "te", "FP8_RECIPE": "delayed"},
    "FP8 te mxfp8": {"FP8": 1, "FP8_PROVIDER": "te", "FP8_RECIPE": "mxfp8"},
    "FP4 te": {"FP4": 1},
}


class NotOffered(Exception):
    """The machine lacks this path, so a run that asked for it would stop with an error."""


class WrongResult(Exception):
    """A result is wrong in a way that a numerical error would not show."""


class Measured(NamedTuple):
    error: float | None = None
    tolerance: float | None = None
    remark: str = ""


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[], Measured]


@dataclass(frozen=True)
class Machine:
    texts: Texts
    placement: Placement

    def settings(self, kind: type[Settings], changes: Texts) -> Settings:
        return parse_settings(kind, {name: str(value) for name, value in {**self.texts, **changes}.items()})

    def backend(self, changes: Texts) -> Backend:
        try:
            return open_backend(self.settings(Settings, changes), self.placement)
        except InputError as refusal:
            raise NotOffered(str(refusal)) from refusal

    def reference(self) -> Backend:
        """Return the reference back end: the CPU in fp32, with the portable kernels."""
        backend = self.backend({"DEVICE": "cpu", "PRECISION": "fp32", "COMPILE": 0})
        backend.kernels = Kernels()
        return backend


def precision_of(backend: Backend) -> str:
    return backend.kernels.matmuls.precision or backend.precision


def largest_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> Measured:
    """Return the largest relative error of any tensor, in the L2 norm."""
    errors = {}
    for name, wanted in expected.items():
        got, wanted = found[name].detach().cpu().float(), wanted.detach()
        if got.shape != wanted.shape:
            raise WrongResult(f"{name} has shape {list(got.shape)}, not {list(wanted.shape)}")
        if not got.isfinite().all():
            raise WrongResult(f"{name} is not finite")
        errors[name] = float((got - wanted).norm() / (wanted.norm() or 1))
    worst = max(errors, key=errors.__getitem__)
    return Measured(errors[worst], tolerance, f"in {worst}" if errors[worst] > tolerance else "")


def normal(*size: int, seed: Any = 0) -> Tensor:
    """Draw values that bf16 holds exactly, so that the device and the reference get the same inputs."""
    generator = torch.Generator().manual_seed(hash((seed, size)) % 2**32)
    return torch.randn(size, generator=generator).bfloat16().float()
