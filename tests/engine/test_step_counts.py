"""What one rank of a large job sends in a step, counted on a fake process group."""

import pytest
import torch

from tests.support.fake_ranks import assumed
from tests.support.step_counts import count_step

pytestmark = pytest.mark.slow


def test_lora_under_cp_takes_at_most_8_all_reduces_and_never_waits_for_the_device():
    benchmark, layout = assumed("llama_lora/GB200x72", {"FP8": 0})
    counts = count_step(benchmark, layout, rank=1)
    assert 2 < counts["all-reduce of weights"] <= 8 and counts["synchronisations"] == 0
    assert counts["bytes of weights"] == pytest.approx(2 * 4 * 44_564_480, abs=100)  # NVIDIA's count of adapters.


def test_the_sharded_optimizer_gathers_blocks_once_in_fp8_and_reduces_in_bf16():
    benchmark, layout = assumed("llama31/GB200x72_8b", {}, layers=2)
    blocks, tables = 2 * 218_103_808, 2 * 128_256 * 4096
    counts = count_step(benchmark, layout)
    assert counts["bytes of weights"] == pytest.approx((1 + 2) * blocks + (2 + 2) * tables, rel=0.01)
    assert counts["synchronisations"] == 0


def test_bert_sums_its_gradients_in_16_bits():
    benchmark, layout = assumed("bert/GB200x512", {"FP8": 0})
    counts = count_step(benchmark, layout)
    assert counts["bytes of weights"] == pytest.approx(2 * 2 * 336_226_108, rel=1e-3)
    assert counts["all-reduce of weights"] < 50 and counts["synchronisations"] == 0


def test_a_read_from_the_device_is_counted(monkeypatch):
    def reading_norm(*_):
        with pytest.raises(RuntimeError):  # A fake tensor has no value to give.
            torch.empty(()).item()
        return torch.zeros(())

    monkeypatch.setattr(torch.nn.utils, "get_total_norm", reading_norm)
    assert count_step(*assumed("llama_lora/GB200x72", {"FP8": 0}, layers=1))["synchronisations"] == 1
