"""What one rank of a large job sends in a step, counted on a fake process group."""

import pytest
import torch

from mlperf_train.commands.plan.precision import planned_precision
from mlperf_train.config.registry import estimator_of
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


def test_tp_sends_only_its_share_of_the_embedding_and_the_head():
    benchmark, layout = assumed("llama31/GB200x512_8b", {"SHARD_SIZE": 256}, layers=1)
    blocks, tables = 218_103_808 / 2, 2 * 128_256 * 4096 / 2
    assert count_step(benchmark, layout)["bytes of weights"] == pytest.approx(3 * blocks + 4 * tables, rel=0.01)


@pytest.mark.parametrize(("sharding", "between_nodes"), [("none", 0), ("optimizer", 1 / 4)])
def test_bert_exchanges_16_bits_in_few_buckets(sharding, between_nodes):
    benchmark, layout = assumed("bert/GB200x512", {"FP8": 0, "SHARDING": sharding}, layers=6)
    counts, weights = count_step(benchmark, layout), 336_226_108 - 18 * 12_596_224
    assert counts["bytes of weights"] == pytest.approx(2 * 2 * weights * (1 + between_nodes), rel=0.01)
    assert 5 < counts["all-reduce of weights"] < 15 and counts["synchronisations"] == 0


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert/GB200x512", {"FP8": 0}),
        ("llama_lora/DGXH100", {"FP8": 0, "MINIBS": 1, "TP_COMM_OVERLAP": 0, "CP": 2}),
        ("llama31/GB200x512_8b", {"TP_COMM_OVERLAP": 0}),
        ("llama31/DGXH100_8b", {"FP8": 0, "GRADIENT_REDUCTION": "fp32"}),
    ],
)
def test_plan_counts_what_a_traced_step_sends(name, changes):
    benchmark, layout = assumed(name, changes, layers=2)
    traced = count_step(benchmark, layout)
    counts = estimator_of(benchmark).counts(layout, planned_precision(benchmark.settings, None))
    assert counts.shard_bytes + counts.copy_bytes == pytest.approx(traced["bytes of weights"], rel=0.02)
    assert counts.activation_bytes == pytest.approx(traced["bytes of activations"], rel=0.07)
    collectives = sum(count for kind, count in traced.items() if kind.endswith("activations") and "bytes" not in kind)
    assert counts.activation_collectives == pytest.approx(collectives, rel=0.15)


def test_a_read_from_the_device_is_counted(monkeypatch):
    def reading_norm(*_):
        with pytest.raises(RuntimeError):  # A fake tensor has no value to give.
            torch.empty(()).item()
        return torch.zeros(())

    monkeypatch.setattr(torch.nn.utils, "get_total_norm", reading_norm)
    assert count_step(*assumed("llama_lora/GB200x72", {"FP8": 0}, layers=1))["synchronisations"] == 1
