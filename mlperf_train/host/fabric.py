"""What Linux tells about a node's network: its RDMA ports, and the traffic that passes through its IP stack."""

from contextlib import suppress
from pathlib import Path

RDMA_DEVICES, STATISTICS = Path("/sys/class/infiniband"), Path("/proc/net")


def active_ports(devices: Path) -> dict[Path, float]:
    """Map the folder of each active InfiniBand, RoCE or EFA port under `devices` to its rate in Gb/s."""
    rates = {}
    for port in devices.glob("*/ports/*"):
        with suppress(OSError, ValueError, IndexError):
            if (port / "state").read_text().strip().endswith(": ACTIVE"):
                rates[port] = float((port / "rate").read_text().split()[0])
    return rates


def rdma_rates() -> list[float]:
    """Return the rate of each active port, in GB/s."""
    return [rate / 8 for rate in active_ports(RDMA_DEVICES).values()]


def infiniband_ports() -> int:
    """Count the ports in any state. Ethernet ports are left out, since many that could do RoCE are never meant to."""
    count = 0
    for layer in RDMA_DEVICES.glob("*/ports/*/link_layer"):
        with suppress(OSError):
            count += layer.read_text().strip() == "InfiniBand"
    return count


def ip_bytes_received() -> int:
    """Return a running total, or 0 if the system keeps none. RDMA and NVLink bypass it, whatever the library."""
    total = 0
    with suppress(OSError, ValueError):
        lines = (STATISTICS / "netstat").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("IpExt:"))
        total += int(values[names.index("InOctets")])
    with suppress(OSError, ValueError):
        words = (STATISTICS / "snmp6").read_text().split()
        total += int(words[words.index("Ip6InOctets") + 1])
    return total
