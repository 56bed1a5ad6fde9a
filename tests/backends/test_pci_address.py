"""The PCI address that CPU binding gets from the back end."""

import subprocess

import pytest

from mlperf_train.backends.select import open_backend
from mlperf_train.parallel.placement import Placement
from tests.support.helpers import settings_of


@pytest.mark.gpu
def test_the_pci_address_matches_nvidia_smi():
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=pci.bus_id", "--format=csv,noheader"], text=True)
    assert open_backend(settings_of("resnet", {"DEVICE": "cuda"}), Placement()).pci_address() in listed.lower()
