"""Describe the host for a submission's system file. The description includes no host name or user name."""

import os
import platform
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from mlperf_train.host.fabric import active_ports

_SYSFS = Path("/sys")
_LIBRARIES = ("numpy", "triton", "transformer-engine", "deepspeed", "mlperf-logging")
_SECTOR_BYTES = 512  # The kernel counts in these, whatever the drive's own sectors are.
_MIN_LANES = 4  # A GPU that reaches its CPU by NVLink shows a token PCIe link of one lane.


def describe_host(device_address: str | None = None) -> dict[str, Any]:
    """`device_address` is the accelerator's PCI address. Whatever the machine does not tell is None."""
    system, cpu = platform.system(), _lscpu()
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    caches = (f"{level} {size}" for level in ("L1d", "L1i", "L2", "L3") if (size := cpu.get(f"{level} cache")))
    return {
        "processor": cpu.get("Model name"),
        "sockets": _whole(cpu.get("Socket(s)", "")),
        "cores_per_socket": _whole(cpu.get("Core(s) per socket", "")),
        "threads": psutil.cpu_count(),
        "max_mhz": _whole(cpu.get("CPU max MHz", "")),
        "caches": ", ".join(caches) or None,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "nvme_drives": _counted(_nvme_drives()),
        "network": _counted(_rdma_ports()) or _counted(_ethernet_ports()),
        "device_link": _pcie_link(device_address) if device_address else None,
        "operating_system": f"{system}, kernel {platform.release()}",
    }


def library_versions() -> dict[str, str]:
    """Return the versions of the installed libraries that bear on a result, and that of NVIDIA's container image."""
    found = {"NGC image": release} if (release := os.environ.get("NVIDIA_PYTORCH_VERSION")) else {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _lscpu() -> dict[str, str]:
    """On Arm, /proc/cpuinfo names neither the model nor the sockets."""
    text = ""
    with suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(["lscpu"], env=os.environ | {"LC_ALL": "C"}, errors="replace", timeout=10)
    return {
        name: value for name, value in reversed(re.findall(r"^ *(.+?): +(.*\S)", text, re.MULTILINE)) if value != "-"
    }


def _nvme_drives() -> Iterable[str]:
    """Other drives are left out, since a virtual machine's do not tell their kind."""
    for drive in _SYSFS.glob("block/nvme*"):
        if re.fullmatch(r"nvme\d+n\d+", drive.name) and (sectors := _whole(_read(drive / "size"))):
            yield f"{sectors * _SECTOR_BYTES / 1e12:.3g} TB"


def _rdma_ports() -> Iterable[str]:
    for port, rate in active_ports(_SYSFS / "class/infiniband").items():
        if gigabits := int(rate):
            yield f"{_read(port / 'link_layer')} {gigabits} Gb/s"


def _ethernet_ports() -> Iterable[str]:
    for card in _SYSFS.glob("class/net/*/device"):  # Bridges and tunnels have no device.
        if megabits := _whole(_read(card.parent / "speed")):
            yield f"Ethernet {megabits / 1000:g} Gb/s"


def _pcie_link(address: str) -> str | None:
    """The current speed drops while a device is idle, so this gives the highest."""
    device = _SYSFS / "bus/pci/devices" / address
    rate, lanes = (_whole(_read(device / name)) for name in ("max_link_speed", "current_link_width"))
    return f"PCIe x{lanes}, up to {rate} GT/s" if rate and lanes and lanes >= _MIN_LANES else None


def _counted(parts: Iterable[str]) -> str | None:
    return ", ".join(f"{count} x {part}" for part, count in sorted(Counter(parts).items())) or None


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _whole(text: str) -> int | None:
    return int(match[0]) if (match := re.match(r"\d+", text)) else None
