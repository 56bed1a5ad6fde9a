"""Start a command's ranks, and set up each rank's environment. This must happen before torch is imported."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import TypeVar

from mlperf_train.backends.hpu.environment import prepare_environment
from mlperf_train.config.load import Config
from mlperf_train.errors import InputError, note
from mlperf_train.parallel.launcher import launch
from mlperf_train.parallel.placement import Placement, launcher_rank, own_ranks

_T = TypeVar("_T")
_Task = Callable[[Config, Placement], _T]
_TRAIN_MODULES = (
    "torch filelock google_crc32c h5py huggingface_hub PIL psutil pyarrow rich safetensors simplejpeg sklearn "
    "faster_coco_eval "
    "requests scipy tokenizers"
)


def command_rank(command: str) -> int:
    """Return this process's rank. `prepare` and `plan` have no ranks, even under a launcher."""
    return 0 if command in ("prepare", "plan") else launcher_rank()


def require_train_extra() -> None:
    if missing := [module for module in _TRAIN_MODULES.split() if not find_spec(module)]:
        advice = 'In a clone: pip install ".[train]"'
        raise InputError(f"training needs the train extra ({missing[0]} is missing). {advice}")


def require_tensorboard_extra(config: Config) -> None:
    if config.settings.tensorboard and not find_spec("tensorboard"):
        raise InputError('TENSORBOARD=1 needs the tensorboard extra. In a clone: pip install ".[tensorboard]"')


def on_each_rank(config: Config, options: Namespace, work: _Task[int], before_launch: _Task[None] | None = None) -> int:
    """Call `work` if this process is a rank. Otherwise start this node's ranks, and wait for them."""
    from mlperf_train.parallel.orphans import end_with_launcher  # It needs the train extra.

    settings, notes = config.settings, list(config.notes)
    if unavailable := settings.unavailable():
        raise InputError(" ".join(unavailable))
    ranks = own_ranks(settings.dgxnnodes, settings.dgxngpu)
    placement = ranks[0]
    settings.layout(placement.size)  # Reject a bad layout before any rank starts.
    if options.devices not in (None, placement.local_size):
        raise InputError(f"--devices {options.devices}, but the launcher started {placement.local_size} on this node")
    end_with_launcher(reports=placement.local_rank == 0)
    if len(ranks) > 1:
        if before_launch:
            before_launch(config, placement)
        return launch(options.argv, ranks)
    if (expected := settings.dgxnnodes * settings.dgxngpu) not in (1, placement.size):
        notes.append(f"warning: the config is for {expected} devices, and the launcher started {placement.size}")
    settings = replace(settings, dgxngpu=placement.local_size, dgxnnodes=placement.size // placement.local_size)
    for message in notes if placement.rank == 0 else []:
        note(message)
    export_variables(config)
    prepare_environment(settings, placement)
    status = work(replace(config, settings=settings), placement)
    # Only rank 0 returns the exit status. If another rank failed, the launcher would kill rank 0 while it prints.
    return 0 if placement.rank else status


def without_device(config: Config) -> None:
    """Set up the environment of a command that runs in one process and opens no accelerator."""
    export_variables(config)
    prepare_environment(replace(config.settings, device="cpu"), Placement())


def export_variables(config: Config) -> None:
    """A process that starts ranks must not export a config's variables, because each rank reads the config again."""
    for name, value in config.exports.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
