"""The devices and the default process group of a loop that uses torch. The group may come and go at any time."""

import platform
import sys
from typing import Any

import torch
import torch.distributed as dist

from mlperf_train.backends.in_use import device_name, devices_in_use, synchronize
from mlperf_train.mllog.ranks import Ranks

_OTHER_FRAMEWORKS = {"jax", "tensorflow", "torch_xla"}  # With one of these, torch may not see the devices.


class TorchRanks(Ranks):
    @property
    def has_group(self) -> bool:
        return dist.is_available() and dist.is_initialized()

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.has_group else 0

    @property
    def size(self) -> int:
        return dist.get_world_size() if self.has_group else 1

    def wait(self) -> None:
        for device in devices_in_use():
            synchronize(device)
        if self.size > 1:
            index = _group_device().index
            dist.barrier(device_ids=None if index is None else [index])

    def of_rank_0(self, value: float) -> float:
        if self.size == 1:
            return value
        # Not every device has float64, and rounding could move the value across the target.
        bits = torch.tensor([value], dtype=torch.float64, device="cpu").view(torch.int32).to(_group_device())
        dist.broadcast(bits, 0)
        return bits.cpu().view(torch.float64).item()

    def devices(self) -> dict[str, Any] | None:
        if not (used := devices_in_use()):
            on_cpu = _OTHER_FRAMEWORKS.isdisjoint(sys.modules)
            name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
            return {"name": name, "count": self.size} if on_cpu else None
        if self.size > 1 and len(used) > 1:  # The ranks may share some of them.
            return None
        return {"name": device_name(used[0]), "count": self.size * len(used)}


def _group_device() -> torch.device:
    """Return where the group takes its tensors. NCCL takes none on the CPU."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    used = devices_in_use()
    return getattr(dist.group.WORLD, "bound_device_id", None) or (used[0] if len(used) == 1 else torch.device(kinds[0]))
