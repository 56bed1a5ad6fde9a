"""Names in torch.distributed that differ between torch 2.9 and later releases."""

import inspect

import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather_autograd = getattr(functional, "all_gather_single_autograd", None) or functional.all_gather_tensor_autograd
reduce_scatter_autograd = (
    getattr(functional, "reduce_scatter_single_autograd", None) or functional.reduce_scatter_tensor_autograd
)

# DDP's options for not broadcasting rank 0's buffers before each forward pass.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
DDP_KEEP_OWN_BUFFERS: dict = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}
