"""The workloads that contenders are timed on. All get the same shapes and data, and none recomputes activations."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlperf_train.backends.cpu.backend import bf16_units
from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.benchmarks.llama31.settings import SIZES
from mlperf_train.benchmarks.llama31.shape import llama31_shape
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.benchmarks.stable_diffusion.shape import Shape as UNetShape

BATCHES = 4  # Steps rotate through this many different batches.
SMOLLM2_135M = LlamaShape(30, 576, 9, 3, 64, 1536, 49152, rope_theta=1e5, tied_head=True)


@dataclass(frozen=True)
class Case:
    config: str  # A shipped config, whose per-replica batch runs on one device, or a benchmark with its defaults.
    description: str
    batch: int
    peers: tuple[str, ...]
    shape: BertShape | BridgeTowerShape | LlamaShape | UNetShape | None = None
    length: int = 0
    peer_micro_batches: int = 1
    rounds: int = 5

    @property
    def benchmark(self) -> str:
        return self.config.partition("/")[0]

    @property
    def peer_batch(self) -> int:
        return self.batch // self.peer_micro_batches

    def small(self) -> "Case":
        """Return a shallower case with the same blocks to compile. In LoRA, the first block differs from the second."""
        if isinstance(self.shape, BridgeTowerShape):
            return replace(self, shape=replace(self.shape, layers=3, cross_layers=3))
        if isinstance(self.shape, UNetShape):
            return replace(self, shape=replace(self.shape, text_layers=1))
        return replace(self, shape=self.shape and replace(self.shape, layers=2, vocabulary=1024))


def _on_a_gpu(config: str, description: str, batch: int, *model: Any, compiled: bool = True, **more: Any) -> Case:
    peers = ("stock bf16", "stock bf16 compiled")[: 1 + compiled]
    return Case(config, f"{config}: {description}", batch, peers, *model, rounds=3, **more)


def _on_this_cpu(variant: str = "") -> tuple[str, ...]:
    """Return the stock contenders, one for each precision that this CPU supports natively."""
    return tuple(f"stock {precision}{variant}" for precision in ("bf16", "fp32")[not bf16_units() :])


_SLICE_OF_70B, _SLICE_OF_8B = (replace(shape, layers=4) for shape in (LlamaShape(), llama31_shape(SIZES["8b"])))
# The whole UNet takes 14 GB for each contender. This one has 0.4 of its widths.
_NARROW_UNET = UNetShape(widths=(128, 256, 512, 512), latent_size=32, text_width=384, text_layers=6)
CASES = {
    "cpu": [
        Case("resnet", "ResNet-50, 16 x 224 x 224", 16, _on_this_cpu(" channels-last"), rounds=9),
        Case("retinanet", "RetinaNet, 1 x 800 x 800", 1, _on_this_cpu(" channels-last")[:1], rounds=2),
        # Memory holds only two contenders.
        Case("bert", "BERT-large, 2 x 512, half filled", 2, _on_this_cpu()[:1], BertShape(), 512),
        Case("llama_lora", "LoRA, SmolLM2-135M's shape, 1 x 256", 1, _on_this_cpu(), SMOLLM2_135M, 256, rounds=9),
        Case("stable_diffusion", "a narrow UNet, 4 x 32 x 32", 4, _on_this_cpu(), _NARROW_UNET, rounds=3),
    ],
    "cuda": [
        _on_a_gpu("resnet/DGXH100", "ResNet-50, 400 x 224 x 224", 400),
        _on_a_gpu("retinanet/DGXH100", "RetinaNet, 32 x 800 x 800", 32, peer_micro_batches=2),
        # The peers pad each sample, and so need two micro-batches to fit.
        _on_a_gpu("bert/DGXH100", "BERT-large, 96 x 512, half filled", 96, BertShape(), 512, peer_micro_batches=2),
        _on_a_gpu("llama_lora/DGXB200", "4 layers, 1 x 8192", 1, _SLICE_OF_70B, 8192),
        _on_a_gpu("llama31/DGXH100_8b", "4 layers, 2 x 8192", 2, _SLICE_OF_8B, 8192, peer_micro_batches=2),
        _on_a_gpu("bridgetower/H100x1", "48 pairs", 48, BridgeTowerShape(), 128, compiled=False),
        _on_a_gpu("stable_diffusion/DGXH100", "32 x 64 x 64", 32, UNetShape(), compiled=False),
    ],
}


def half_filled_samples(case: Case, seed: int) -> list[dict]:
    """Return samples of 1/8 to 7/8 of the row length, in pairs that average exactly half. 15% of tokens are masked."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(case.length // 8, case.length * 7 // 8, case.peer_batch // 2)
    samples = []
    for length in (*lengths, *(case.length - lengths)):
        tokens = rng.integers(case.shape.vocabulary, size=length)
        masked = rng.choice(length, round(0.15 * length), replace=False)
        segments = (np.arange(length) > length // 2).astype(int)
        samples.append(
            {"tokens": tokens, "segments": segments, "masked": masked, "labels": tokens[masked], "next_sentence": 0}
        )
    return samples
