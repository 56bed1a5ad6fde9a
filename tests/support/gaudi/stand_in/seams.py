"""All of the stand-in's patches to other code, which make the CPU pass for a Gaudi, and observe a run."""

import sys
from functools import partial
from importlib.machinery import PathFinder

import torch
from torch.nn.utils import clip_grad
from torch.utils._foreach_utils import _device_has_foreach_support
from torch.utils._python_dispatch import _disable_current_modes

from mlperf_train.backends.hpu.backend import HpuBackend
from mlperf_train.mllog.run_log import RunLog
from stand_in import require
from stand_in.watch import WATCH, used


def install():
    require(HpuBackend.device == torch.device("hpu"), "a process holds one card, which has no index")
    HpuBackend.device = torch.device("cpu")
    foreach = _device_has_foreach_support(torch.device("hpu"))
    clip_grad._device_has_foreach_support = clip_grad._has_foreach_support = lambda *_: foreach
    sys.meta_path.insert(0, _DeepSpeedOnTheCpu())
    torch.compile = partial(_compile_unwatched, torch.compile)
    write = RunLog.write

    def write_and_watch(self, key, *value, **metadata):
        write(self, key, *value, **metadata)
        if key == "run_start":
            used.clear()
        if key == "run_stop":
            sys.stderr.write(f"the stand-in ran: {' '.join(sorted(used))}\n")  # One write does not interleave.
        WATCH.clock_runs = {"run_start": True, "run_stop": False}.get(key, WATCH.clock_runs)

    def hand_over(self, close=RunLog.hand_over):
        close(self)
        write_and_watch(self, "run_stop", status="aborted")  # The log drops it. Offline evaluation is not timed.

    RunLog.write, RunLog.hand_over = write_and_watch, hand_over


def _compile_unwatched(compile_, function, **options):
    """Leave `Watch`, since torch 2.9's guards always fail under a dispatch mode. `hpu_backend` enters it again."""
    compiled = compile_(function, **options)

    def call(*arguments, **keywords):
        with _disable_current_modes():
            return compiled(*arguments, **keywords)

    return call


class _DeepSpeedOnTheCpu:
    """Makes DeepSpeed's own Gaudi class run on the CPU, by changing only the device's name."""

    def find_spec(self, name, path, target=None):
        if name != "deepspeed.accelerator.hpu_accelerator":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_rename(module):
            execute(module)
            kind = module.HPU_Accelerator
            kind.device_name = kind.current_device_name = lambda *_: "cpu"
            kind.on_accelerator = lambda *_: True

        spec.loader.exec_module = execute_and_rename
        return spec
