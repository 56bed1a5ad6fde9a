"""The CUDA back end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend, Step, accelerator_dtype
from mlperf_train.backends.cuda.decoder import CudaDecoder
from mlperf_train.backends.cuda.graphs import Replayer
from mlperf_train.backends.cuda.health import read_health
from mlperf_train.backends.cuda.kernels import CudaFp32Kernels, CudaKernels
from mlperf_train.backends.cuda.matmuls import choose_cast, choose_matmuls
from mlperf_train.backends.health import Health
from mlperf_train.data.images.device_decoder import DeviceDecoder
from mlperf_train.data.images.views import View
from mlperf_train.errors import InputError, first_line
from mlperf_train.ops.adagrad import Adagrad, TableKernels
from mlperf_train.ops.optim import Lamb
from mlperf_train.parallel.placement import Placement
from mlperf_train.settings import Settings

_DDP_STEPS_BEFORE_CAPTURE = 11  # torch requires this many eager steps before DDP is captured in a graph.
_PORTABLE_AND_MAPPED = 3  # The flags of cudaHostRegister.


class CudaBackend(Backend):
    name = "cuda"
    collectives = "nccl"
    pins_memory = True

    def __init__(self, settings: Settings, placement: Placement) -> None:
        found = torch.cuda.device_count() if self.present() else 0
        if found < placement.local_size:
            raise InputError(
                f"DEVICE=cuda with DGXNGPU={placement.local_size} needs {placement.local_size} CUDA device(s), "
                f"and torch {torch.__version__} finds {found}"
            )
        self.device = torch.device("cuda", placement.local_rank)
        torch.cuda.set_device(self.device)
        self.compute_dtype, capability = accelerator_dtype(settings), torch.cuda.get_device_capability()
        if self.compute_dtype == torch.bfloat16 and capability < (8, 0):
            raise InputError(f"{self.describe()} has no bf16, which needs compute capability 8.0. Set PRECISION=fp32.")
        torch.backends.cudnn.benchmark = True
        self.compiles = settings.compile is not False
        if self.compute_dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # Convolutions would keep only 10 bits of each mantissa.
            self.kernels = CudaFp32Kernels()
        else:
            self.kernels = CudaKernels(choose_matmuls(settings, capability), self.compiles)
            self.kernels.with_head(settings, choose_cast(settings))
        self._copies, self._graphs = torch.cuda.Stream(), settings.cuda_graphs
        if self._graphs:
            self.min_warm_up_steps = 1 + (1 if placement.size == 1 else _DDP_STEPS_BEFORE_CAPTURE)
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.

    @staticmethod
    def present() -> bool:
        return torch.cuda.is_available()

    @staticmethod
    def count() -> int:
        return torch.cuda.device_count()

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def versions(self) -> dict[str, str]:
        found = {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        found["compute capability"] = "{}.{}".format(*torch.cuda.get_device_capability(self.device))
        if torch.distributed.is_nccl_available():
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        with suppress(OSError):
            found["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
        return found

    def capacity(self) -> dict[str, float]:
        return {"memory_gib": round(torch.cuda.get_device_properties(self.device).total_memory / 2**30)}

    def pci_address(self) -> str:
        found: Any = torch.cuda.get_device_properties(self.device)  # The stubs lack these fields.
        return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"

    def fuse_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if isinstance(optimizer, Lamb) and self.compiles:
            optimizer.update_matrix = torch.compile(optimizer.update_matrix, fullgraph=True, dynamic=False)
        if isinstance(optimizer, Adagrad) and self.compiles:
            optimizer.update_weights = torch.compile(optimizer.update_weights, fullgraph=True, dynamic=False)
        for group in optimizer.param_groups:
            group["capturable"] = self._graphs
        return optimizer

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    def table_kernels(self) -> TableKernels:
        if not self.compiles:  # Triton needs a C compiler too.
            return TableKernels()
        from mlperf_train.backends.cuda.triton_tables import TritonTableKernels

        return TritonTableKernels()

    def capture_step(self, step: Step) -> Step:
        return Replayer(step, self.min_warm_up_steps - 1) if self._graphs else step

    def upload(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        # The host runs one step ahead, so a copy on a separate stream overlaps the previous step.
        with torch.cuda.stream(self._copies):
            batch = {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
        compute = torch.cuda.current_stream()
        compute.wait_stream(self._copies)
        for tensor in batch.values():
            tensor.record_stream(compute)
        return batch

    def beside_step(self, work: Callable[[], dict[str, Tensor]]) -> Callable[[], dict[str, Tensor]]:
        with torch.cuda.stream(self._side):
            batch, done = work(), self._side.record_event()

        def finish() -> dict[str, Tensor]:
            compute = torch.cuda.current_stream()
            compute.wait_event(done)
            for tensor in batch.values():
                tensor.record_stream(compute)
            return batch

        return finish

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    @contextmanager
    def map_host_memory(self, stored: Tensor) -> Iterator[Tensor]:
        """Pinned memory has the same address on the GPU, whose kernels can then read it over PCIe or NVLink."""
        runtime, address = torch.cuda.cudart(), stored.data_ptr()
        if code := int(runtime.cudaHostRegister(address, stored.nbytes, _PORTABLE_AND_MAPPED)):
            raise InputError(f"cannot pin {stored.nbytes / 2**30:,.1f} GiB of host memory: CUDA error {code}")
        try:
            interface = {"shape": (stored.nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
            mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
            yield mapped.view(stored.dtype).view(stored.shape)
        finally:
            with suppress(RuntimeError):  # An error on the GPU would be raised again here.
                torch.cuda.synchronize()
            runtime.cudaHostUnregister(address)

    def take_mapped_rows(self, mapped: Tensor, indices: Tensor) -> Tensor:
        if not self.compiles:  # Triton needs a C compiler too.
            return super().take_mapped_rows(mapped, indices)
        from mlperf_train.backends.cuda.triton_rows import take_rows

        return take_rows(mapped, indices)

    def open_decoder(self, view: View, batch_size: int) -> DeviceDecoder:
        return CudaDecoder(view, batch_size, self.device)

    def read_async(self, scalar: Tensor) -> Callable[[], float]:
        copy = torch.empty((), dtype=scalar.dtype, pin_memory=True).copy_(scalar, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def read() -> float:
            copied.synchronize()
            return copy.item()

        return read

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def timestamp(self) -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def wait_until(self, timestamp: Any) -> None:
        timestamp.synchronize()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        later.synchronize()
        return earlier.elapsed_time(later) / 1000

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    @contextmanager
    def open_power_meter(self) -> Iterator[Callable[[], float]]:
        with self._nvml() as (nvml, gpu):
            yield lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000

    def health(self) -> Health:
        with self._nvml() as (nvml, gpu):
            return read_health(nvml, gpu)

    @contextmanager
    def _nvml(self) -> Iterator[tuple[Any, Any]]:
        try:
            import pynvml
        except ImportError:
            raise InputError("NVML's binding is missing: pip install nvidia-ml-py") from None
        try:
            pynvml.nvmlInit()
            # NVML numbers all GPUs and CUDA only the visible ones, so their indices can differ.
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self.device).uuid}")
            pynvml.nvmlDeviceGetPowerUsage(handle)
        except pynvml.NVMLError as error:
            raise InputError(f"NVML cannot read {self.describe()}: {first_line(error)}") from error
        try:
            yield pynvml, handle
        finally:
            pynvml.nvmlShutdown()
