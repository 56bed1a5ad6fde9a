"""Everything that differs between kinds of device. Vendor names appear nowhere else."""

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu import CpuBackend
from mlperf_train.backends.cuda import CudaBackend
from mlperf_train.backends.hpu import HpuBackend
from mlperf_train.before_import import prepare_environment
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

_PREFERRED_FIRST: tuple[type[Backend], ...] = (CudaBackend, HpuBackend, CpuBackend)


def open_backend(settings: Settings, placement: Placement) -> Backend:
    prepare_environment(settings, placement)  # For callers that do not come through the command line.
    device = settings.device
    kind = next(each for each in _PREFERRED_FIRST if each.name == device or (device == "auto" and each.present()))
    return kind(settings, placement)
