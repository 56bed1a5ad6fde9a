"""Imitate what the real plugin does on import."""

import os
from datetime import timedelta

from habana_frameworks.torch import core, hpu
from stand_in import autocast, require, seams
from stand_in.watch import WATCH, used

import torch
import torch.distributed as dist
from torch._dynamo import register_backend

require("PT_HPU_LAZY_MODE" in os.environ, "loaded before PT_HPU_LAZY_MODE was set, and its default differs by release")
if "SLURM_PROCID" in os.environ:
    require(os.environ.get("RANK"), "loaded before RANK was set, and the plugin does not read Slurm's variables")

_init_process_group, _new_group = dist.init_process_group, dist.new_group


def init_process_group(
    backend,
    init_method=None,
    timeout=timedelta(seconds=1800),
    world_size=-1,
    rank=-1,
    store=None,
    group_name="",
    pg_options=None,
):
    _init_process_group(backend, init_method, timeout, world_size, rank, store, group_name, pg_options)


def new_group(ranks=None, timeout=dist.default_pg_timeout, backend=None, pg_options=None):
    return _new_group(ranks, timeout, backend, pg_options)


def _hccl(store, rank, size, timeout):
    require(hpu.is_initialized(), "claim the card before the process group, or DeviceMesh picks one")
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _without_averages(options):
    """Reject AVG in the options class of a reduction that starts in Python. `Watch` checks the functional ones."""
    field = options.reduceOp

    def choose(self, operator):
        known = (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT)
        require(operator in known, "Unsupported ReduceOp for HCCL process group")
        field.fset(self, operator)

    options.reduceOp = property(field.fget, choose)


def hpu_backend(graph, inputs):
    require(not any(isinstance(each, torch.SymInt) for each in inputs), "compile with dynamic=False")
    require(not WATCH.clock_runs, "compiled after the warm-up")

    def run(*arguments):
        used.add("hpu_backend")
        with WATCH:
            return graph(*arguments)

    return run


torch._register_device_module("hpu", hpu)
torch.Tensor.record_stream = lambda tensor, stream: None
dist.init_process_group, dist.new_group = init_process_group, new_group
dist.Backend.register_backend("hccl", _hccl, devices=["cpu"])
for _kind in ("Allreduce", "AllreduceCoalesced", "Reduce", "ReduceScatter"):
    _without_averages(getattr(torch._C._distributed_c10d, f"{_kind}Options"))
if core.LAZY:
    core.require_mark_steps()
else:
    register_backend(hpu_backend)
autocast.install()
seams.install()
WATCH.__enter__()
