"""The stand-ins for vendors' libraries reject wrong calls. Otherwise the tests that use them would prove nothing."""

import os
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from tests.support import te_stand_in
from tests.support.gaudi_processes import SRUN, open_gaudi, passes, rejected

pytestmark = pytest.mark.slow


def a_plugin_that_torch_loads_before_the_mode_is_set():
    with pytest.raises(RuntimeError) as failure:
        torch._import_device_backends()
    assert "before PT_HPU_LAZY_MODE" in str(failure.value.__cause__)


def a_plugin_that_is_loaded_before_the_rank_is_set():
    os.environ.update(SRUN, PT_HPU_LAZY_MODE="0")
    with rejected("before RANK"):
        import_module("habana_frameworks.torch")


def wrong_arguments():
    open_gaudi()
    import intel_transformer_engine as engine
    from habana_frameworks.torch.hpex import kernels, normalization, optimizers

    x, table = torch.ones(2, 4, 16, 8), torch.ones(1, 1, 16, 8)
    attention = kernels.FusedSDPA.apply
    for call in (
        lambda: attention(x, x, x, is_causal=True),
        lambda: torch.hpu.synchronize(0),
        lambda: optimizers.FusedLamb([x], foreach=True),
        lambda: dist.init_process_group("hccl", device_id=None),
    ):
        with pytest.raises(TypeError):
            call()
    for words, call in {
        "one type": lambda: attention(x, x, x.bfloat16()),
        "additive": lambda: attention(x, x, x, torch.ones(2, 1, 16, 16, dtype=torch.bool)),
        "misplaced": lambda: attention(x, x, x, None, True),
        "must be causal": lambda: attention(x, x, x, None, 0.0, False, None, "fast", True),
        "length first": lambda: kernels.RotaryPosEmbeddingHelperV1.apply(x, table, table, 0),
        "gamma must have one type": lambda: normalization.FusedRMSNorm.apply(x.bfloat16(), torch.ones(8), 1e-5),
        "not the recipe": lambda: engine.fp8_autocast(True, object()).__enter__(),
        "dynamic=False": lambda: import_module("habana_frameworks.torch").hpu_backend(None, [torch.SymInt(None)]),
    }.items():
        with rejected(words):
            call()
    with pytest.raises(RuntimeError, match="foreach"):
        torch.nn.utils.get_total_norm([x], foreach=True)


def an_average():
    open_gaudi()
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(2))
    with rejected("Unsupported ReduceOp"):
        dist.all_reduce(torch.ones(2), dist.ReduceOp.AVG)
    with rejected("Unsupported ReduceOp"):
        torch.ops._c10d_functional.all_reduce(torch.ones(2), "avg", dist.group.WORLD.group_name)


def new_shapes_and_numbers_in_the_timed_region():
    open_gaudi()
    full, short = torch.ones(4), torch.ones(3)
    full.mul(0.5)
    import_module("stand_in.watch").WATCH.clock_runs = True
    full.mul(0.5)
    for call in (lambda: short.mul(0.5), lambda: full.mul(0.25)):
        with rejected("new after the warm-up"):
            call()


@pytest.mark.parametrize(
    "check",
    [
        a_plugin_that_torch_loads_before_the_mode_is_set,
        a_plugin_that_is_loaded_before_the_rank_is_set,
        wrong_arguments,
        an_average,
        new_shapes_and_numbers_in_the_timed_region,
    ],
)
def test_the_gaudi_stand_in_rejects(check):
    assert passes(check)


def test_the_transformer_engine_stand_in_rejects_wrong_keywords(monkeypatch):
    te_stand_in.require_wheel()
    te = te_stand_in.install(monkeypatch, (9, 0))
    with pytest.raises(TypeError, match="fp8_recipe"):
        te.autocast(fp8_recipe=None)  # This keyword belongs to the older `fp8_autocast`.
    with pytest.raises(TypeError, match="use_bias"):
        te.Linear(16, 16, use_bias=False)
