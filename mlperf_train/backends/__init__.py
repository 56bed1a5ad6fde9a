"""Everything that differs between kinds of device. Vendor names appear nowhere else."""

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu import CpuBackend
from mlperf_train.backends.cuda import CudaBackend
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

_PREFERRED_FIRST: tuple[type[Backend], ...] = (CudaBackend, CpuBackend)


def open_backend(settings: Settings, placement: Placement) -> Backend:
    device = settings.device
    for kind in _PREFERRED_FIRST:
        if kind.name == device or (device == "auto" and kind.present()):
            return kind(settings, placement)
    names = " and ".join(kind.name for kind in _PREFERRED_FIRST)
    raise InputError(f"DEVICE={device} is not available: this version has back ends for {names}")
