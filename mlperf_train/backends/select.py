"""Open the back end that the DEVICE setting selects."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlperf_train.backends.base import Backend
from mlperf_train.backends.cpu.backend import CpuBackend
from mlperf_train.backends.cuda.backend import CudaBackend
from mlperf_train.backends.hpu.backend import HpuBackend
from mlperf_train.backends.hpu.environment import prepare_environment
from mlperf_train.errors import InputError
from mlperf_train.parallel.binding import bind_near
from mlperf_train.parallel.mesh import Mesh, build_mesh
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World, connected
from mlperf_train.settings import Settings

PREFERRED_FIRST: tuple[type[Backend], ...] = (CudaBackend, HpuBackend, CpuBackend)


def open_backend(settings: Settings, placement: Placement) -> Backend:
    prepare_environment(settings, placement)  # Callers from Python have not done this yet.
    device = settings.device
    kind = next(each for each in PREFERRED_FIRST if each.name == device or (device == "auto" and each.present()))
    try:
        return kind(settings, placement)
    except InputError as error:
        if kind is CudaBackend and not kind.present():  # DGXSYSTEM may have implied DEVICE, so explain the choice.
            advice = "The config is for a GPU, but none is available. To train on the CPU, set DEVICE=cpu."
            raise InputError(f"{str(error).rstrip('.')}. {advice}") from error
        raise


@contextmanager
def open_rank(settings: Settings, placement: Placement) -> Iterator[tuple[Backend, World, Mesh]]:
    """Open this rank's device, move to the CPUs nearest to it, and join the other ranks in the settings' layout."""
    backend = open_backend(settings, placement)
    bind_near(backend.pci_address(), placement)
    with connected(placement, backend.collectives, backend.device) as world:
        if len(set(world.gather(backend.precision))) > 1:
            raise InputError("only some ranks have bf16 units, and all need one precision: set PRECISION=fp32 or bf16")
        yield backend, world, build_mesh(settings.layout(world.size), world.rank, backend.device.type)
