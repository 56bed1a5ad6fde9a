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
    stage: Axis = Axis()  # Without FSDP: the ranks with the same layers, which all hold the weights that TP replicates.


def build_mesh(layout: Layout, rank: int, device_type: str) -> Mesh:
    """Create the process groups. This is a collective, so every rank must call it."""
    replica = layout.index("dp", rank)
    if not layout.divides_model:
        return Mesh(layout, replica)
    ranks = torch.arange(layout.world_size).view(*layout.sizes.values())
    ranks = ranks.permute([list(layout.sizes).index(name) for name in ("pp", "tp", "dp", "cp")])
    work = DeviceMesh(device_type, ranks.contiguous(), mesh_dim_names=("pp", "tp", "dp", "cp"))
    # DP and CP ranks hold the same part of the model. Each `shard_size` neighbours shard one copy of it.
    holders = ranks.reshape(layout.pp, layout.tp, -1, layout.shard_size)
    weights = DeviceMesh(device_type, holders.contiguous(), mesh_dim_names=("stage", "slice", "copy", "shard"))
    meshes, copies, shards = [work, weights], _axis(weights, "copy"), None
    stage = copies
    if layout.sharding == "fsdp" and layout.shard_size > 1:
        shards, stage = weights["copy", "shard"] if copies.size > 1 else weights["shard"], Axis()
    elif layout.tp > 1:  # On TP's own group, the gradient all-reduce would delay the backward pass's collectives.
        stages = ranks.reshape(layout.pp, -1).sort().values
        meshes.append(DeviceMesh(device_type, stages, mesh_dim_names=("stages", "within")))
        stage = _axis(meshes[-1], "within")
    if dist.get_backend() != "fake":  # A dry run never waits.
        for group in (group for mesh in meshes for group in mesh.get_all_groups()):
            set_timeout(COLLECTIVE_TIMEOUT, group)  # A new group does not inherit the timeout.
    shard = ModelShard(_axis(work, "tp"), _axis(work, "cp"))
    return Mesh(layout, replica, shard, _axis(work, "pp"), copies, shards, stage)


def _axis(mesh: DeviceMesh, name: str) -> Axis:
    return Axis(mesh[name].size(), mesh.get_local_rank(name), mesh.get_group(name))
