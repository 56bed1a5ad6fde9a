"""Compare a device's results with the reference's."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class WrongResult(Exception):
    """A result is wrong in a way that a numerical error would not show."""


class Measured(NamedTuple):
    error: float | None = None
    tolerance: float | None = None
    remark: str = ""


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


def normal(*size: int, seed: int = 0) -> Tensor:
    """Draw values that bf16 holds exactly, so that the device and the reference get the same inputs."""
    generator = torch.Generator().manual_seed(hash((seed, size)) % 2**32)
    return torch.randn(size, generator=generator).bfloat16().float()
