"""The stand-in patches torch permanently, so anything that uses it runs in a forked process."""

import os
import sys
from importlib import import_module

import pytest

from mlperf_train.backends.select import open_backend
from mlperf_train.parallel.placement import Placement
from tests.support.helpers import ROOT, settings_of
from tests.support.ranks import _CONTEXT

STAND_IN = str(ROOT / "tests/support/gaudi")
SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}


def install(**variables):
    sys.path.insert(0, STAND_IN)
    os.environ.update(variables)


def open_gaudi(**settings):
    return open_backend(settings_of("llama31", {"DEVICE": "hpu", "HPU_MODE": "eager"} | settings), Placement())


def rejected(words):
    return pytest.raises(import_module("stand_in").Rejected, match=words)


def _call(environment, function, arguments):
    os.environ.clear()
    install(**environment)
    function(*arguments)


def passes(function, *arguments):
    """Return whether `function` succeeds in a forked process. Any traceback goes to the captured output."""
    process = _CONTEXT.Process(target=_call, args=(dict(os.environ), function, arguments))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode == 0
