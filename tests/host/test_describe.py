"""What a run logs about its host. A folder stands in for the sysfs of hardware that we lack."""

import os
import re
from pathlib import Path

import pytest

from mlperf_train.host import describe
from mlperf_train.host.describe import describe_host
from mlperf_train.mllog.records import Log, Record
from mlperf_train.score.pack.known import RecordFilter
from mlperf_train.score.pack.system_file import describe_system

GPU = "0000:1b:00.0"
GRACE = """Architecture:             aarch64
Vendor ID:                ARM
  BIOS Model name:        other
  Model name:             Neoverse-V2
    Core(s) per socket:   72
    Socket(s):            2
    CPU max MHz:          3447.0000
Caches (sum of all):
  L2 cache:               144 MiB (144 instances)
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(describe, "_SYSFS", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def build(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
            (tmp_path / name).chmod(0o755)

    return build


def test_this_machines_processor_is_the_one_that_the_kernel_names():
    if not (model := re.search(r"^model name\s*: *(.*\S)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)):
        pytest.skip("the kernel names no model")
    host = describe_host()
    assert (host["processor"], host["threads"]) == (model[1], os.cpu_count())


def test_a_servers_parts_reach_the_system_file(machine):
    files = {"lscpu": f"#!/bin/sh\necho '{GRACE}'", "block/nvme0c0n1/size": 1, "block/loop0/size": 1}
    files |= {f"block/nvme{number}n1/size": 7501476528 for number in range(2)}
    for number, state in enumerate(("4: ACTIVE", "4: ACTIVE", "1: DOWN")):
        port = {"state": state, "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
        files |= {f"class/infiniband/mlx5_{number}/ports/1/{name}": text for name, text in port.items()}
    files |= {
        f"bus/pci/devices/{GPU}/max_link_speed": "32.0 GT/s PCIe",
        f"bus/pci/devices/{GPU}/current_link_width": 16,
    }
    machine(files)
    log = RecordFilter().log(Log(Path("log"), [Record(1, 0, "host", describe_host(GPU), {})]))
    assert {
        "host_processor_model_name": "Neoverse-V2",
        "host_processors_per_node": "2",
        "host_processor_core_count": "72",
        "host_processor_frequency": "up to 3447 MHz",
        "host_processor_caches": "L2 144 MiB (144 instances)",
        "host_storage_type": "NVMe SSD",
        "host_storage_capacity": "2 x 3.84 TB",
        "host_networking": "2 x InfiniBand 400 Gb/s",
        "accelerator_host_interconnect": "PCIe x16, up to 32 GT/s",
    }.items() <= describe_system([log], {}).items()


def test_what_a_machine_does_not_tell_is_not_guessed(machine):
    machine({"class/net/eth0/device": "", "class/net/eth0/speed": -1, "class/net/docker0/speed": 10_000})
    machine({f"bus/pci/devices/{GPU}/max_link_speed": "16.0 GT/s PCIe", f"bus/pci/devices/{GPU}/current_link_width": 1})
    known = [name for name, value in describe_host(GPU).items() if value]
    assert known == ["threads", "memory_gib", "operating_system"]
    machine({"class/net/eth0/speed": 2500})
    assert describe_host()["network"] == "1 x Ethernet 2.5 Gb/s"
