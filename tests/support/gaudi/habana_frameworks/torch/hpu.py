"""The parts of `torch.hpu` that we and DeepSpeed use."""

import os
import time
from contextlib import nullcontext

from stand_in import cards, require

from torch import random  # noqa: F401 (DeepSpeed reaches the generator through this)

_READ_AT_IMPORT = ("PT_HPU_LAZY_MODE", "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", "WORLD_SIZE", "RANK", "LOCAL_RANK")
_AT_IMPORT = {name: os.environ.get(name) for name in _READ_AT_IMPORT}
_claimed = []


def init():
    for name, value in _AT_IMPORT.items():
        require(os.environ.get(name) == value, f"{name} was set after the plugin had loaded")
    if int(os.environ.get("HLS_MODULE_ID", 0)) >= cards():
        raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")
    _claimed.append(True)


def is_initialized():
    return bool(_claimed)


def is_available():
    return cards() > 0


def device_count():
    return cards()


def get_device_name(device=None):
    return "GAUDI2"


def current_device():
    return 0


def set_device(device):
    pass


def synchronize():
    pass


def memory_stats(device=None):
    return {"Limit": 96 << 30, "InUse": 1 << 30, "MaxInUse": 2 << 30}


def max_memory_allocated(device=None):
    return memory_stats()["MaxInUse"]


def memory_allocated(device=None):
    return memory_stats()["InUse"]


def memory_reserved(device=None):
    return memory_stats()["Limit"]


max_memory_reserved = memory_reserved


def reset_peak_memory_stats(device=None):
    pass


class Event:
    def __init__(self, enable_timing=False):
        self._timed, self._seconds = enable_timing, None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end_event):
        require(all(each._timed and each._seconds for each in (self, end_event)), "record both events, with timing")
        return 1000 * (end_event._seconds - self._seconds)


class Stream:
    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass


def current_stream(device=None):
    return Stream()


default_stream = current_stream


def stream(stream):
    return nullcontext()
