"""The process groups of a layout."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from mlperf_train.parallel.compat import set_timeout
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.model_shard import Axis, ModelShard
from mlperf_train.parallel.world import COLLECTIVE_TIMEOUT


@dataclass(frozen=True)
class Mesh:
    layout: Layout = Layout()
    replica: int = 0  # The slice of the global batch that this rank works on.
    model_shard: ModelShard = ModelShard()
    pipeline: Axis = Axis()
    weight_replicas: Axis = Axis()  # The ranks that hold the same shard of the weights.
    fsdp_mesh: DeviceMesh | None = None
    # Without FSDP: the ranks that hold the same shard of the weights that TP replicates.
    unsplit_replicas: Axis = Axis()
    optimizer_shards: Axis = Axis()  # The ranks among which SHARDING=optimizer divides one copy of its state.

    @property
    def readers(self) -> Axis:
        """Return ranks that need the same starting weights, and so can share the work of reading them."""
        if self.layout.sharding == "optimizer":
            return self.optimizer_shards
        return self.weight_replicas if self.fsdp_mesh is None else Axis()


def build_mesh(layout: Layout, rank: int, device_type: str) -> Mesh:
    """Create the process groups. This is a collective, so every rank must call it."""
    replica = layout.index("dp", rank)
    if not layout.divides_model or layout.world_size == 1:
        return Mesh(layout, replica)
    ranks = torch.arange(layout.world_size).view(*layout.sizes.values())
    ranks = ranks.permute([list(layout.sizes).index(name) for name in ("pp", "tp", "dp", "cp")])
    work = DeviceMesh(device_type, ranks.contiguous(), mesh_dim_names=("pp", "tp", "dp", "cp"))
    # DP and CP ranks hold the same part of the model. Each `shard_size` neighbours shard one copy of it.
    holders = ranks.reshape(layout.pp, layout.tp, -1, layout.shard_size)
    weights = DeviceMesh(device_type, holders.contiguous(), mesh_dim_names=("stage", "slice", "copy", "shard"))
    meshes, copies, fsdp_mesh = [work, weights], _axis(weights, "copy"), None
    unsplit = copies
    if layout.uses_fsdp:
        fsdp_mesh, unsplit = weights["copy", "shard"] if copies.size > 1 else weights["shard"], Axis()
    elif layout.tp > 1:  # On TP's own group, the gradient all-reduce would delay the backward pass's collectives.
        alike = holders.movedim(3, 1).reshape(layout.pp * layout.shard_size, -1).sort().values
        meshes.append(DeviceMesh(device_type, alike, mesh_dim_names=("shards", "within")))
        unsplit = _axis(meshes[-1], "within")
    if dist.get_backend() != "fake":  # A dry run never waits.
        for group in (group for mesh in meshes for group in mesh.get_all_groups()):
            set_timeout(COLLECTIVE_TIMEOUT, group)  # A new group does not inherit the timeout.
    shard = ModelShard(_axis(work, "tp"), _axis(work, "cp"))
    optimizer_shards = _axis(weights, "shard") if layout.sharding == "optimizer" else Axis()
    return Mesh(layout, replica, shard, _axis(work, "pp"), copies, fsdp_mesh, unsplit, optimizer_shards)


def _axis(mesh: DeviceMesh, name: str) -> Axis:
    return Axis(mesh[name].size(), mesh.get_local_rank(name), mesh.get_group(name))
