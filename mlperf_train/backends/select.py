"""Everything that differs between kinds of device. Vendor names appear nowhere else."""

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.cuda.backend import CudaBackend
from mlperf_train.backends.hpu.backend import HpuBackend
from mlperf_train.backends.hpu.environment import prepare_environment
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.settings import Settings

_PREFERRED_FIRST: tuple[type[Backend], ...] = (CudaBackend, HpuBackend, CpuBackend)


def open_backend(settings: Settings, placement: Placement) -> Backend:
    prepare_environment(settings, placement)  # For callers that do not come through the command line.
    device = settings.device
    kind = next(each for each in _PREFERRED_FIRST if each.name == device or (device == "auto" and each.present()))
    try:
        return kind(settings, placement)
    except InputError as fault:
        if kind is CudaBackend and not kind.present():  # DEVICE may come from DGXSYSTEM, which the fault does not tell.
            advice = "The config is for a GPU, and none opens. To train on the CPU, set DEVICE=cpu."
            raise InputError(f"{str(fault).rstrip('.')}. {advice}") from fault
        raise


def require_one_precision(backend: Backend, world: World) -> None:
    if len(set(world.gather(backend.precision))) > 1:
        raise InputError("only some ranks have bf16 units, and all need one precision: set PRECISION=fp32 or bf16")
