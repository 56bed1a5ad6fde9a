"""Describe the host for a submission's system file. The description includes no host name or user name."""

import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def describe_host() -> dict[str, Any]:
    cpuinfo, system = "", platform.system()
    with suppress(OSError):
        cpuinfo = Path("/proc/cpuinfo").read_text(errors="replace")
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    model = re.search(r"^model name\s*: *(.+)", cpuinfo, re.MULTILINE)
    sockets = len(set(re.findall(r"^physical id\s*: *(\d+)", cpuinfo, re.MULTILINE)))
    cores = psutil.cpu_count(logical=False)
    return {
        "processor": model and model[1].strip(),
        "sockets": sockets or None,
        "cores_per_socket": cores // sockets if cores and sockets else None,
        "threads": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "operating_system": f"{system}, kernel {platform.release()}",
    }
