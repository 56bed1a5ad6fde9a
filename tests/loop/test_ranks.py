"""Who writes the log, and what it waits for. tests/callbacks/test_two_ranks.py has a real process group."""

import sys
from types import SimpleNamespace

import pytest
import torch

from mlperf_train.api import Ranks
from mlperf_train.loop import torch_ranks
from tests.support.own_loops import ending, new_log, only_log

SRUN = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID="


def run(folder, **changes):
    with new_log(folder, **changes) as log:
        log.start()
        assert log.evaluated(1, samples=8)
    return log


@pytest.mark.parametrize(
    "variables",
    [
        f"{SRUN}0",
        "RANK=3",
        "RANK=3 WORLD_SIZE=1",
        "RANK=none WORLD_SIZE=4",
        "SLURM_ARRAY_TASK_ID=5 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
    ],
)
def test_rank_0_and_a_task_on_its_own_write(tmp_path, export, capsys, variables):
    export(variables)
    run(tmp_path)
    assert ending(tmp_path) == "success" and not capsys.readouterr().err


@pytest.mark.parametrize(
    "variables",
    [
        f"{SRUN}2",
        "WORLD_SIZE=4 RANK=2",
        "TORCHELASTIC_RUN_ID=x WORLD_SIZE=4 RANK=2",
        "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=2",
    ],
)
def test_another_rank_of_a_launcher_says_why_it_writes_nothing(tmp_path, export, capsys, variables):
    export(variables)
    assert run(tmp_path / "logs").path is None and not any(tmp_path.iterdir())
    assert f"writes no log, because it has {variables.split()[-1]}" in capsys.readouterr().err
    assert run(tmp_path / "logs", ranks=Ranks()).path.exists()


def test_a_users_ranks_are_waited_for_before_each_reading_and_decide_the_quality(tmp_path):
    written = []

    class Own(Ranks):
        def wait(self):
            written.append(only_log(tmp_path).records[-1].key if any(tmp_path.iterdir()) else None)

        def of_rank_0(self, value):
            return 0.95

        def devices(self):
            return {"name": "TPU v5e", "count": 8}

    run(tmp_path, ranks=Own())
    assert written == [None, "run_start", "devices", "eval_start"]
    assert [only_log(tmp_path).value(key) for key in ("eval_accuracy", "devices")] == [0.95, Own().devices()]


@pytest.fixture
def gpus(monkeypatch):
    """Stand in for four GPUs. The test names those that hold memory."""
    state = SimpleNamespace(used=[], waited=[])
    calls = {"is_initialized": lambda: bool(state.used), "device_count": lambda: 4, "synchronize": state.waited.append}
    calls |= {"memory_reserved": lambda index: index in state.used, "get_device_name": lambda _: "NVIDIA H100"}
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    return state


@pytest.mark.parametrize("used", [[], [2], [1, 3]])
def test_it_waits_for_the_gpus_in_use_and_starts_no_other(tmp_path, gpus, used):
    gpus.used = used
    run(tmp_path)
    devices = only_log(tmp_path).value("devices")
    assert gpus.waited == used * 4 and (devices["count"], "H100" in devices["name"]) == (len(used) or 1, bool(used))


@pytest.mark.parametrize(("config", "device"), [("cuda:nccl", "cuda:2"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_a_group_gets_tensors_on_a_device_that_it_takes(gpus, monkeypatch, config, device):
    gpus.used = [2]
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: config)
    assert torch_ranks._group_device() == torch.device(device)


@pytest.mark.parametrize(("lazy", "expected"), [(False, ["wait"]), (True, ["mark_step", "wait"])])
def test_it_waits_for_gaudi(monkeypatch, lazy, expected):
    calls = []
    hpu = SimpleNamespace(is_available=lambda: True, synchronize=lambda: calls.append("wait"))
    core, internal = SimpleNamespace(mark_step=lambda: calls.append("mark_step")), SimpleNamespace(is_lazy=lambda: lazy)
    for name, module in {"hpu": hpu, "core": core, "utils.internal": internal}.items():
        monkeypatch.setitem(sys.modules, f"habana_frameworks.torch.{name}", module)
    monkeypatch.setattr(torch, "hpu", hpu, raising=False)
    torch_ranks.TorchRanks().wait()
    assert calls == expected
