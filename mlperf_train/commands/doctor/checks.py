"""A check, and the machine on which it opens back ends with settings of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlperf_train.backends.base import Backend
from mlperf_train.backends.select import open_backend
from mlperf_train.commands.doctor.compare import Measured
from mlperf_train.errors import InputError
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings
from mlperf_train.settings_parser import parse_settings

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

    def backend(self, changes: Texts, kind: type[Settings] = Settings) -> Backend:
        try:
            return open_backend(self.settings(kind, changes), self.placement)
        except InputError as refusal:
            raise NotOffered(str(refusal)) from refusal

    def reference(self) -> Backend:
        """Return the reference back end: the CPU in fp32, with the portable kernels."""
        backend = self.backend({"DEVICE": "cpu", "PRECISION": "fp32", "COMPILE": 0})
        backend.kernels = Kernels()
        return backend
