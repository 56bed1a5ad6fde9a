"""The scorer, `plan` and `bench` recognise an accelerator by the same names."""

from types import SimpleNamespace

import pytest

from mlperf_train.commands.plan.devices import Device, published_rate, target_device
from mlperf_train.host.accelerators import ACCELERATORS, accelerator_model, find_accelerator, peak_tflops

SPELLINGS = {
    "H100": ["NVIDIA H100 80GB HBM3", "NVIDIA H100-SXM5-80GB", "h100"],
    "H100 PCIe": ["NVIDIA H100 PCIe", "NVIDIA H100-PCIe-80GB"],
    "H100 NVL": ["H100 NVL Tensor Core GPU (PCIe)"],
    "GH200": ["NVIDIA GH200 480GB"],
    "B200": ["NVIDIA B200", "NVIDIA Blackwell GPU (B200-SXM-180GB)"],
    "GB200": ["NVIDIA Blackwell GPU (GB200)", "GB200 NVL"],
    "A100 40GB": ["NVIDIA A100-SXM4-40GB"],
    "A100 PCIe 40GB": ["NVIDIA A100-PCIE-40GB"],
    "Gaudi2": ["GAUDI2 (lazy)", "Intel(R) Gaudi(R) 2 AI Accelerator", "Habana Gaudi2"],
    "MI325X": ["AMD Instinct MI325X 256GB HBM3E DLC"],
    "RTX A5000": ["NVIDIA RTX A5000"],
}
SYSTEMS = {
    "H100": ["DGXH100", "H100x1", "DGXH100_64x8x288xtp8pp8cp2", "XE9680x8H100-SXM-80GB", "H100-NVLink"],
    "H100 NVL": ["H100NVLx8", "h100_nvl"],
    "H200": ["H200_1x8x1_8b", "DGXH200"],
    "GH200": ["GH200_1x1", "DGXGH200"],
    "B200": ["B200x1_8b", "DGXB200_1x8x1xtp1pp1cp1", "HGXB200_NVL8"],
    "GB200": ["GB200x72", "GB200_18x4x1xtp1pp1cp8", "DGXGB200", "GB200_NVL72"],
    "GB300": ["GB300_128x4x112xtp2pp8cp2_cg_fp4"],
    "A100": ["DGXA100", "DGXA100_640GB", "DGXA100_1x8x56x1"],
    "A100 40GB": ["XE8545x4A100-SXM-40GB"],
    "Gaudi2": ["Gaudi2x8", "HLS-Gaudi2-PT", "gaudi_2"],
    None: ["mini", "unknown", "NVIDIA RTX A1000", "Gaudi3", "x86_64 CPU, 2 thread(s)", "L40S PCIe"],
}


def planned(name):
    return target_device(SimpleNamespace(dgxsystem="unknown", device="auto"), name, None)


@pytest.mark.parametrize(("model", "spellings"), SPELLINGS.items())
def test_each_model_has_one_name(model, spellings):
    assert {accelerator_model(name) for name in (*spellings, model)} == {model}
    assert {find_accelerator(name) for name in (*spellings, model)} == {ACCELERATORS.get(model)}


@pytest.mark.parametrize(("model", "systems"), SYSTEMS.items())
def test_the_model_is_found_inside_a_system_name(model, systems):
    assert {find_accelerator(name) for name in systems} == {model and ACCELERATORS[model]}


def test_every_row_is_found_by_its_own_name():
    assert {name: find_accelerator(name) for name in ACCELERATORS} == ACCELERATORS


@pytest.mark.parametrize(
    ("asked", "model", "memory_gib", "capability", "bf16_peak"),
    [
        ("A100 40GB", "A100 40GB", 40, (8, 0), 312),
        ("A100 80GB", "A100", 80, (8, 0), 312),
        ("GH200", "GH200", 95.6, (9, 0), 989),
        ("H100 PCIe", "H100 PCIe", 79.6, (9, 0), 756),
        ("H100 NVL", "H100 NVL", 93.6, (9, 0), 835),
        ("Gaudi 2", "Gaudi2", 96, None, 432),
    ],
)
def test_each_variant_has_its_own_figures(asked, model, memory_gib, capability, bf16_peak):
    assert planned(asked) == Device(model, memory_gib)
    assert (find_accelerator(asked).capability, peak_tflops(asked, "bfloat16")) == (capability, bf16_peak)


def test_plan_takes_the_published_rate_of_the_same_variant():
    pcie, sxm = (published_rate("bert", planned(name), 8) for name in ("H100 PCIe", "H100"))
    assert "x H100 PCIe" in pcie.source and pcie.per_device < sxm.per_device
