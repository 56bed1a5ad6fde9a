"""Import DeepSpeed and attach it to the existing device and process group."""

import logging
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch.distributed as dist

from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement

LARGEST_BUCKET = 500_000_000  # In elements. DeepSpeed allocates this much even for a small model.


def import_deepspeed(device: str, collectives: str, placement: Placement) -> Any:
    if not find_spec("deepspeed"):
        raise InputError('ZeRO needs the deepspeed extra. In a clone: pip install ".[train,deepspeed]"')
    os.environ.update(DS_ACCELERATOR=device, LOCAL_RANK=str(placement.local_rank))
    with redirect_stdout(sys.stderr):  # Its logger binds to standard output, which is reserved for results.
        deepspeed = import_module("deepspeed")
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # This optional shared-memory collective for CPU ranks takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if not dist.is_initialized():  # DeepSpeed needs a process group even for one rank.
            dist.init_process_group(collectives, store=dist.HashStore(), rank=0, world_size=1)
        deepspeed.init_distributed(collectives, verbose=False)
    return deepspeed
