"""HLML's binding. The card of module m draws 100 x (m + 1) watts, and indices list the modules in reverse."""

from stand_in import cards

_open = []


class HLMLError(Exception):
    pass


class HLMLError_Uninitialized(HLMLError):
    pass


def hlmlInit():
    _open.append(True)


def hlmlShutdown():
    _open.clear()


def hlmlDeviceGetCount():
    if not _open:
        raise HLMLError_Uninitialized
    return cards()


def hlmlDeviceGetHandleByIndex(index):
    return {"module": hlmlDeviceGetCount() - 1 - index}


def hlmlDeviceGetModuleID(device):
    return device["module"]


def hlmlDeviceGetPowerUsage(device):
    hlmlDeviceGetCount()
    return 100_000 * (device["module"] + 1)
